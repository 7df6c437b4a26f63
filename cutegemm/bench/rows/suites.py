"""The suites of rows and of the loss, and their operands. docs/benchmarks.md describes them."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

HEADS = 32  # of a token, for `rope`


@dataclass(frozen=True)
class Case:
    """One call in bfloat16. For `rope` and the loss, a row is a token."""

    operator: Literal["rms_norm", "layer_norm", "softmax", "rope", "linear_cross_entropy"]
    rows: int
    width: int
    vocabulary: int = 0
    residual: bool = False
    trains: bool = False  # forward and backward
    timed: bool = True  # or only its memory is measured

    def __str__(self) -> str:
        middle = HEADS if self.operator == "rope" else self.vocabulary
        shape = "×".join(map(str, filter(None, (self.rows, middle, self.width))))
        return f"{self.operator} " * (not self.vocabulary) + shape + " + residual" * self.residual

    @property
    def shape(self) -> tuple[int, ...]:
        return (
            (1, self.rows, HEADS, self.width)
            if self.operator == "rope"
            else (self.rows, self.width)
        )

    @property
    def flops(self) -> int:
        """Of the head's product and its two gradients."""
        return 6 * self.rows * self.vocabulary * self.width

    @property
    def bytes(self) -> int:
        """Of the large tensors, once for each pass that needs them."""
        forward, backward = 2 + 2 * self.residual, 2 + (self.operator != "rope") + self.residual
        return 2 * torch.Size(self.shape).numel() * (forward + backward * self.trains)


@dataclass(frozen=True)
class Operands:
    trained: dict[str, Tensor]  # by the names of the call's parameters
    fixed: dict[str, Tensor]
    grads: list[Tensor]  # of the results, if the case trains


def make_operands(case: Case, device: str, generator: torch.Generator | None = None) -> Operands:
    def normal(*shape: int) -> Tensor:
        x = torch.randn(shape, dtype=torch.bfloat16, device=device, generator=generator)
        return x.transpose(1, 2) if len(shape) == 4 else x  # a token's heads lie together

    trained, fixed = {"x": normal(*case.shape)}, {}
    if case.vocabulary:
        trained["weight"] = normal(case.vocabulary, case.width).mul_(case.width**-0.5)
        target = torch.randint(case.vocabulary, (case.rows,), device=device, generator=generator)
        return Operands(trained, {"target": target}, [normal().fill_(1)])
    if case.operator == "rope":
        angles = normal(1, case.rows, case.width // 2).repeat(1, 1, 2)
        fixed = {"cos": angles.cos(), "sin": angles.sin()}
    parameters = {"rms_norm": ["weight"], "layer_norm": ["weight", "bias"]}.get(case.operator, [])
    trained |= {name: normal(case.width) for name in parameters}
    trained |= {"residual": normal(*case.shape)} if case.residual else {}
    return Operands(
        trained, fixed, [normal(*case.shape) for _ in range(case.trains * (1 + case.residual))]
    )


_HEADS = [
    Case("linear_cross_entropy", 8192, *head, trains=True)
    for head in ((768, 50257), (4096, 128256))
]

SUITES: dict[str, tuple[Case, ...]] = {
    "rows": (
        Case("rms_norm", 16384, 4096),
        Case("rms_norm", 65536, 768),
        Case("layer_norm", 16384, 4096),
        Case("layer_norm", 65536, 768),
        Case("softmax", 16384, 4096),
        Case("softmax", 2048, 131072),
    ),
    "rows-train": (
        Case("layer_norm", 8192, 768, residual=True, trains=True),
        Case("rms_norm", 8192, 4096, residual=True, trains=True),
        Case("softmax", 2048, 50257, trains=True),
        Case("rope", 8192, 128, trains=True),
    ),
    "loss": (*_HEADS, *(replace(case, rows=65536, timed=False) for case in _HEADS)),
}
