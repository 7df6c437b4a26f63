"""Chooses each pass's tile, and how heads are packed and keys split, by a model of its time."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from cutegemm.kernels.attention.plan import Choice, Cut, Plan, make_plan
from cutegemm.kernels.attention.problem import Problem
from cutegemm.kernels.attention.spec import ITEM_BYTES, AttentionSpec, PassName, Signature, Tiling
from cutegemm.kernels.parts.hardware import WGMMA_ROWS, ceil_div
from cutegemm.runtime.device import Device

Entry = TypeVar("Entry")


class Cost(NamedTuple):
    """In cycles of the GPU's highest clock. docs/attention.md says how they were fitted."""

    step: int
    tile: int  # beside its steps


# The forward pass's tiles for heads up to each width. More columns would spill registers.
FORWARD: dict[int, dict[Tiling, Cost]] = {
    64: {
        Tiling(3, 128): Cost(2950, 3740),
        Tiling(2, 128): Cost(2360, 3260),
        Tiling(2, 208): Cost(3950, 3830),
        Tiling(1, 128): Cost(1690, 1920),
    },
    128: {
        Tiling(2, 128): Cost(2740, 6040),
        Tiling(3, 80): Cost(2380, 6680),
        Tiling(1, 64): Cost(1130, 2820),
    },
    192: {Tiling(2, 96): Cost(2970, 11120), Tiling(1, 64): Cost(1470, 3920)},
    256: {Tiling(2, 80): Cost(3420, 13920), Tiling(1, 64): Cost(1750, 5600)},
}
BACKWARD: dict[PassName, dict[int, Tiling]] = {
    "dq": {128: Tiling(2, 128), 192: Tiling(2, 64), 256: Tiling(2, 48)},
    "dkv": {128: Tiling(2, 64)},
    "dk": {192: Tiling(2, 64), 256: Tiling(2, 48)},
    "dv": {256: Tiling(2, 64)},
}

MERGE_CYCLES = 3500
LEAST_SPLIT_KEYS = 128  # with fewer, merging takes longer than the split saves
MOST_SPLIT_WAVES = 4  # with more, a last wave that is not full costs little
SAMPLES = 8  # of a line's tiles, whose steps are counted


def list_specs(signature: Signature, name: PassName) -> list[AttentionSpec]:
    """List every kernel that a pass may choose, whatever the lengths."""
    tilings = _at(FORWARD, signature) if name == "forward" else [_at(BACKWARD[name], signature)]
    return [AttentionSpec(signature, name, tiling) for tiling in tilings]


def _at(by_width: Mapping[int, Entry], signature: Signature) -> Entry:
    width = max(signature.key_width, signature.value_width)
    return next(entry for most, entry in by_width.items() if width <= most)


def backward_passes(signature: Signature) -> tuple[PassName, ...]:
    fits = max(signature.key_width, signature.value_width) <= max(BACKWARD["dkv"])
    return ("dq", "dkv") if fits else ("dq", "dk", "dv")


def choose_plan(problem: Problem, name: PassName, device: Device) -> Plan:
    choices = list_choices(problem, name)
    if name == "forward":
        # A second consumer would only wait, if the first has all the rows.
        few = _count_rows(problem, choices[-1]) <= WGMMA_ROWS
        split = (x for each in choices[-1 if few else 0 :] for x in _splits(problem, each, device))
        choices = [min(split, key=lambda choice: estimate(problem, choice, device))]
    return make_plan(problem, choices[0], device)


def list_choices(problem: Problem, name: PassName) -> list[Choice]:
    """Give each kernel the packing that makes the fewest tiles. The smallest tile comes last."""
    return [
        min(
            (Choice(spec, x) for x in _packs(problem, spec)), key=lambda x: _count_tiles(problem, x)
        )
        for spec in list_specs(problem.signature, name)
    ]


def _splits(problem: Problem, choice: Choice, device: Device) -> list[Choice]:
    """Split the keys not at all, or so that the tiles fill some whole waves."""
    tiles, most = _count_tiles(problem, choice), ceil_div(problem.sizes.keys, LEAST_SPLIT_KEYS)
    counts = (waves * device.sms // tiles for waves in range(MOST_SPLIT_WAVES + 1))
    return [choice._replace(splits=x) for x in sorted({max(min(x, most), 1) for x in counts})]


def _count_rows(problem: Problem, choice: Choice) -> int:
    return choice.pack * ceil_div(problem.sizes.queries, _parts(problem))


def _packs(problem: Problem, spec: AttentionSpec) -> list[int]:
    """Heads can share a tile if they share their keys and their mask."""
    group = problem.sizes.heads // problem.sizes.kv_heads
    most = 1 if spec.transposed or problem.mask.heads > 1 else min(group, WGMMA_ROWS)
    return [pack for pack in range(1, most + 1) if group % pack == 0]


def _count_tiles(problem: Problem, choice: Choice) -> int:
    """Count the tiles that have rows, as if packed sequences were all of one length."""
    cut, parts = Cut.of(problem, choice), _parts(problem)
    return cut.lines * parts * ceil_div(cut.rows, parts * cut.tokens * choice.spec.tiling.consumers)


def _parts(problem: Problem) -> int:
    return max(problem.sizes.sequences, 1) if problem.signature.packed else 1


def estimate(problem: Problem, choice: Choice, device: Device) -> float:
    """Return the forward pass's time in cycles."""
    spec, sizes, tiles = choice.spec, problem.sizes, _count_tiles(problem, choice)
    cost, columns = _at(FORWARD, spec.signature)[spec.tiling], spec.tiling.columns
    widths = sizes.key_width + sizes.value_width
    steps = [ceil_div(count, choice.splits) for count in _sample_steps(problem, choice)]
    times, waves = [count * cost.step + cost.tile for count in steps], tiles / device.sms
    busy = max(max(times), waves * statistics.fmean(times) + -waves % 1 * min(times))
    keys = sizes.keys // (_parts(problem) if problem.signature.keys == "packed" else 1)
    streamed = sizes.sequences * sizes.kv_heads * min(max(steps) * choice.splits * columns, keys)
    reading = streamed * widths * ITEM_BYTES * device.clock_hz / device.memory_bytes_per_second
    # When memory is the limit, the last step and the end of the last tile follow the last load.
    return max(busy, reading + cost.step + cost.tile) + MERGE_CYCLES * (choice.splits > 1)


def _sample_steps(problem: Problem, choice: Choice) -> list[int]:
    """Count the steps of some tiles, from a line's first to its last."""
    band, cut, parts = problem.band, Cut.of(problem, choice), _parts(problem)
    rows = ceil_div(cut.rows, parts)
    length = cut.columns // parts if problem.signature.keys == "packed" else cut.columns
    shift = band.from_end * (length - rows)
    tile, columns = cut.tokens * choice.spec.tiling.consumers, choice.spec.tiling.columns
    counts = []
    for slot in {(rows - 1) // tile * i // (SAMPLES - 1) for i in range(SAMPLES)}:
        left = max(slot * tile + band.lowest + shift, 0)
        right = min(min((slot + 1) * tile, rows) + band.highest + shift, length)
        counts.append(max(ceil_div(right, columns) - left // columns, 0))
    return counts
