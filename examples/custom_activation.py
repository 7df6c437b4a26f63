"""An activation of your own, compiled into the GEMM's epilogue.

A squared ReLU is not one of the library's four. With no Hopper GPU
the kernel is still compiled, for sm_90a.
"""

import cutlass
import cutlass.cute as cute
import torch
import torch.nn.functional as F
from measuring import microseconds, relative_error, why_no_gpu

import cutegemm

ROWS, WIDTH, HIDDEN = 8192, 1024, 4096


def squared_relu(x: cutlass.Float32) -> cutlass.Float32:
    """It is traced once, and then runs on each float32 sum while that is still in a register."""
    positive = cute.arch.fmax(x, cutlass.Float32(0))
    return positive * positive


def with_torch(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.relu(F.linear(x, weight, bias)).square()


def with_cutegemm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return cutegemm.linear(x, weight, bias, activation=squared_relu)


def main() -> None:
    reason = why_no_gpu()
    torch.manual_seed(0)
    with torch.device("meta" if reason else "cuda"):
        wide = (
            torch.randn(ROWS, WIDTH),
            torch.randn(HIDDEN, WIDTH) / WIDTH**0.5,
            torch.randn(HIDDEN),
        )
    x, weight, bias = (tensor.bfloat16() for tensor in wide)

    count = cutegemm.warm_up(weight, [ROWS], bias=True, activation=squared_relu)
    print(
        f"Compiled {count} kernel for squared_relu(x @ weight.T + bias), {ROWS}×{HIDDEN}×{WIDTH}."
    )
    if reason:
        print(f"Not run, checked or timed: {reason}.")
        return

    inductor, in_a_graph = torch.compile(with_torch), torch.compile(with_cutegemm, fullgraph=True)
    ways = {
        "eager torch": lambda: with_torch(x, weight, bias),
        "Inductor": lambda: inductor(x, weight, bias),
        "cutegemm": lambda: with_cutegemm(x, weight, bias),
        "cutegemm, in torch.compile": lambda: in_a_graph(x, weight, bias),
    }
    exact = with_torch(x.float(), weight.float(), bias.float())
    errors = {name: relative_error(run(), exact) for name, run in ways.items()}
    if not all(error <= 1.5 * errors["eager torch"] for error in errors.values()):
        raise SystemExit(f"A result is wrong: the errors against float32 are {errors}")
    print(f"On {torch.cuda.get_device_name()}:")
    for name, time in microseconds(ways).items():
        print(f"  {name:<27}{time:7.1f} µs   error against float32 {errors[name]:.1e}")


if __name__ == "__main__":
    main()
