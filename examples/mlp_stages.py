"""An MLP through every stage of `torch.compile(model, backend="cutegemm")`.

Prints the graph as captured, as fused and as quantised, the plan of each call, and the time of each
layer before and after. With no Hopper GPU it does all but the running and the timing.
"""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from measuring import microseconds, relative_error, why_no_gpu
from torch import nn

import cutegemm

ROWS, WIDTH, HIDDEN = 8192, 1024, 4096


class SwiGLU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(HIDDEN, WIDTH, bias=False)
        self.up = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.silu(self.gate(x)) * self.up(x)


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.linear(x)


def make_mlp() -> nn.Sequential:
    gelu = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU("tanh"))
    return nn.Sequential(OrderedDict(gelu=gelu, swiglu=SwiGLU(), residual=Residual())).bfloat16()


def compiled(model: nn.Module, **options: Any) -> Callable:
    return torch.compile(model, backend="cutegemm", options=options, dynamic=False)


def show(title: str, text: object) -> None:
    print(f"\n{f' {title} ':-^100}\n{text}")


def show_stages(mlp: nn.Module, x: torch.Tensor, dry_run: bool) -> None:
    # torch.compile does its work in the first call.
    compiled(mlp, dry_run=dry_run)(x)
    compiled(mlp, dry_run=dry_run, quantize="fp8")(x)
    plain, quantized = cutegemm.compile_report().graphs
    show("Captured", plain.stages["captured"])
    show("Fused", plain.stages["fused"])
    show("Quantised to FP8", quantized.stages["quantized"])
    show("Plans in bfloat16", plain)
    show("Plans in FP8", quantized)


def show_times(mlp: nn.Sequential, x: torch.Tensor) -> None:
    lines = [f"{'':10}" + "".join(f"{name:>24}" for name in ("eager", "cutegemm", "in FP8"))]
    for name, layer in mlp.named_children():
        ways: dict[str, Callable] = {
            "eager": layer,
            "bf16": compiled(layer),
            "fp8": compiled(layer, quantize="fp8"),
        }
        exact = copy.deepcopy(layer).float()(x.float())
        errors = {way: relative_error(run(x), exact) for way, run in ways.items()}
        if not errors["bf16"] <= 1.5 * errors["eager"]:
            raise SystemExit(f"{name} is wrong: its errors against float32 are {errors}")
        times = microseconds({way: functools.partial(run, x) for way, run in ways.items()})
        cells = (f"{times[way]:.1f} µs ({errors[way]:.1e})" for way in ways)
        lines.append(f"{name:10}" + "".join(f"{cell:>24}" for cell in cells))
        x = layer(x)
    show(f"Time (and error against float32) on {torch.cuda.get_device_name()}", "\n".join(lines))


@torch.no_grad()
def main() -> None:
    reason = why_no_gpu()
    torch.manual_seed(0)
    with torch.device("meta" if reason else "cuda"):
        mlp, x = make_mlp(), torch.randn(ROWS, WIDTH, dtype=torch.bfloat16)
    show_stages(mlp, x, dry_run=reason is not None)
    if reason:
        print(f"\nThe plans are for an H100 SXM. Not run, checked or timed: {reason}.")
    else:
        show_times(mlp, x)


if __name__ == "__main__":
    main()
