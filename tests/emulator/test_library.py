"""The library's kernels in the emulator, on ragged shapes: exact, and with no report."""

from dataclasses import replace

import pytest
import torch

from cutegemm.emulator import DslFunction
from cutegemm.kernels.gemm.planner.candidates import LISTS, serving
from cutegemm.kernels.quantize.spec import PEAK_BLOCKS
from cutegemm.lab.library import emulate_product, small_gpu
from cutegemm.ops.chained_gemm import ChainedGemm
from cutegemm.ops.gated_linear import GatedLinear
from cutegemm.ops.gemm import Gemm
from cutegemm.ops.grouped_gemm import GroupedGemm
from cutegemm.ops.joined_linear import JoinedLinear
from cutegemm.ops.quantize import Quantize
from cutegemm.ops.scaled_gemm import ScaledGemm
from cutegemm.runtime.cache import as_argument
from cutegemm.runtime.compiler import ENTRY, compile_kernels

DEVICE = small_gpu(8)
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def integers(*shape, dtype=torch.bfloat16):
    return torch.randint(-3, 4, shape).to(dtype)


def scales(*shape):
    return 2.0 ** torch.randint(-1, 2, shape)


def fused(m, n, k):
    return Gemm(integers(m, k), integers(n, k).T, integers(n), integers(m, n), "relu")


def transposed(m, n, k):
    m += -m % 8
    return Gemm(integers(2, k, m).mT, integers(2, k, n), integers(m, 1), out_dtype=torch.float32)


def unaligned(m, n, k):
    return Gemm(integers(m, k + 1), integers(n + 1, k + 1).T, saves=True, activation="relu")


def by_rows(a_type, b_type):
    def make(m, n, k):
        a, w = integers(m, k + 8, dtype=a_type), integers(n, k + 8, dtype=b_type)
        return ScaledGemm(a, w.T, scales(m, 1), scales(1, n), fast_accum=True)

    return make


def by_blocks(m, n, k):
    m, steps = m + -m % 4, -(-(k + 8) // 128)  # so that a's scales can come in bulk
    a, w = (integers(rows, k + 8, dtype=E4M3) for rows in (m, n))
    return ScaledGemm(a, w.T, scales(steps, m).T, scales(steps, -(-n // 128)))


def gated(m, n, k):
    return GatedLinear(integers(m, k), integers(n, k), integers(n, k), "relu")


def gated_with_biases(m, n, k):
    return replace(gated(m, n, k), b_gate=integers(n), b_up=integers(n), saves=True)


def chained(chain, reduction, tiles, gated=False):
    def make(m, n, k):
        a, b, up = integers(m, k), *(integers(n, k).T for _ in range(2))
        loads = integers(n), integers(m, 1), *(integers(m, n) for _ in range(tiles))
        return ChainedGemm(a, b, up if gated else None, chain, reduction, *loads)

    return make


def joined(m, n, k):
    weights = [integers(rows, k) for rows in (2 * n, n, n)]
    return JoinedLinear(integers(m, k), *weights, *(integers(len(each)) for each in weights))


def grouped_rows(m, n, k):
    offs = torch.tensor([0, 3, m // 2, m - 1], dtype=torch.int32)
    return GroupedGemm(integers(m, k), integers(4, n, k).mT, offs)


def grouped_depth(m, n, k):
    offs = torch.tensor([0, 130, 131, k - 1], dtype=torch.int32)
    return GroupedGemm(integers(k, m + -m % 8).T, integers(k, n), offs)


PRODUCTS = {
    "fused": ("plain", fused),
    "transposed": ("plain", transposed),
    "unaligned": ("plain", unaligned),
    "int8": ("plain", by_rows(torch.int8, torch.int8)),
    "fp8": ("plain", by_rows(E5M2, E4M3)),
    "block scales": ("promoted", by_blocks),
    "gated": ("gated", gated),
    "gated with biases": ("gated", gated_with_biases),
    "gated chain": ("gated", chained("maximum(x * t1, t0) * up", None, 0, gated=True)),
    "two tiles": ("plain", chained("store(x * t2 + t0); where(lt(x, t1), t3, -x)", None, 2)),
    "column sums": ("summing", chained("x * t2 + t0 - t1", "column sums", 1)),
    "joined": ("plain", joined),
    "grouped rows": ("grouped", grouped_rows),
    "grouped depth": ("grouped", grouped_depth),
}


def kind(choice):
    """The kind of consumer and of split."""
    config = choice.config
    consumers = "ping-pong" if config.pingpong else f"{config.consumers} together"
    return f"{consumers}, {'by threads' if config.thread_loads else config.split}"


# By default, the first kernel of each kind. The sweep takes all of them, for several products.
QUICK = {
    "fused": {kind(choice) for choice in LISTS["plain"]} - {"1 together, by threads"},
    "unaligned": {"1 together, by threads"},
    "block scales": {"3 together, stream"},
    "two tiles": {"ping-pong, none"},
    "column sums": {"ping-pong, none"},
    "joined": {"1 together, cluster"},
    "grouped rows": {"2 together, none"},
}


def trials():
    for product, (listed, _) in PRODUCTS.items():
        seen = set()
        for index, choice in enumerate(LISTS[listed]):
            first = kind(choice) not in seen
            seen.add(kind(choice))
            name = f"{product}, {kind(choice)}, {choice.config}{', swapped' * choice.swapped}"
            quick = first and kind(choice) in QUICK.get(product, ())
            wanted = first or product in ("fused", "block scales", "gated")
            if wanted and (product == "unaligned" or not choice.config.thread_loads):
                marks = [] if quick else pytest.mark.sweep
                yield pytest.param(product, choice, index, id=name.replace("×", "x"), marks=marks)


def test_the_default_run_has_every_kind():
    quick = {kind(trial.values[1]) for trial in trials() if not trial.marks}
    assert quick == {kind(choice) for choices in LISTS.values() for choice in choices}


@pytest.mark.parametrize(("product", "choice", "index"), list(trials()))
def test_a_product_is_exact(product, choice, index):
    """Kernels take turns at the shapes of a cluster, and at their widths."""
    torch.manual_seed(index)
    few_rows = choice.config.split == "cluster"
    call = PRODUCTS[product][1](*((21, 136, 712) if few_rows else (203, 136, 392)))
    call.validate()
    problems = call.problems(call.outputs()[0].empty(torch.empty(0), "meta"))
    spec, swapped = serving(choice, problems[-choice.config.thread_loads].signature())
    if spec.misfit:
        pytest.skip("the planner does not offer this kernel for this kind of product")
    config, width = spec.config, spec.widths[-1 - index % len(spec.widths)]
    split = config.split
    if config.can_multicast and product != "grouped depth":
        config = replace(config, cluster_m=1 + index % 2, cluster_n=1 + index // 2 % 2)
    splits = {"none": 1, "cluster": 3, "stream": 0 if index % 2 else 3}[split]  # 0 deals evenly
    choice = choice._make((config, swapped, splits, width))
    if split == "stream":  # which needs a GPU on which the last wave is not full
        plans = (call.plan(small_gpu(sms), choice) for sms in range(24, 64, 4))
        plan = next(each for each in plans if each.schedule.shared_tiles)
    else:
        plan = call.plan(DEVICE, choice)
        assert ("K split" in str(plan)) == (split == "cluster")

    outs, runs = emulate_product(call, plan, *compile_kernels([plan.spec.kernel]))
    assert sum(run.counts.multiply_adds for run in runs) > 0
    for out, exact in zip(outs, call.reference(), strict=True):
        assert torch.equal(out, exact.to(out.dtype)), str(plan)


def of_many_widths():
    whole = (x for x in LISTS["plain"] if x.config.narrowest and x.config.split == "none")
    for index, choice in enumerate(whole):
        name = f"{choice.config}{', swapped' * choice.swapped}".replace("×", "x")
        yield pytest.param(choice, id=name, marks=[pytest.mark.sweep] * bool(index))


@pytest.mark.parametrize("choice", list(of_many_widths()))
def test_a_block_takes_several_tiles_that_lack_some_chunks_of_c(choice):
    """The barrier of a chunk that is never loaded still needs a wait in each of its phases."""
    torch.manual_seed(0)
    call = fused(520, 520, 72)
    call.validate()
    plan = call.plan(small_gpu(2), choice._replace(width=choice.config.narrowest))
    (out,), _ = emulate_product(call, plan, *compile_kernels([plan.spec.kernel]))
    assert torch.equal(out, call.reference()[0].to(out.dtype))


@pytest.mark.parametrize(
    ("dtype", "recipe", "k"),
    [
        (E4M3, "tensor", 200),
        pytest.param(torch.int8, "row", 203, marks=pytest.mark.sweep),
        pytest.param(E5M2, "1x128", 328, marks=pytest.mark.sweep),
        pytest.param(E4M3, "128x128", 328, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_quantize_has_the_references_bits(dtype, recipe, k):
    torch.manual_seed(0)
    call = Quantize(torch.randn(150, k).bfloat16(), dtype, recipe)
    plan, (values, found) = call.plan(DEVICE), call.empty_results("cpu")
    (binaries,) = compile_kernels([plan.spec])
    peaks = torch.empty(PEAK_BLOCKS, dtype=torch.int32)
    tensors = {"x": call.x, "values": values, "scales": found, "peaks": peaks}
    addresses = (tensor.data_ptr() for tensor in tensors.values())
    function = DslFunction(binaries.object_file, ENTRY, binaries.ptx)
    function(*addresses, as_argument(plan.geometry), 0, tensors=tensors)
    expected_values, expected_scales = call.reference()
    assert torch.equal(values.float(), expected_values.float())
    assert torch.equal(found, expected_scales)
