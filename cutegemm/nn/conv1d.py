"""The swapped form of transformers' `Conv1D`, apart so that nothing else imports transformers."""

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from cutegemm.ops.fp8_linear import fp8_linear
from cutegemm.ops.gemm import gemm


class CutegemmConv1D(Conv1D):
    """A linear layer whose weight is stored as (K, N)."""

    fp8_training: str | None = None

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(self, CutegemmConv1D):  # it was restored, but a hook kept this method
            return type(self).forward(self, x)
        if self.fp8_training:
            return fp8_linear(x, self.weight.T, self.bias, self.fp8_training)
        return gemm(x, self.weight, bias=self.bias)

    def __repr__(self) -> str:
        return f"Cutegemm{super().__repr__()}"
