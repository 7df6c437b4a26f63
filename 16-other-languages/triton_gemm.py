"""D = activation(A Bᵀ + C + bias) in Triton: with pointers, and then persistent with TMA."""

# In a kernel an annotation can change what is compiled, so only the constants have one.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import with_triton  # isort: skip (first, because it explains a missing Triton)

from typing import Any

import triton
import triton.language as tl
from tile_cases import GEMMS, validate_gemm
from tile_kernel import Call
from triton.tools.tensor_descriptor import TensorDescriptor

from cutegemm import lab

TILE_M, TILE_K = tl.constexpr(128), tl.constexpr(64)
CHUNK = tl.constexpr(128)  # the columns that TMA stores at a time


@triton.jit
def corner(place, m, n, TILE_N: tl.constexpr, BAND: tl.constexpr):
    """The first row and column of a tile, in note 08's order: down a band, a column at a time."""
    rows, columns = tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N)
    top, within = place // (BAND * columns) * BAND, place % (BAND * columns)
    height = tl.minimum(BAND, rows - top)
    return (top + within % height) * TILE_M, within // height * TILE_N


@triton.jit
def finish(acc, c, bias, top, left, m, n, ACTIVATION: tl.constexpr):
    """Add C and the bias to the tile whose corner is (top, left), and activate it."""
    rows = top + tl.arange(0, acc.shape[0])[:, None]
    columns = left + tl.arange(0, acc.shape[1])[None, :]
    if isinstance(c, tl.tensor_descriptor):
        acc += c.load([top, left]).to(tl.float32)
    elif c is not None:
        acc += tl.load(c + rows * n + columns, (rows < m) & (columns < n)).to(tl.float32)
    if bias is not None:
        acc += tl.load(bias + columns, columns < n).to(tl.float32)
    if ACTIVATION == "gelu_tanh":  # (1 + tanh u) / 2 is the sigmoid of 2u
        acc *= tl.sigmoid(acc * (1.5957691 + 0.07135482 * acc * acc))
    return acc


@triton.jit
def plain(
    a, b, c, bias, out, m, n, k,
    TILE_N: tl.constexpr, BAND: tl.constexpr, ACTIVATION: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    if ALIGNED:  # this changes no value, but the compiler now knows that rows start on 16 bytes
        n, k = n // 8 * 8, k // 8 * 8
    tl.assume(k > 0)  # or a path round the loop can make ptxas serialise the wgmmas
    top, left = corner(tl.program_id(0), m, n, TILE_N, BAND)
    rows, columns = top + tl.arange(0, TILE_M)[:, None], left + tl.arange(0, TILE_N)[None, :]
    depth = tl.arange(0, TILE_K)
    tile_a = a + rows * k + depth[None, :]  # (TILE_M, TILE_K) pointers
    tile_b = b + columns * k + depth[:, None]  # (TILE_K, TILE_N): a tile of Bᵀ
    acc = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, k, TILE_K):
        x = tl.load(tile_a + start, (rows < m) & (depth[None, :] < k - start), other=0.0)
        y = tl.load(tile_b + start, (columns < n) & (depth[:, None] < k - start), other=0.0)
        acc = tl.dot(x, y, acc)
    acc = finish(acc, c, bias, top, left, m, n, ACTIVATION)
    tl.store(out + rows * n + columns, acc, (rows < m) & (columns < n))


@triton.jit
def persistent(
    a, b, c, bias, out, m, n, k,
    TILE_N: tl.constexpr, BAND: tl.constexpr, ACTIVATION: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """Here a, b, c and out are tensor descriptors: tensor maps that know their box's shape."""
    if ALIGNED:  # for the bias
        n = n // 8 * 8
    tiles = tl.cdiv(m, TILE_M) * tl.cdiv(n, TILE_N)
    for place in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        top, left = corner(place, m, n, TILE_N, BAND)
        acc = tl.zeros((TILE_M, TILE_N), tl.float32)
        for start in range(0, k, TILE_K):
            acc = tl.dot(a.load([top, start]), b.load([left, start]).T, acc)
        if TILE_N == CHUNK:
            out.store([top, left], finish(acc, c, bias, top, left, m, n, ACTIVATION))
        else:  # a store passes through shared memory, which has room for half of this tile
            first, second = acc.reshape(TILE_M, 2, CHUNK).permute(0, 2, 1).split()
            out.store([top, left], finish(first, c, bias, top, left, m, n, ACTIVATION))
            left += CHUNK
            out.store([top, left], finish(second, c, bias, top, left, m, n, ACTIVATION))


def plan(spec: lab.Spec, x: Any, sm_count: int) -> Call:
    (m, n, k), tile_n = spec.case.shape, spec["tile_n"]
    kernel, blocks = plain, triton.cdiv(m, TILE_M.value) * triton.cdiv(n, tile_n)
    a, b, c, out = x.a, x.b, x.c, x.out
    if spec["persistent"]:
        kernel, blocks = persistent, min(blocks, sm_count)
        a = TensorDescriptor.from_tensor(a, [TILE_M.value, TILE_K.value])
        b = TensorDescriptor.from_tensor(b, [tile_n, TILE_K.value])
        c = c if c is None else TensorDescriptor.from_tensor(c, [TILE_M.value, CHUNK.value])
        out = TensorDescriptor.from_tensor(out, [TILE_M.value, CHUNK.value])
    constants = tile_n, spec["band"], spec.case.activation, spec["aligned"]
    options = {"num_warps": spec["warps"], "num_stages": spec["stages"], "enable_fp_fusion": True}
    return Call(kernel, blocks, (a, b, c, x.bias, out, m, n, k, *constants), options)


NOTE = lab.Note(
    cases=GEMMS,
    flags={
        "persistent": lab.Flag(False, "pointers, or one block an SM and TMA", (0, 1), each=True),
        "tile_n": lab.Flag(256, "columns of a tile, which has 128 rows", choices=(128, 256)),
        "warps": lab.Flag(8, "Triton's num_warps", choices=(4, 8)),
        "stages": lab.Flag(3, "Triton's num_stages", choices=(1, 2, 3, 4)),
        "band": lab.Flag(16, "height of a band of the tile order", choices=(1, 2, 4, 8, 16, 32)),
        "aligned": lab.Flag(True, "tell the compiler that N and K are multiples of 8"),
    },
    ladder={
        "Triton, with pointers": {"persistent": 0},
        "Triton, persistent with TMA": {"persistent": 1},
    },
    hopper=True,
    validate=validate_gemm,
    small=(265, 392, 200),
)
KERNEL = with_triton.Triton(NOTE, __file__, plan)

if __name__ == "__main__":
    with_triton.main(KERNEL)
