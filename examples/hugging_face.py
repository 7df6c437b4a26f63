"""A language model from Hugging Face, made faster by one line.

Prints what the backend fused, then the time of a forward pass and the error of its logits, beside
eager torch and Inductor. With no Hopper GPU it loads the model and prints what would be fused.
"""

import argparse

import torch
from measuring import microseconds, relative_error, why_no_gpu
from transformers import AutoModelForCausalLM, GPT2Config

import cutegemm


def load_model() -> torch.nn.Module:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    choice.add_argument(
        "--random", action="store_true", help="distilgpt2's layers with random weights: no download"
    )
    arguments = parser.parse_args()
    if arguments.random:
        return AutoModelForCausalLM.from_config(GPT2Config(n_layer=6))
    try:
        return AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {arguments.model} (--random needs no download): {error}")


@torch.no_grad()
def main() -> None:
    reason = why_no_gpu()
    torch.manual_seed(0)
    device, batch, length = ("cpu", 1, 64) if reason else ("cuda", 8, 512)
    model = load_model().eval().to(device)
    vocabulary = model.get_input_embeddings().num_embeddings  # type: ignore[operator]
    tokens = torch.randint(vocabulary, (batch, length), device=device)

    def logits() -> torch.Tensor:
        return model(tokens, use_cache=False).logits

    exact = None if reason else logits()
    model.bfloat16()

    faster = torch.compile(logits, backend="cutegemm", options={"dry_run": reason is not None})
    faster()
    print(cutegemm.compile_report())
    if exact is None:
        print(f"\nThe plans are for an H100 SXM. Not run, checked or timed: {reason}.")
        return

    ways = {"eager": logits, "Inductor": torch.compile(logits), "cutegemm": faster}
    errors = {name: relative_error(run(), exact) for name, run in ways.items()}
    if not errors["cutegemm"] <= 1.5 * errors["eager"]:
        raise SystemExit(f"The logits are wrong: their errors against float32 are {errors}")
    print(f"\n{batch} × {length} tokens in bfloat16 on {torch.cuda.get_device_name()}:")
    for name, time in microseconds(ways).items():
        print(f"  {name:<9}{time / 1000:7.2f} ms   error against float32 {errors[name]:.1e}")


if __name__ == "__main__":
    main()
