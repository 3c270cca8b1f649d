"""Hugging Face's models, unchanged, through the rules and the kernels."""

import pytest
import torch
from support import DEVICE, check

from meshfuse.graph.arguments import argument

transformers = pytest.importorskip("transformers")

LAYERS = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
HEADS = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
MARIAN = {"d_model": 32, "vocab_size": 101, "pad_token_id": 0, "decoder_start_token_id": 0}


class Logits(torch.nn.Module):
    def __init__(self, model, *arguments):
        super().__init__()
        self.model, self.arguments = model.to(DEVICE).eval(), arguments

    def forward(self, tokens):
        return self.model(**dict.fromkeys(self.arguments, tokens)).logits


def tokens():
    return (torch.randint(1, 100, (2, 9), device=DEVICE),)


@pytest.mark.usefixtures("separate_layers")
def test_marian():
    config = transformers.MarianConfig(activation_function="swish", **MARIAN, **LAYERS, **HEADS)
    model = Logits(transformers.MarianMTModel(config).half(), "input_ids", "decoder_input_ids")
    backend = check(model, tokens(), {}, context=torch.no_grad, fullgraph=False)
    report = str(backend.report)
    assert "merged 3 linears of one input" in report
    assert "merged 2 linears of one input" in report  # the key and the value of cross-attention
    assert backend.calls("matmul_forward")[-1].meta["val"][0].shape == (18, 101)


def test_marian_in_training():
    config = transformers.MarianConfig(use_cache=False, **MARIAN, **LAYERS, **HEADS)
    model = Logits(transformers.MarianMTModel(config), "input_ids", "decoder_input_ids")
    for name, parameter in model.named_parameters():
        if name.endswith("k_proj.bias"):  # its gradient is all rounding
            parameter.requires_grad_(False)
    assert check(model, tokens(), eps=2e-6).calls("matmul_backward")


def test_bert_in_training():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 101}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = Logits(transformers.BertForMaskedLM(config), "input_ids")
    model.model.bert.encoder.layer[0].attention.self.key.bias.requires_grad_(False)  # all rounding
    backend = check(model, tokens(), eps=1e-6)
    assert backend.applied["affine"] >= 2
    assert backend.calls("matmul_backward")


@pytest.mark.parametrize(("members", "training"), [(1, False), (2, True)])
def test_weathernext2(members, training):
    pytest.importorskip("transformers", "5.27")
    from meshfuse.bench.weathernext2 import Prediction, build

    sizes = {"hidden_size": 32, "intermediate_size": 32, "graph_config": {"hidden_size": 32}}
    sizes |= {"num_hidden_layers": 2 - training, "num_attention_heads": 1}
    model, inputs = build(1, 90, 1, DEVICE, members, **sizes)
    inputs = [each.half() if each.is_floating_point() else each for each in inputs]
    context = torch.enable_grad if training else torch.no_grad
    backend = check(Prediction(model.half()), inputs, context=context)
    assert len(backend.calls("attention_forward")) == sizes["num_hidden_layers"]
    assert [len(backend.calls(n)) for n in ("list_mask", "list_transposed")] == [1, training]
    assert any("behind their band, in float16" in d.reason for d in backend.record.applied)
    assert {argument(call, "members") for call in backend.calls("norm_forward")} == {members}
    assert all(argument(call, "weight") is not None for call in backend.calls("norm_forward"))
