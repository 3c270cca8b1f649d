"""attention: one kernel for scores, softmax and weighted sum, which skips what a mask hides.

    scaled_dot_product_attention(q, k, v, mask)   ->   masked_attention(q, k, v, mask_plan(mask))
    softmax(q @ kT * s + bias) @ v                ->   scaled_dot_product_attention(q, k, v, bias)

`sparse` is the first rewrite, which also takes attention that is spelled out; `dense` the second.
`modules` first opens PyTorch's own layers, each of which is one call.
Near miss: weights that are also returned, and so have to be written out.
"""
