"""From tensors of any rank and strides to the problem that the kernel sees."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from cutegemm.kernels.gemm.copies import PART
from cutegemm.kernels.gemm.problem import Operand, Problem
from cutegemm.kernels.gemm.signature import Groups
from cutegemm.kernels.gemm.terms import Chain, RowScales, Term
from cutegemm.kernels.parts.hardware import ITEM_BYTES, LINE, TMA_ALIGNMENT, ceil_div, dtype_name

MAX_EXTENT = 2**31 - 1024  # TMA's coordinates are int32, and the last tile overhangs
ZEROS = 8  # in the row that stands for both operands when K = 0

Dimension = tuple[int, dict[str, int]]  # its size, and each tensor's stride along it


def lower(inputs: Mapping[str, Any], terms: Sequence[Term], **kind: Any) -> list[Problem]:
    """Describe a checked call whose result is not empty, in each way that it can be run.

    An operand that TMA cannot address is a padded copy in the first way. In others threads load it.

    Args:
        inputs: "a", "b" and "out", shaped as for `torch.matmul`; "up" or "offs" if there is one;
            and whatever the terms load. None stands for what the call does not have.
        kind: The problem's `groups`, `block_scaling`, `promotes` and `padded`. Block scales are
            "scale_a" and "scale_b".
    """
    given = {name: x for name, x in inputs.items() if x is not None}
    empty_k = given["a"].shape[-1] == 0 or ("offs" in given and not given["offs"].numel())
    terms = [x for x in terms if _is_used(x, given) and not (empty_k and x == RowScales())]
    names = [name for term in terms for name in term.loads if name in given]
    tensors = {x: given[x] for x in ("a", "b", "out", *names) if isinstance(given[x], Tensor)}
    fields = {"terms": tuple(terms), "scalars": tuple(x for x in names if x not in tensors), **kind}
    fields["gated"], reduces = "up" in given, any(term.reduces for term in terms)
    copied = {x for x in names if reduces and _is_unaligned_tile(given[x])}  # TMA has to load them
    tensors |= {x: _padded(tensors[x], last_is_major=True) for x in copied}
    if empty_k:
        return [_of_zeros(_describe(tensors, copied, fields))]
    if kind.get("block_scaling"):
        fields["block_scales"] = tuple(_block_scales(x, given[x]) for x in ("scale_a", "scale_b"))

    if kind.get("promotes") and tensors["a"].itemsize == 4:
        tensors |= {x: _in_parts(tensors[x], last_is_k=x == "a") for x in "ab"}
        return [_describe(tensors, copied | {"a", "b"}, fields)]
    if "up" in given and _form(given["up"]) != _form(given["b"]):  # the two share their strides
        tensors["b"], copied = _padded(tensors["b"]), copied | {"b"}
    padded = _with_copies(tensors, copied, "ab", fields)
    stuck = [x.name for x in (padded.a, padded.b) if x.copy]
    if padded.gated or reduces or padded.groups or tensors["a"].itemsize != 2:
        return [padded]
    fewer = (some for count in range(len(stuck)) for some in itertools.combinations(stuck, count))
    return [padded, *(_with_copies(tensors, copied, some, fields) for some in reversed([*fewer]))]


def _is_used(term: Term, given: Collection[str]) -> bool:
    tensors = [name for name, extent in term.loads.items() if extent != "scalar"]
    return isinstance(term, Chain) or not tensors or any(name in given for name in tensors)


def _is_unaligned_tile(x: Tensor) -> bool:
    rows, columns = _strides(x, 2)
    misses = (x.data_ptr() | rows * x.itemsize) % TMA_ALIGNMENT
    return bool(rows and columns and (columns != 1 or misses))


def _form(tensor: Tensor) -> tuple:
    return tensor.stride(), tensor.data_ptr() % TMA_ALIGNMENT == 0


def _with_copies(
    tensors: dict[str, Tensor], copied: set[str], may_copy: Collection[str], fields: dict
) -> Problem:
    """Copy the operands one at a time, since a copy's strides may change how batches merge."""
    problem = _describe(tensors, copied, fields)
    for role, operand in enumerate((problem.a, problem.b)):
        extents, major = ((problem.m, problem.n)[role], problem.k), problem.needed_major(role)
        if major is None:
            addressable, last_is_major = operand.orientation(*extents)[1], None
        else:
            addressable, last_is_major = operand.is_major(major, extents[major]), major != role
        if operand.name in may_copy and not addressable:
            tensors = {**tensors, operand.name: _padded(tensors[operand.name], last_is_major)}
            return _with_copies(tensors, copied | {operand.name}, may_copy, fields)
    return problem


def _padded(tensor: Tensor, last_is_major: bool | None = None) -> Tensor:
    """Lay out a copy that TMA can address, as a meta tensor. An expanded batch stays one matrix."""
    steps, rank = tensor.stride(), tensor.dim()
    shape = [1 if steps[i] == 0 and i < rank - 2 else tensor.shape[i] for i in range(rank)]
    order = list(reversed(range(rank)))
    if last_is_major is None:
        last_is_major = rank < 2 or shape[-2] <= 1 or not 0 < steps[-2] < steps[-1]
    if not last_is_major and rank > 1:
        order[:2] = order[1], order[0]
    # Long rows start on an L2 line.
    multiple = (LINE if shape[order[0]] >= 512 else TMA_ALIGNMENT) // tensor.itemsize
    strides, step = [1] * rank, math.ceil(shape[order[0]] / multiple) * multiple
    for dimension in order[1:]:
        strides[dimension], step = step, step * shape[dimension]
    return tensor.new_empty_strided(shape, strides, device="meta")


def _in_parts(tensor: Tensor, last_is_k: bool) -> Tensor:
    """Lay out the high and low parts of a float32 operand, which alternate along K."""
    shape, mode = list(tensor.shape), -1 if last_is_k or tensor.dim() == 1 else -2
    shape[mode] = 2 * PART * ceil_div(shape[mode], PART)
    return _padded(tensor.new_empty_strided(shape, tensor.stride(), device="meta"), last_is_k)


def _of_zeros(problem: Problem) -> Problem:
    """With nothing to sum, both operands become one row of zeros, repeated."""
    dtype = problem.a.dtype if ITEM_BYTES[problem.a.dtype] == 2 else "bfloat16"
    zeros = Operand("zeros", dtype, (0, 1, 0, 0), outer_strides=(0,) * len(problem.outer))
    batch = (1, 1) if problem.groups in ("m", "n") else problem.batch
    plain: dict[str, Any] = {"groups": None, "block_scaling": None, "promotes": False}
    return problem._replace(k=ZEROS, batch=batch, a=zeros, b=zeros, **plain)


def _block_scales(name: str, scales: Tensor) -> Operand:
    group, *matrix = _strides(scales, 3)
    rows, depth = matrix if name == "scale_a" else matrix[::-1]
    return Operand(name, "float32", (rows, depth, group, 0))


def _strides(tensor: Tensor, rank: int) -> list[int]:
    """Broadcast to `rank` dimensions, with a stride of 0 wherever the tensor does not vary."""
    own = [step * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return [0] * (rank - len(own)) + own


def _describe(tensors: dict[str, Tensor], copied: Collection[str], fields: dict) -> Problem:
    groups: Groups | None = fields.get("groups")
    (m, along_m), (n, along_n), batches = (_of_groups if groups else _of_batches)(tensors)
    unit = 1, dict.fromkeys(tensors, 0)
    (first, second), outer = [*batches, unit, unit][:2], batches[2:]
    k, depth_a = tensors["a"].shape[-1], _strides(tensors["a"], 1)[-1]
    depth_b = _strides(tensors["b"], 1)[-min(2, tensors["b"].dim())]
    matrices = {"a": (along_m["a"], depth_a), "b": (along_n["b"], depth_b)}

    operands = []
    for name, tensor in tensors.items():
        matrix = matrices.get(name, (along_m[name], along_n[name]))
        starts = tuple(strides[name] for _, strides in outer)
        addresses = (tensor.data_ptr(), *(start * tensor.itemsize for start in starts))
        operands.append(
            Operand(
                name,
                dtype_name(tensor.dtype),
                (*matrix, first[1][name], second[1][name]),
                all(address % TMA_ALIGNMENT == 0 for address in addresses),
                starts,
                (tuple(tensor.shape), tensor.stride()) if name in copied else None,
            )
        )
    a, b, out, *loads = operands
    fields = {"batch": (first[0], second[0]), "outer": tuple(size for size, _ in outer), **fields}
    return Problem(m, n, k, a=a, b=b, out=out, loads=tuple(loads), **fields)


def _of_groups(tensors: dict[str, Tensor]) -> tuple[Dimension, Dimension, list[Dimension]]:
    """The groups are a batch, along which a tensor that they cut up does not vary."""
    a, b, out = (tensors[name] for name in ("a", "b", "out"))
    group, rows, columns = ({x: _strides(tensors[x], 3)[i] for x in tensors} for i in range(3))
    count = next(len(tensor) for tensor in (a, b, out) if tensor.dim() == 3)
    return (a.shape[-2], rows), (b.shape[-1], columns), [(count, group)]


def _of_batches(tensors: dict[str, Tensor]) -> tuple[Dimension, Dimension, list[Dimension]]:
    """Return M, N and the batch dimensions, longest first."""
    a, b, out = (tensors[name] for name in ("a", "b", "out"))
    has_m, has_n = a.dim() > 1, b.dim() > 1
    rank = out.dim() - has_m - has_n
    strides = {name: _strides(tensor, out.dim()) for name, tensor in tensors.items()}
    # Neither operand varies along the other's mode, and K is none of the result's.
    of_a, of_b = _strides(a, rank + 2), _strides(b, rank + 2)
    strides["a"] = of_a[:rank] + of_a[-2:-1] * has_m + [0] * has_n
    strides["b"] = of_b[:rank] + [0] * has_m + of_b[-1:] * has_n
    if a.shape[-1] == 0:
        strides["a"] = strides["b"] = [0] * out.dim()
    dimensions = [(size, {x: strides[x][i] for x in strides}) for i, size in enumerate(out.shape)]
    unit = 1, dict.fromkeys(tensors, 0)
    columns = dimensions.pop() if has_n else unit

    # M is one more dimension over which b is the same, so a batch that shares b may merge with it.
    merged = _merge(dimensions[::-1])
    rows = merged.pop(0) if merged and merged[0][1]["b"] == 0 else unit
    return rows, columns, sorted(merged, key=lambda dimension: -dimension[0])


def _merge(dimensions: list[Dimension]) -> list[Dimension]:
    """Join neighbours, innermost first, that every tensor walks with one stride."""
    merged: list[Dimension] = []
    for size, strides in dimensions:
        if size == 1:
            continue
        inner, steps = merged[-1] if merged else (0, {})
        if strides == {x: inner * step for x, step in steps.items()} and size * inner <= MAX_EXTENT:
            merged[-1] = inner * size, steps
        else:
            merged.append((size, strides))
    return merged
