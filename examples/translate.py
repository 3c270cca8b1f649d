"""Translate with the pretrained T5, eagerly and under meshfuse, and compare the tokens.

pip install '.[transformers]'
python examples/translate.py "The mesh is split over many ranks."
"""

import argparse
import sys

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import meshfuse  # noqa: F401  (registers the backend, also where the package is not installed)


def main() -> None:
    parser = argparse.ArgumentParser(description="Translate English into German.")
    parser.add_argument("text", nargs="?", default="The weather is nice today.")
    parser.add_argument(
        "--model", default="google-t5/t5-small", help="a name on the hub, or a folder"
    )
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForSeq2SeqLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    prompt = f"translate English to German: {arguments.text}"
    inputs = tokenizer(prompt, return_tensors="pt").to(device)

    def translate() -> torch.Tensor:
        settings = {"cache_implementation": "static", "disable_compile": True, "do_sample": False}
        return model.generate(**inputs, max_new_tokens=64, **settings)[0]

    eager = translate()
    model.forward = torch.compile(model.forward, backend="meshfuse")
    compiled = translate()

    print(tokenizer.decode(compiled, skip_special_tokens=True))
    if not torch.equal(compiled, eager):
        sys.exit(f"Eager gave other tokens: {tokenizer.decode(eager, skip_special_tokens=True)}")
    print(f"The same {len(eager)} tokens as eager.")


if __name__ == "__main__":
    main()
