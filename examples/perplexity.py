"""A language model's perplexity on a text, with its weights in 16 bits and in each format.

    python examples/perplexity.py text.txt

It runs on the CPU, where the operators' references multiply by the very values that the kernels do.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import cutegemm

FORMATS: dict[str, dict[str, Any]] = {
    "int8, by row": {"format": "int8"},
    "fp8, by row": {"format": "fp8"},
    "int4, groups of 32": {"format": "int4", "group": 32},
    "int4, groups of 128": {"format": "int4"},
    "int4, groups of 128, no zero points": {"format": "int4", "zeros": False},
    "nf4": {"format": "nf4"},
    "nvfp4": {"format": "nvfp4"},
    "mxfp4": {"format": "mxfp4"},
}


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    """Each window is read afresh. The logits of one at a time are enough to hold."""
    states = model.base_model(windows, use_cache=False)[0]
    head = model.get_output_embeddings()
    pairs = zip(states, windows, strict=True)
    losses = [F.cross_entropy(head(x[:-1]).float(), tokens[1:]) for x, tokens in pairs]
    return torch.stack(losses).mean().exp().item()


def report(model: Any, windows: torch.Tensor) -> None:
    cutegemm.swap_linears(model)  # so that 16 bits go through the references too
    print(f"{'16 bits':40}{perplexity(model, windows):8.2f}", flush=True)
    for name, options in FORMATS.items():
        sizes = cutegemm.quantize_weights(quantized := copy.deepcopy(model), **options)
        bits = 16 * sizes.bytes_after / sizes.bytes_before
        print(f"{name:40}{perplexity(quantized, windows):8.2f}{bits:8.2f} bits", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a file in UTF-8")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--windows", type=int, default=8, help="spread evenly over the text")
    parser.add_argument("--length", type=int, default=512, help="of a window, in tokens")
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"{options.text} is no file")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(options.text.read_text("utf-8"), verbose=False).input_ids)
    if options.length < 2 or not 0 < options.windows <= len(tokens) // options.length:
        parser.error(f"the text has {len(tokens)} tokens: pass --windows and a --length that fit")
    windows = tokens.unfold(0, options.length, len(tokens) // options.windows)[: options.windows]
    report(AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float16), windows)


if __name__ == "__main__":
    main()
