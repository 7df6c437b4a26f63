"""quack, Dao-AILab's CuTe DSL kernels, at several configurations. Written against 0.6.5."""

import contextlib
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from quack.cache import CompilePending, pool_scope
from quack.gemm_config import GemmConfig
from quack.gemm_interface import gemm_act, gemm_tuned

from cutegemm.bench.case import Case
from cutegemm.bench.operands import Operands, make_operands
from cutegemm.bench.ways import Repacking, Way

_ACTIVATIONS = {"relu": "relu", "gelu_tanh": "gelu_tanh_approx", "silu": "silu"}
_GATES = {"relu": "reglu", "gelu_tanh": "geglu", "silu": "swiglu"}


@dataclass(frozen=True)
class _Choice:
    m: int
    n: int
    cluster: tuple[int, int] = (1, 1)
    pingpong: bool = False
    swap: bool = False
    split_k: int = 1

    def __str__(self) -> str:
        return (
            f"{self.m}×{self.n} cluster {self.cluster[0]}×{self.cluster[1]}"
            + " ping-pong" * self.pingpong
            + " swapped" * self.swap
            + f" split {self.split_k}" * (self.split_k > 1)
        )

    def blocks(self, case: Case) -> int:
        rows, columns = (case.n, case.m) if self.swap else (case.m, case.n)
        return math.ceil(rows / self.m) * math.ceil(columns / self.n)


_LARGE = (
    _Choice(128, 256, (2, 1)),
    _Choice(256, 128, (1, 2)),
    _Choice(256, 192, (2, 1)),
    _Choice(128, 192, (2, 1), pingpong=True),
    _Choice(128, 208, (2, 1), pingpong=True),
    _Choice(192, 128, (1, 2), pingpong=True),
    _Choice(128, 128, (2, 1), pingpong=True),
)
_SMALL = (_Choice(128, 128), _Choice(128, 64), _Choice(64, 64), _Choice(64, 32))
_FEW_ROWS = (_Choice(64, 16, swap=True), _Choice(128, 16, swap=True), _Choice(128, 64, swap=True))
# A cluster along M idles where a group has an odd number of tiles.
_GROUPED = (
    _Choice(128, 256, (1, 2)),
    _Choice(128, 192, (1, 2), pingpong=True),
    _Choice(128, 208, (1, 2), pingpong=True),
    _Choice(128, 128, (1, 2), pingpong=True),
)
_THIN = (_Choice(64, 128), _Choice(64, 256), _Choice(128, 256))  # few rows, and no swap


def _choices(case: Case) -> list[_Choice]:
    """Large tiles from quack's own search space, and for small outputs narrow and split ones."""
    if case.grouped_along == "k":
        return list(_LARGE)
    if case.groups:
        return [*_GROUPED, *(_LARGE if case.m > 64 * case.groups else _THIN)]
    if case.gated:  # its tile is of both halves, and a multiple of 32 wide
        return [c for c in _LARGE if c.n % 32 == 0] if case.m > 128 else [*_THIN, *_SMALL]
    sm_count = torch.cuda.get_device_properties().multi_processor_count
    choices = list(_LARGE) if case.m > 128 else [_Choice(128, 256), *_FEW_ROWS]
    if case.m <= 128 or _Choice(128, 128).blocks(case) < 2 * sm_count:
        choices += _SMALL
    if case.activation is None:  # gemm_act has no split-K
        for tile in (_Choice(128, 128), _Choice(64, 64)):
            most = min(sm_count // tile.blocks(case), case.k // 512, 16)
            if most > 1:
                choices.append(replace(tile, split_k=2 ** int(math.log2(most))))
    return choices


def _way(choice: _Choice, case: Case) -> Way:
    config = GemmConfig(
        tile_m=choice.m,
        tile_n=choice.n,
        cluster_m=choice.cluster[0],
        cluster_n=choice.cluster[1],
        pingpong=choice.pingpong,
        swap_ab=choice.swap,
        is_dynamic_persistent=False,
    )

    def multiply(o: Operands) -> torch.Tensor:
        out = o.a.new_empty(o.a.shape[0], o.b.shape[1])
        # .fn is the function under quack's tuner, which would time its whole search space.
        gemm_tuned.fn(o.a, o.b, out, o.c, o.bias, config=config, split_k=choice.split_k)
        return out

    def multiply_and_activate(o: Operands) -> torch.Tensor:
        assert case.activation is not None
        name = (_GATES if case.gated else _ACTIVATIONS)[case.activation]
        _, out = gemm_act(
            o.a, o.b, o.c, o.bias, name, store_preact=False, tuned=False, config=config
        )
        return out

    def multiply_groups(o: Operands) -> torch.Tensor:
        assert o.offs is not None
        groups = (len(o.offs) - 1,) if case.grouped_along == "k" else ()
        out = o.a.new_empty(*groups, o.a.shape[0], o.b.shape[-1])
        gemm_tuned.fn(o.a, o.b, out, config=config, **{f"cu_seqlens_{case.grouped_along}": o.offs})
        return out

    if case.groups:
        return Repacking(_offsets_from_zero, multiply_groups)
    if case.gated:
        return Repacking(_interleaved, multiply_and_activate)
    return multiply_and_activate if case.activation else multiply


def _offsets_from_zero(o: Operands) -> Operands:
    assert o.offs is not None
    return o._replace(offs=torch.cat([o.offs.new_zeros(1), o.offs]))


def _interleaved(o: Operands) -> Operands:
    """One weight whose columns are the gate's and the other's in turn."""
    assert o.up is not None
    return o._replace(b=torch.stack([o.b.T, o.up.T], dim=1).flatten(0, 1).T, up=None)


def ways(case: Case) -> dict[str, Way]:
    if case.narrow or not case.aligned or case.activation not in (None, *_ACTIVATIONS):
        return {}
    return {str(choice): _way(choice, case) for choice in _choices(case)}


def compile_ahead(cases: Iterable[Case]) -> None:
    """Fill quack's disk cache through its pool of processes (QUACK_COMPILE_WORKERS of them)."""
    # A kernel serves every shape, so a small one stands in for each case.
    pending = {
        (replace(case, m=256, n=256, k=8192, groups=min(case.groups, 2)), name): way
        for case in cases
        for name, way in ways(case).items()
    }
    operands = {case: make_operands(case, "cuda") for case, _ in pending}
    with pool_scope():
        while True:
            for (case, name), way in list(pending.items()):
                try:
                    with contextlib.suppress(Exception):  # the check meets it again, and reports it
                        way(operands[case])
                except CompilePending:
                    continue
                del pending[case, name]
            if not pending:
                return
            time.sleep(0.2)
