"""Note 08's fused GEMM, and a softmax, in cuTile. The two cutile_ scripts run them."""

# In a kernel an annotation can change what is compiled, so only the constants have one.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import cuda.tile as ct

TILE_K = 64
ZERO, NEG_INF, APPROX = ct.PaddingMode.ZERO, ct.PaddingMode.NEG_INF, ct.RoundingMode.APPROX


@ct.kernel
def gemm(
    a, b, c, bias, out,
    TILE_M: ct.Constant, TILE_N: ct.Constant, BAND: ct.Constant, ACTIVATION: ct.Constant,
    LATENCY: ct.Constant,
):  # fmt: skip
    rows, columns = ct.cdiv(out.shape[0], TILE_M), ct.cdiv(out.shape[1], TILE_N)
    for place in range(ct.bid(0), rows * columns, ct.num_blocks(0)):
        top, within = place // (BAND * columns) * BAND, place % (BAND * columns)
        height = min(BAND, rows - top)
        row, column = top + within % height, within // height  # these count tiles, not elements

        acc = ct.zeros((TILE_M, TILE_N), ct.float32)
        for step in range(ct.cdiv(a.shape[1], TILE_K)):
            x = ct.load(a, (row, step), (TILE_M, TILE_K), padding_mode=ZERO, latency=LATENCY)
            y = ct.load(b, (column, step), (TILE_N, TILE_K), padding_mode=ZERO, latency=LATENCY)
            acc = ct.mma(x, y.transpose(), acc)

        if c is not None:
            acc += ct.load(c, (row, column), (TILE_M, TILE_N)).astype(ct.float32)
        if bias is not None:
            acc += ct.load(bias, (column,), (TILE_N,)).astype(ct.float32)
        if ACTIVATION == "gelu_tanh":
            inner = acc * (0.7978846 + 0.03567741 * acc * acc)
            acc *= 0.5 + 0.5 * ct.tanh(inner, rounding_mode=APPROX)
        ct.store(out, (row, column), acc.astype(out.dtype))


@ct.kernel
def softmax(x, out, WIDTH: ct.Constant, TMA: ct.Constant):
    where = (ct.bid(0), 0)
    row = ct.load(x, where, (1, WIDTH), padding_mode=NEG_INF, allow_tma=TMA).astype(ct.float32)
    weights = ct.exp(row - ct.max(row), rounding_mode=APPROX)
    ct.store(out, where, (weights * (1 / ct.sum(weights))).astype(out.dtype), allow_tma=TMA)
