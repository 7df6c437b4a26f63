"""What to multiply: a shape, a type, the operands' layouts and an epilogue."""

from dataclasses import dataclass

DTYPES = ("bf16", "fp16")
LAYOUTS = ("rc", "rr", "cc", "cr")  # a (M, K), then b (K, N): row- or column-major
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
ELEMENT_BYTES = 2


@dataclass(frozen=True)
class Case:
    """activation(a @ b + c + bias). The default layout is a linear layer's x @ w.T."""

    m: int
    n: int
    k: int
    dtype: str = "bf16"
    layout: str = "rc"
    bias: bool = False
    residual: bool = False
    activation: str | None = None

    def __post_init__(self) -> None:
        if min(self.m, self.n, self.k) < 1:
            raise ValueError(f"M, N and K must be at least 1, not {self.m}, {self.n}, {self.k}")
        for name, value, choices in (
            ("dtype", self.dtype, DTYPES),
            ("layout", self.layout, LAYOUTS),
            ("activation", self.activation, (None, *ACTIVATIONS)),
        ):
            if value not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {value!r}")

    def __str__(self) -> str:
        """The shape, and whatever else differs from the default."""
        steps = ("bias" * self.bias, "residual" * self.residual, self.activation)
        words = (
            f"{self.m}×{self.n}×{self.k}",
            self.dtype if self.dtype != Case.dtype else "",
            self.layout if self.layout != Case.layout else "",
            "+".join(filter(None, steps)),
        )
        return " ".join(filter(None, words))

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def input_bytes(self) -> int:
        epilogue = self.n * self.bias + self.m * self.n * self.residual
        return ((self.m + self.n) * self.k + epilogue) * ELEMENT_BYTES

    @property
    def output_bytes(self) -> int:
        return self.m * self.n * ELEMENT_BYTES

    @property
    def aligned(self) -> bool:
        """Whether every contiguous row or column is a multiple of 16 bytes, as TMA needs."""
        a_run = self.k if self.layout[0] == "r" else self.m
        b_run = self.n if self.layout[1] == "r" else self.k
        return all(run * ELEMENT_BYTES % 16 == 0 for run in (a_run, b_run, self.n))
