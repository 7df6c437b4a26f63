"""What is particular to note 15: its reference, its cases, and its kernels at the edges."""

import importlib
import itertools

import pytest
import torch
import torch.nn.functional as F

from cutegemm.lab.emulation import check_emulated, emulate
from cutegemm.lab.exercises import NotYet
from cutegemm.lab.folders import ROOT, scripts
from cutegemm.lab.kernel import import_kernel
from cutegemm.lab.operands import check, make_operands
from cutegemm.lab.options import parse_options

FOLDER = ROOT / "15-convolution"
KERNELS = {language: import_kernel(path) for language, path in scripts(FOLDER).items()}
NOTE = KERNELS["dsl"].note
port = importlib.import_module("cutedsl_convolution")
Conv = importlib.import_module("conv_case").Conv

UNEVEN = {"window": (2, 5), "padding": (0, 1)}
SIGNAL = {"window": (1, 15), "padding": (0, 7)}
# (steps, case). These share the builds of the note's own cases.
EDGES = [
    ((1, 2), Conv(3, 1, 1, 1, 1, **SIGNAL)),  # all taps but one are padding
    ((1, 2), Conv(1, 1, 1025, 1, 1, **SIGNAL)),  # the second tile has one pixel
    ((1, 2), Conv(2, 3, 33, 8, 16)),
    ((3, 4), Conv(1, 1, 1, 64, 8)),
    ((3, 4), Conv(43, 1, 3, 64, 136)),  # a tile spans 43 images, and the second has one row
    ((4,), Conv(7, 8, 9, 64, 8, stride=2)),  # the last window ends in the padding, or before it
    ((4,), Conv(2, 9, 11, 192, 8, **UNEVEN)),
]
MORE = [
    ((1, 2), Conv(2, 9, 70, 3, 6, stride=2, **UNEVEN)),
    ((3, 4), Conv(9, 10, 17, 64, 8, stride=3, **UNEVEN)),
    ((4,), Conv(2, 1, 150, 64, 8, **SIGNAL)),
    ((4,), Conv(2, 9, 9, 64, 264, (1, 1), (0, 0), settings={"tile_n": 256, "stages": 2})),
]


def edges():
    """Each edge in each language. A build of its own, or nvcc's, is left to the sweep."""
    params = [
        pytest.param(
            language,
            NOTE.spec(case, {"step": step}),
            id=f"{language}-step{step}-{'x'.join(map(str, case.shape))}",
            marks=[] if language == "dsl" and (steps, case) in EDGES else pytest.mark.sweep,
        )
        for language, (steps, case) in itertools.product(KERNELS, EDGES + MORE)
        for step in steps
    ]
    return pytest.mark.parametrize(("language", "spec"), params)


def test_the_reference_and_the_peer_follow_the_definition():
    case = Conv(2, 7, 10, 3, 4, stride=2, **UNEVEN)
    x = make_operands(case, "cpu")
    padded, wanted = F.pad(x.x.double(), (0, 0, 1, 1)), torch.zeros(2, 3, 4, 4).double()
    for p, q, r, s in itertools.product(range(3), range(4), range(2), range(5)):
        wanted[:, p, q] += padded[:, 2 * p + r, 2 * q + s] @ x.weight[:, r, s].double().T
    assert torch.equal(case.reference(x), wanted.half())
    assert check(lambda y: y.out.copy_(case.peer([y]).calls[0]()), case, x).passed


def test_a_case_runs_the_steps_that_suit_it():
    def steps(*argv):
        return [spec["step"] for spec in parse_options(NOTE, argv).specs]

    assert steps() == [1, 2, 1, 2, 1, 2, 3, 4, 4, 4, 4]
    assert steps("--step", "3") == [3] * 4
    assert steps("--case", "3", "--shape", "1", "8", "8", "3", "64") == [1, 2]


@pytest.mark.parametrize("shape", [(5, 1, 3000, 6, 20), (5, 90, 90, 1, 7), (5, 90, 90, 40, 48)])
def test_the_emulator_gets_the_same_build_as_the_large_case(shape):
    spec = NOTE.spec(NOTE.cases[1].resized(*shape))
    small = NOTE.shrunk(spec).case
    assert small.constants == spec.case.constants and small.flops < spec.case.flops / 10


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--case 1 --step 4", "multiple of 64"),
        ("--shape 1 8 8 64 12", "K of 8"),
        ("--shape 0 8 8 64 8", "must be positive"),
        ("--shape 1 1 8 64 8", "larger than the padded image"),
        ("--shape 1 8 8 64 65536", "65,535 tiles"),
        ("--case 3 --shape 4096 128 128 64 8", "32 bits"),
        ("--case 3 --shape 512 128 128 64 8", "32 bits"),  # only the im2col matrix is too large
        ("--tile-n 256 --stages 6", "fewer --stages"),
    ],
)
def test_bad_options_are_refused(argv, message, capsys):
    with pytest.raises(SystemExit):
        parse_options(NOTE, argv.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"stride": 9}, "1 to 8"), ({"padding": (3, 0)}, "than the padding"), ({"stride": 3}, "227")],
)
def test_a_bad_case_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        NOTE.spec(Conv(1, 9, 9, 8, 8, **fields))


def test_the_compiled_port_takes_its_arguments_as_far_as_the_device():
    for spec in NOTE.specs(Conv(1, 2, 2, 64, 16)):
        with pytest.raises(ValueError, match="expected device_type=cuda"):
            KERNELS["dsl"].load(spec)(make_operands(spec.case, "cpu"))


@edges()
def test_a_step_is_right_at_the_edges_and_as_predicted(language, spec):
    verdict, run = check_emulated(KERNELS[language], spec)
    assert verdict.passed and not run.clues, verdict.remark
    assert port.predict(spec).get(port.TMA_BYTES, 0) == run.counts.tma_load_bytes


@pytest.mark.parametrize("language", ["dsl", pytest.param("cpp", marks=pytest.mark.sweep)])
def test_the_implicit_gemm_gives_the_bits_of_the_explicit_one(language):
    outputs = []
    for step in (3, 4):
        spec = NOTE.spec(Conv(3, 5, 9, 64, 8), {"step": step})
        emulate(KERNELS[language].emulator(spec), x := make_operands(spec.case, "cpu"))
        outputs.append(x.out)
    assert torch.equal(*outputs)


@pytest.mark.parametrize(
    ("mistake", "hint"),
    [
        ({"corners": lambda a: (-a.padding, a.padding - a.window + 1)}, "dilation=2.*walk turns"),
        ({"offset": lambda axis, tap: tap}, "dilation=2.*How far"),
        ({"start": lambda axis, row: (row - axis.padding, 0)}, "row 6.*Which output"),
    ],
)
def test_the_exercise_names_each_mistake(mistake, hint, solved_but_for):
    judge = solved_but_for(FOLDER, mistake)
    with pytest.raises(NotYet, match=hint):
        judge()


@pytest.mark.hopper
@edges()
def test_on_a_gpu_a_step_is_right_at_the_edges(language, spec):
    verdict = check(KERNELS[language].load(spec), spec.case, make_operands(spec.case))
    assert verdict.passed, verdict
