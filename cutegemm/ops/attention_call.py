"""What attention and its gradient share: their arguments, checks, planning and the launch."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from cutegemm.kernels.attention.arguments import MAX_LENGTH, Band
from cutegemm.kernels.attention.launch import Launcher
from cutegemm.kernels.attention.plan import Plans
from cutegemm.kernels.attention.planner import choose_plan, list_specs
from cutegemm.kernels.attention.problem import Problem, describe
from cutegemm.kernels.attention.spec import MAX_WIDTH, PassName, Signature
from cutegemm.ops.alignment import example
from cutegemm.ops.operator import Operator, Output
from cutegemm.ops.product import DTYPES, INPUT_DTYPES, broadcasts
from cutegemm.runtime.device import Device

MAX_ROWS = 2**30  # of all heads and sequences together
MAX_SEQUENCES = 2**21  # that are packed, times their heads
PAGE_STEP = 8  # rows: a TMA box has to start on a swizzle's pattern


@dataclass(slots=True)
class AttentionCall(Operator):
    # Held to the traced strides, Inductor would copy q, k and v out of a joint projection.
    any_layout = True
    written: ClassVar[tuple[str, ...]]  # the kernel's names for the outputs

    q: Tensor
    k: Tensor
    v: Tensor
    attn_mask: Tensor | None
    cu_seq_q: Tensor | None
    cu_seq_k: Tensor | None
    kv_lengths: Tensor | None
    block_table: Tensor | None
    scale: float  # 0 for the default
    softcap: float  # 0 for none
    left: int  # how many keys a query sees on each side of its own place
    right: int
    bottom_right: bool

    def passes(self, signature: Signature) -> tuple[PassName, ...]:
        raise NotImplementedError

    def problem(self) -> Problem:
        outs = (output.empty(self.q, "meta") for output in self.outputs())
        tensors = {_kernels_name(name): x for name, x in self.tensors()}
        band = Band(-self.left, self.right, int(self.bottom_right))
        return describe(
            tensors | dict(zip(self.written, outs, strict=False)), band, self.softcap > 0
        )

    def plan(self, device: Device) -> Plans:
        problem = self.problem()
        return Plans(choose_plan(problem, x, device) for x in self.passes(problem.signature))

    def kernels(self, device: Device) -> list:
        return [plan.spec for plan in self.plan(device)]

    def candidates(self, device: Device) -> list:
        signature = self.problem().signature
        return [spec for name in self.passes(signature) for spec in list_specs(signature, name)]

    def launcher(self, plan: Plans, **substitutes: Any) -> Launcher:
        fields = (field.name for field in self.parameters())
        names = [None if getattr(self, x) is None else _kernels_name(x) for x in fields]
        return Launcher(plan, [*names, *self.written[: len(self.outputs())]], **substitutes)

    def extents(self) -> tuple:
        """Those of one head's scores."""
        return self.q.shape[2], *self.k.shape[2:]

    def count_scores(self) -> int:
        """The host does not know packed sequences' lengths, and takes them to be equal."""
        keys = self.k.shape[2] * (1 if self.block_table is None else self.block_table.shape[1])
        parts = 1 if self.cu_seq_k is None else self.cu_seq_k.shape[0] - 1
        return math.prod(self.q.shape[:3]) * keys // parts

    def check(self) -> None:
        self._check_matrices()
        self._check_sequences()
        if not (0 <= self.scale < math.inf and 0 <= self.softcap < math.inf):
            raise ValueError(
                f"scale is {self.scale} and softcap {self.softcap}: pass positive ones"
            )
        if not 0 <= min(self.left, self.right) <= max(self.left, self.right) <= MAX_LENGTH:
            raise ValueError(f"the window is {self.left, self.right}: pass 0 to {MAX_LENGTH} keys")
        if (mask := self.attn_mask) is None:
            return
        if self.cu_seq_q is not None or self.kv_lengths is not None:
            raise ValueError(
                "attn_mask is given with lengths: put them in the mask, or leave it out"
            )
        if mask.dtype not in (torch.bool, *DTYPES):
            raise TypeError(f"attn_mask is {mask.dtype}: pass attn_mask.bool(), or floats to add")
        scores = (*self.q.shape[:3], self.k.shape[2])
        if not broadcasts(mask, scores):
            raise ValueError(
                f"attn_mask has shape {tuple(mask.shape)}, which does not broadcast to the scores' "
                f"{scores}: give it that shape, or 1 where it does not vary"
            )

    def _check_matrices(self) -> None:
        q, k, v = self.q, self.k, self.v
        for name, x in (("q", q), ("k", k), ("v", v)):
            has = f"{name} has shape {tuple(x.shape)}"
            if x.dtype not in INPUT_DTYPES:
                raise TypeError(
                    f"{name} is {x.dtype}, and attention takes float16 and bfloat16: "
                    f"pass {name}.bfloat16() or {name}.half()"
                )
            if x.dtype != q.dtype:
                raise TypeError(f"q is {q.dtype} but {name} is {x.dtype}: pass {name}.to(q.dtype)")
            if x.dim() != 4:
                raise ValueError(f"{has}: pass (batch, heads, length, width)")
            if x.shape[3] % 8 or not 0 < x.shape[3] <= MAX_WIDTH:
                raise ValueError(
                    f"{has}, and a head's width has to be a multiple of 8 up to {MAX_WIDTH}: "
                    "pad it with zeros and pass the scale, or call torch's attention"
                )
            is_pool = name != "q" and self.block_table is not None
            if x.shape[2] > MAX_LENGTH or (math.prod(x.shape[:3]) > MAX_ROWS and not is_pool):
                raise ValueError(
                    f"{has}: cut it into parts of at most {MAX_ROWS} rows, {MAX_LENGTH} in a head"
                )
        shapes = f"q has shape {tuple(q.shape)}, k has {tuple(k.shape)} and v has {tuple(v.shape)}"
        if q.shape[3] != k.shape[3] or k.shape[:3] != v.shape[:3]:
            raise ValueError(f"{shapes}: give k the width of q, and v all other sizes of k")
        if q.shape[1] % k.shape[1] if k.shape[1] else q.shape[1]:
            raise ValueError(f"{shapes}: give k a number of heads that divides q's")

    def _check_sequences(self) -> None:
        q, k, table, sequences = self.q, self.k, self.block_table, self.q.shape[0]
        if self.cu_seq_q is not None:
            sequences = self.cu_seq_q.numel() - 1
            if q.shape[0] != 1 or not 0 < sequences * max(q.shape[1], 1) <= MAX_SEQUENCES:
                raise ValueError(
                    f"q has shape {tuple(q.shape)} and cu_seq_q has {sequences + 1} offsets: pass "
                    f"a batch of 1 with at least one sequence, and at most {MAX_SEQUENCES} heads "
                    "in all"
                )
            if (self.cu_seq_k is None) == (self.kv_lengths is None):
                raise ValueError("cu_seq_q is given: pass either cu_seq_k or kv_lengths with it")
        elif self.cu_seq_k is not None:
            raise ValueError("cu_seq_k is given: pass cu_seq_q with it")
        if table is not None and self.kv_lengths is None:
            raise ValueError("block_table is given: pass kv_lengths with it")

        shapes = dict.fromkeys(("cu_seq_q", "cu_seq_k"), (sequences + 1,))
        shapes["kv_lengths"] = (sequences,)
        for name, x in self.tensors():
            wanted = (sequences, *x.shape[-1:]) if name == "block_table" else shapes.get(name)
            if wanted and x.dtype != torch.int32:
                raise TypeError(f"{name} is {x.dtype}: pass {name}.int()")
            if wanted and (x.shape != wanted or not x.dim()):
                raise ValueError(f"{name} has shape {tuple(x.shape)}: pass {wanted}")
        if table is None and k.shape[0] != (batch := sequences if self.cu_seq_k is None else 1):
            raise ValueError(f"k has shape {tuple(k.shape)}: pass a batch of {batch}")
        if table is not None and (
            k.shape[2] % PAGE_STEP or k.shape[2] * table.shape[1] > MAX_LENGTH
        ):
            raise ValueError(
                f"k has pages of {k.shape[2]} rows, and block_table has {table.shape[1]} for a "
                f"sequence: pass a multiple of {PAGE_STEP} rows, and at most {MAX_LENGTH} in all"
            )


def _kernels_name(field: str) -> str:
    return "out" if field == "result" else field


def like_heads(x: Tensor, width: Any) -> Output:
    """Lay a result out as `x` is: with a token's heads together, or a head's tokens."""
    (batch, heads, length, _), (_, between_heads, between_tokens, _) = x.shape, x.stride()
    if not 0 < (example(between_heads) or 0) < (example(between_tokens) or 0):
        return Output.row_major((batch, heads, length, width), x.dtype)
    strides = Output.row_major((batch, length, heads, width), x.dtype).strides
    return Output((batch, heads, length, width), (strides[0], strides[2], strides[1], 1), x.dtype)
