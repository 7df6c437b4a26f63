"""What is particular to note 14: its packing, its bit trick, and its kernels at the edges."""

import importlib
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from cutegemm import lab
from cutegemm.kernels.gemm.packing import Packing
from cutegemm.lab.emulation import check_emulated, emulate
from cutegemm.lab.exercises import NotYet
from cutegemm.lab.folders import ROOT, scripts
from cutegemm.lab.kernel import import_kernel
from cutegemm.lab.operands import check, make_operands
from cutegemm.lab.options import parse_options
from cutegemm.ops import packed_weights
from cutegemm.sass import read_machine_code

FOLDER = ROOT / "14-four-bit-weights"
KERNELS = {language: import_kernel(path) for language, path in scripts(FOLDER).items()}
NOTE = KERNELS["dsl"].note
port = importlib.import_module("cutedsl_four_bit_weights")
operator = importlib.import_module("four_bit_case")
Layer = operator.Layer

STEPS = (1, 2, 3, 4, 5)
EDGES = [
    Layer(1, 1, 128),
    Layer(17, 129, 256),  # a second tile of X with one row, and a second block with one of W
    Layer(16, 64, 2304),  # the pipeline goes round more than twice
]


def builds(*steps):
    """Each of the steps in each language. nvcc is slow, so the C++ is left to the sweep."""
    cpp = [pytest.param("cpp", step, marks=pytest.mark.sweep) for step in steps]
    return pytest.mark.parametrize(("language", "step"), [*(("dsl", s) for s in steps), *cpp])


def random_codes(n, k):
    """All 16 codes, and scales of both signs and many sizes."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (n, k), generator=generator, dtype=torch.uint8)
    scales = torch.randn(n, k // 128, generator=generator)
    return codes, (scales * 2.0 ** torch.linspace(-60, 60, n)[:, None]).bfloat16()


def test_a_weight_is_quantised_to_within_half_a_scale():
    w = torch.randn(5, 384, generator=torch.Generator().manual_seed(0))
    w[2, :128] = 0
    codes, scales = operator.quantise(w)
    steps = scales.float().repeat_interleave(128, 1)
    assert (((codes.float() - 8) * steps - w).abs() <= steps * 0.5001).all()
    assert (codes.min(), codes.max()) == (1, 15) and (codes[2, :128] == 8).all()


@pytest.mark.parametrize("order", operator.ORDERS)
def test_unpacking_undoes_packing(order):
    codes, scales = random_codes(131, 384)
    slabs = operator.pack(codes, scales, order)
    assert slabs.shape == (4, 3, 1056) and slabs.is_contiguous()
    assert all(map(torch.equal, operator.unpack(slabs, order, 131), (codes, scales)))


def test_the_last_order_is_the_librarys():
    codes, scales = random_codes(128, 512)
    theirs = packed_weights.pack(codes, scales, None, Packing("int4", 128))
    assert torch.equal(operator.pack(codes, scales, "pairs").view(torch.uint8), theirs)


@pytest.mark.parametrize(
    ("order", "in_a_word"), [("threads", range(8)), ("pairs", [0, 4, 1, 5, 2, 6, 3, 7])]
)
def test_a_threads_fragment_is_two_vectors(order, in_a_word):
    thread, vector, word, nibble = np.ix_(range(128), range(2), range(4), in_a_word)
    wanted = 32 * (128 * vector + thread) + 8 * word + nibble
    assert np.array_equal(port.nibbles(order), wanted.reshape(128, 64))


def test_every_step_gets_the_same_layer_and_the_peer_computes_it():
    cases = [spec.case for spec in NOTE.specs(EDGES[1])]
    assert [case.order for case in cases] == [None, "rows", "rows", "threads", "pairs"]
    wide = make_operands(cases[0], "cpu")
    for case in cases:
        x = make_operands(case, "cpu")
        assert torch.equal(case.weights(x), wide.w) and torch.equal(x.x, wide.x)
        assert check(lambda y, case=case: case.peer([y]).calls[0](), case, x).passed


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--shape 1 64 192", "multiple of the group"),
        ("--shape 0 64 128", "must be positive"),
        ("--shape 1 65536 32768", "32 bits"),
        ("--shape 600000 8 128 --tokens 8", "65,535 tiles"),
        ("--step 1 --stages 8", "fewer --stages"),
        ("--step 2 --tokens 128 --stages 6", "fewer --stages"),
    ],
)
def test_bad_options_are_refused(argv, message, capsys):
    with pytest.raises(SystemExit):
        parse_options(NOTE, argv.split())
    assert message in capsys.readouterr().err


def test_the_compiled_port_takes_its_arguments_as_far_as_the_device():
    for spec in NOTE.specs(EDGES[0]):
        with pytest.raises(ValueError, match="expected device_type=cuda"):
            KERNELS["dsl"].load(spec)(make_operands(spec.case, "cpu"))


@builds(*STEPS)
@pytest.mark.parametrize("case", EDGES, ids=lambda case: "x".join(map(str, case.shape)))
def test_a_step_is_right_at_the_edges_and_as_predicted(language, step, case):
    spec = NOTE.spec(case, {"step": step})
    verdict, run = check_emulated(KERNELS[language], spec)
    assert verdict.passed and not run.clues, verdict.remark
    predicted = port.predict(spec)
    assert predicted[port.TMA_BYTES] == run.counts.tma_load_bytes
    assert predicted.get(lab.SHARED_LOAD_CONFLICTS, 0) == run.counts.shared_loads.conflicts


@pytest.mark.parametrize(
    "flags",
    [
        {"step": 5, "tokens": 64, "stages": 3, "consumers": 1},
        pytest.param(
            {"step": 1, "tokens": 8, "stages": 6, "consumers": 1}, marks=pytest.mark.sweep
        ),
        pytest.param({"step": 2, "tokens": 128, "stages": 2}, marks=pytest.mark.sweep),
    ],
)
@pytest.mark.parametrize("language", ["dsl", pytest.param("cpp", marks=pytest.mark.sweep)])
def test_other_flags_are_right(language, flags):
    verdict, _ = check_emulated(KERNELS[language], NOTE.spec(Layer(35, 70, 896), flags))
    assert verdict.passed, verdict.remark


def identity_times(codes, scales, spec, device="cpu"):
    """Operands whose product is the weights themselves, and those weights by the definition."""
    slabs = operator.pack(codes, scales, spec.case.order)
    x = replace(make_operands(spec.case, device), w=slabs.to(device))
    x.x.copy_(torch.eye(128))
    return x, ((codes.double() - 8) * scales.double()).bfloat16().T


@builds(2, 3, 4, 5)
def test_every_weight_is_rounded_once(language, step):
    spec = NOTE.spec(Layer(128, 64, 128), {"step": step})
    x, weights = identity_times(*random_codes(64, 128), spec)
    emulate(KERNELS[language].emulator(spec), x)
    assert torch.equal(x.out, weights)


@builds(4, 5)
def test_the_machine_code_has_the_instructions_that_the_text_counts(language, step):
    (code,) = read_machine_code(KERNELS[language].binary(NOTE.spec(EDGES[0], {"step": step})))
    assert not code.spills and not code.wgmma_serialised
    start = next(i for i, text in enumerate(code.instructions) if text.startswith("LDS"))
    end = next(i for i, text in enumerate(code.instructions) if text.startswith("HGMMA"))
    count = Counter(re.split(r"[. ]", text)[0] for text in code.instructions[start:end])
    wanted = {"I2FP": 64, "F2FP": 32} if step == 4 else {"I2FP": 0, "HADD2": 32, "SHF": 24}
    assert {name: count[name] for name in wanted} == wanted
    assert (count["LDS"], count["HMUL2"]) == (3, 32)
    assert step == 4 or 32 <= count["LOP3"] < 40, "the mask and the magic are one instruction"


@pytest.mark.parametrize(
    ("mistake", "hint"),
    [
        ({"constants": lambda place: (15 << 4 * place, 0x6400, 1032)}, "nibble 1, .* 1 apart"),
        ({"constants": lambda place: (15, 0x6400, 1024)}, "the code 8 gives 8"),
        ({"constants": lambda place: (255, 0x6400, 1032)}, "through the mask"),
        ({"pack": lambda codes: sum(c << 4 * i for i, c in enumerate(codes))}, "16 bits apart"),
    ],
)
def test_the_exercise_names_each_mistake(mistake, hint, solved_but_for):
    judge = solved_but_for(FOLDER, mistake)
    with pytest.raises(NotYet, match=hint):
        judge()


@pytest.mark.hopper
@builds(2, 5)
def test_on_a_gpu_a_step_is_exact_and_right_at_the_edges(language, step):
    spec = NOTE.spec(Layer(128, 64, 128), {"step": step})
    launch = KERNELS[language].load(spec)
    x, weights = identity_times(*random_codes(64, 128), spec, "cuda")
    launch(x)
    assert torch.equal(x.out.cpu(), weights)
    for case in (replace(edge, order=spec.case.order) for edge in EDGES):
        verdict = check(launch, case, make_operands(case))
        assert verdict.passed, (case.title, verdict)
