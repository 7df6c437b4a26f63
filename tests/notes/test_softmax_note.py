"""What is particular to note 12: its operators, its steps, and its kernels on hard inputs."""

import importlib
import math
import re
import shutil
from functools import partial

import pytest
import torch

from cutegemm import lab
from cutegemm.bench.timer import Timing
from cutegemm.lab import script, timing
from cutegemm.lab.emulation import check_emulated, emulate
from cutegemm.lab.exercises import NotYet
from cutegemm.lab.folders import ROOT, scripts
from cutegemm.lab.kernel import import_kernel
from cutegemm.lab.operands import check, make_operands
from cutegemm.lab.options import parse_options
from cutegemm.sass import read_machine_code

FOLDER = ROOT / "12-softmax-and-norms"
KERNELS = {language: import_kernel(path) for language, path in scripts(FOLDER).items()}
NOTE = KERNELS["dsl"].note
port = importlib.import_module("cutedsl_softmax_and_norms")
cases = importlib.import_module("row_cases")
Rows, Chain = cases.Rows, cases.Chain

# The scripts' own builds, by case and step. A test that resizes one compiles nothing.
SPECS = {
    (number, spec["step"]): spec
    for number, case in enumerate(NOTE.cases, 1)
    for spec in NOTE.specs(case)
}
SOFTMAX = [(1, step) for step in range(1, 6)]
RMS_NORM, LAYER_NORM, UNFUSED, FUSED = (3, 4), (4, 4), (5, 6), (5, 7)


def builds(*keys):
    """Those builds in each language. nvcc is slow, so the C++ is left to the sweep."""
    marks = {"dsl": [], "cpp": pytest.mark.sweep}
    return pytest.mark.parametrize(
        ("kernel", "spec"),
        [
            pytest.param(KERNELS[x], SPECS[key], id=f"{x}-{key[0]}-{key[1]}", marks=marks[x])
            for x in KERNELS
            for key in keys
        ],
    )


def resized(spec, m, n):
    return NOTE.spec(spec.case.resized(m, n), spec.settings)


def emulated(kernel, spec, change):
    """The verdict on a case whose inputs `change` has edited."""
    x = make_operands(spec.case, "cpu")
    change(x)
    return check(partial(emulate, kernel.emulator(spec)), spec.case, x)


def unit_rows(x):
    return x / (x.square().mean(-1, keepdim=True) + cases.EPS).sqrt()


def by_definition(case, x, narrow=lambda t: t):
    """In float64, but for what `narrow` does to the matrices that the GEMMs read."""
    y = x.x.double()
    if isinstance(case, Chain):
        hidden = narrow(y @ x.w1.double().T + x.residual)
        return (unit_rows(hidden) if case.fused else narrow(unit_rows(hidden))) @ x.w2.double().T
    if case.operator == "Softmax":
        return y.exp() / y.exp().sum(-1, keepdim=True)
    if case.operator == "RmsNorm":
        return unit_rows(y) * x.weight
    return unit_rows(y - y.mean(-1, keepdim=True)) * x.weight + x.bias


@pytest.mark.parametrize("key", [SOFTMAX[0], RMS_NORM, LAYER_NORM, UNFUSED])
def test_the_reference_and_the_peer_follow_the_definition(key):
    case = SPECS[key].case.resized(9, 40)
    x = make_operands(case, "cpu")
    expected, (_, (peer,)) = by_definition(case, x), case.peer([x])
    assert check(lambda y: y.out.copy_(expected), case, x).passed
    assert (peer() - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("key", [UNFUSED, FUSED])
def test_the_chains_bound_admits_its_roundings_and_not_a_bit_less_in_the_middle(key):
    case = resized(SPECS[key], 128, 256).case
    x = make_operands(case, "cpu")

    def verdict(bits):
        def narrow(matrix):
            fraction, exponent = matrix.frexp()
            return torch.ldexp((fraction * 2**bits).round() / 2**bits, exponent)

        return check(lambda y: y.out.copy_(by_definition(case, y, narrow)), case, x)

    assert 0.65 * case.tolerance < verdict(8).relative_error < 0.8 * case.tolerance
    assert not verdict(7).passed


@pytest.mark.parametrize(
    ("argv", "teams"),
    [
        ("--case 1", [(1, 1, 32), (2, 1, 32), (3, 1, 128), (4, 1, 128), (5, 8, 32)]),
        ("--case 2", [(1, 1, 32), (2, 1, 32), (3, 1, 1024), (5, 8, 512)]),
        ("--step 4 --vectors 2", [(4, 1, 256)] * 3),
        ("--step 7", [(7, 1, 32)]),
        ("--case 3 --shape 1 4104", [(4, 1, 256)]),
        ("--case 2 --shape 1 262152", [(1, 1, 32), (2, 1, 32), (3, 1, 1024)]),
    ],
)
def test_a_case_runs_the_steps_that_suit_it(argv, teams):
    specs = parse_options(NOTE, argv.split()).specs
    assert [(spec["step"], spec["blocks"], spec["threads"]) for spec in specs] == teams


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--shape 4 12", "multiple of 8"),
        ("--shape 0 8", "must be positive"),
        ("--case 2 --step 4", "registers for 32,768 elements of a row: give --step 3"),
        ("--case 3 --step 1", "RmsNorm has steps 2 to 5, not step 1"),
        ("--case 5 --step 5", "has steps 6 to 7"),
        ("--shape 1 32776 --step 6", "give --step 7"),
    ],
)
def test_what_a_step_cannot_do_is_refused(argv, message, capsys):
    with pytest.raises(SystemExit):
        parse_options(NOTE, argv.split())
    assert message in capsys.readouterr().err


def test_with_a_gpu_a_copy_of_the_same_bytes_is_timed_too(monkeypatch, capsys):
    """The emulator plays the GPU."""

    def time_on_device(contenders, rounds):
        assert contenders[timing.FLOOR][0]().nbytes == 2 * 4096 * 2
        seconds = {"DSL": 10e-9, "torch": 20e-9, timing.FLOOR: 8.192e-9}
        return {name: Timing(seconds[name], 0.0) for name in contenders}

    kernel = KERNELS["dsl"]
    monkeypatch.delenv("ENABLE_PROF", raising=False)
    monkeypatch.setattr(script, "missing_gpu", lambda hopper: None)
    monkeypatch.setattr(script, "make_operands", partial(make_operands, device="cpu"))
    monkeypatch.setattr(timing, "time_on_device", time_on_device)
    monkeypatch.setattr(kernel, "load", lambda spec: partial(emulate, kernel.emulator(spec)))
    with pytest.raises(SystemExit) as exit:
        lab.main(kernel, "--case 3 --shape 2 4096".split())
    out = capsys.readouterr().out
    assert exit.value.code == 0, out
    assert re.search(r"2.00x its speed\n  Floor: .* \(4.00 TB/s\); 82% of its speed", out)


@builds(*SOFTMAX, RMS_NORM, LAYER_NORM, UNFUSED, FUSED)
def test_a_step_is_right_when_most_threads_have_nothing(kernel, spec):
    for m, n in [(1, 8), (3, 264)]:
        verdict, _ = check_emulated(kernel, resized(spec, m, n))
        assert verdict.passed, verdict.remark


@builds(*SOFTMAX[:4])
def test_the_predicted_bytes_are_loaded_and_stored(kernel, spec):
    spec = resized(spec, 1, 4096)
    _, run = check_emulated(kernel, spec)
    sectors = run.counts.global_loads.sectors + run.counts.global_stores.sectors
    assert 32 * sectors == port.predict(spec)["bytes loaded from x and stored"]


@builds(*SOFTMAX)
def test_a_softmax_takes_huge_and_masked_elements(kernel, spec):
    def harden(x):
        x.x[0] += torch.linspace(0, 300, 1304)  # the top keeps rising, past where exp overflows
        x.x[1] -= 60000
        x.x[2, :1100] = -math.inf  # whole warps see nothing else
        x.x[3] = torch.finfo(torch.bfloat16).min

    verdict = emulated(kernel, resized(spec, 4, 1304), harden)
    assert verdict.passed, verdict


@builds(SOFTMAX[3], RMS_NORM, LAYER_NORM)
def test_a_nan_fills_its_row_and_no_other(kernel, spec):
    x = make_operands(spec.case.resized(2, 520), "cpu")
    x.x[1, 300] = math.nan
    emulate(kernel.emulator(spec), x)
    assert x.out[0].isfinite().all() and x.out[1].isnan().all()


@builds(LAYER_NORM)
def test_a_mean_of_1000_does_not_swamp_the_variance(kernel, spec):
    verdict = emulated(kernel, resized(spec, 3, 3000), lambda x: x.x.add_(1000))
    assert verdict.passed, verdict


@builds(RMS_NORM, LAYER_NORM, UNFUSED, FUSED)
def test_each_row_gets_its_own_factor_and_eps_counts(kernel, spec):
    def scale(x):
        for matrix in filter(torch.is_tensor, (x.x, x.residual)):
            matrix *= torch.tensor([0, *(4.0**-i for i in range(11))])[:, None]

    verdict = emulated(kernel, resized(spec, 12, 136), scale)
    assert verdict.passed, verdict


@builds(*SPECS)
def test_nothing_spills_and_two_gemm_blocks_fit_an_sm(kernel, spec):
    for code in read_machine_code(kernel.binary(spec)):
        assert not code.spills and 2 * 256 * code.registers <= 65536


@pytest.mark.sweep
@pytest.mark.parametrize("language", KERNELS)
@pytest.mark.parametrize(
    ("operator", "flags"),
    [
        ("RmsNorm", {"step": 2}),
        ("LayerNorm", {"step": 3}),
        ("LayerNorm", {"step": 5, "vectors": 1}),
        ("RmsNorm", {"step": 5, "vectors": 8}),
        ("Softmax", {"step": 5, "mbarrier": False}),
    ],
    ids=str,
)
def test_the_other_flags_are_right(language, operator, flags):
    spec = NOTE.spec(Rows(operator, 2, 9000), flags)
    verdict, _ = check_emulated(KERNELS[language], spec)
    assert verdict.passed, verdict.remark


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("key", "right", "wrong", "report"),
    [
        ((1, 5), r"cute.arch.cluster_wait\(\)  # do not write", "pass  #", "Race|mbarrier.init"),
        ((1, 5), r"cute.arch.mbarrier_wait\(inbox.full, 0\)", "pass", "Missing wait"),
        (FUSED, r" and rows\[r\] < m", "", "Race: store .* of squares"),
    ],
)
def test_the_faults_that_the_kernel_exercise_suggests_are_named(
    key, right, wrong, report, run, tmp_path
):
    copy = scripts(shutil.copytree(FOLDER, tmp_path / FOLDER.name))["dsl"]
    copy.write_text(re.sub(right, wrong, copy.read_text()))
    done = run(copy, "--case", key[0], "--step", key[1])
    assert done.returncode == 1 and re.search(report, done.stdout), done.stdout + done.stderr


def whole_tiles(tile):
    return torch.full((len(tile),), 128.0), tile.mean(1), 128 * tile.var(1, correction=0)


def plain_squares(tile):
    size, mean = tile.shape[1], tile.mean(1)
    return torch.full_like(mean, size), mean, tile.square().sum(1) - size * mean**2


@pytest.mark.parametrize(
    ("mistake", "hint"),
    [
        ({"fold": lambda weight, bias, w: (w * weight, 0 * w[:, 0], w @ bias)}, "one tile alone"),
        ({"fold": lambda weight, bias, w: (w, w.sum(1), w @ bias)}, "weight or the bias"),
        ({"first_epilogue": lambda tile: (tile,)}, "only vectors"),
        ({"first_epilogue": whole_tiles}, "narrow last tile"),
        ({"first_epilogue": plain_squares}, "mean of 1000"),
    ],
)
def test_the_exercise_names_each_mistake(mistake, hint, solved_but_for):
    judge = solved_but_for(FOLDER, mistake)
    with pytest.raises(NotYet, match=hint):
        judge()


@pytest.mark.hopper
@builds((2, 5), LAYER_NORM, FUSED)
def test_on_a_gpu_a_ragged_case_is_right_with_the_same_bits_each_time(kernel, spec):
    spec = resized(spec, 301, spec.case.n - 24)
    launch, x = kernel.load(spec), make_operands(spec.case)
    verdict = check(launch, spec.case, x)
    assert verdict.passed, verdict
    launch(x)
    first = x.out.clone()
    for _ in range(20):
        launch(x)
        assert torch.equal(x.out, first)
