"""A fusion gives a tensor other strides only if none of its readers can tell."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cutegemm.backend import padding
from tests.integration.backend.harness import K, check, compiled, fused, randn, weight


@torch.library.custom_op("tests::read_with", mutates_args=(), tags=[torch.Tag.flexible_layout])
def read_with(x: torch.Tensor, strides: list[int]) -> torch.Tensor:
    """Like a Triton kernel, it is told the strides that were traced."""
    return x.as_strided(x.shape, strides).contiguous().clone()


read_with.register_fake(lambda x, strides: x.new_empty(x.shape))

READERS = {
    "as_strided": lambda x: x.as_strided(x.shape, x.stride()) + 1,
    "as_strided, after a slice": lambda x: x[1:].as_strided(x[1:].shape, x.stride()) + 1,
    "as_strided, after a factor of 1": lambda x: (x * 1).as_strided(x.shape, x.stride()) + 1,
    "a custom op": lambda x: read_with(x, x.stride()),
    "the graph's output, after two views": lambda x: x[:, :1].unsqueeze(0),
}


class Heads(nn.Module):
    def __init__(self, read, width=K):
        super().__init__()
        self.layers, self.read = nn.ModuleList(nn.Linear(width, width) for _ in "qkv"), read

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in self.layers)
        return self.read(q), k @ v.mT


@pytest.mark.parametrize("reader", READERS)
def test_projections_stay_apart_for_a_reader_that_knows_their_strides(reader, log):
    check(Heads(READERS[reader]).bfloat16(), randn(3, 8, K))
    assert fused() == ["gemm bias"] * 3


def test_projections_are_joined_for_readers_that_do_not(log):
    check(Heads(lambda q: (q * 0.5).float().sin()).bfloat16(), randn(3, 8, K))
    assert fused() == ["joined_linear bias"]


@pytest.mark.parametrize("reader", ["as_strided", "a custom op"])
def test_logits_stay_unpadded_for_such_a_reader(reader, log):
    def head(x, w):
        return READERS[reader](F.linear(x, w).float().bfloat16())

    x, w = randn(padding.MANY_ROWS, K), weight(1025)
    torch.testing.assert_close(compiled(head)(x, w), head(x, w), atol=0.05, rtol=0.02)
    assert log[0][1][1].shape == (K, 1025)


@pytest.mark.hopper
def test_a_triton_kernel_that_is_told_the_strides_of_q():
    from tests.integration.backend.doubling import double_rows

    def read(q):
        double_rows[(q.shape[2],)](q, q.stride(2), q.shape[3])
        return q.sin()

    check(Heads(read, 256).cuda().bfloat16(), randn(1, 64, 256, device="cuda"))
