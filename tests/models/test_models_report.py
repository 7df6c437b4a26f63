import json
from pathlib import Path

import pytest

from cutegemm.bench.models import summary
from cutegemm.bench.models.kernels import ATTENTION, CUBLAS, OTHER, OUR_GEMM, Launch, kind_of, tally
from cutegemm.bench.models.results import Curve, Kernel, Outcome, Results, Row, load, to_json
from cutegemm.bench.models.workloads import (
    EAGER,
    FROZEN,
    IN_FP8,
    INDUCTOR,
    OURS,
    WORKLOADS,
)
from cutegemm.cli import main

no_gpu = pytest.mark.usefixtures("without_gpu")


@pytest.fixture
def without_gpu(monkeypatch):
    monkeypatch.setattr("cutegemm.gpu.missing_gpu", lambda: "there is none")
    monkeypatch.setenv("CUTEGEMM_REQUIRE_GPU", "0")


def made_up():
    kernels = [
        Kernel("ours", OUR_GEMM, 4, 0.005, [0.001, 0.002, 0.0005, 0.0015]),
        Kernel("norm", OTHER, 2, 0.002),
        Kernel("stray", CUBLAS, 1, 0.001),
    ]
    outcomes = {
        EAGER: Outcome(failure="out of [memory]"),
        INDUCTOR: Outcome(seconds=0.01),
        OURS: Outcome(
            seconds=0.008,
            errors={"output": 0.01, "w": 0.13},
            yardstick={"output": 0.02, "w": 0.1},
            kernels=kernels,
        ),
    }
    return Results({"gpu": "imaginary"}, {"bert": [Row("a case", outcomes)]}, curves(0.001))


def curves(gap, steps=30):
    eager = [5 - step / 10 for step in range(30)]
    ours = [loss * (1 + gap * (10 <= step < 20)) for step, loss in enumerate(eager)]
    return {EAGER: Curve(eager), OURS: Curve(ours[:steps])}


@pytest.fixture
def stored(tmp_path):
    path = tmp_path / "run.json"
    path.write_text(to_json(made_up()), encoding="utf-8")
    return path


def bench(*arguments):
    return main(["bench", "models", *map(str, arguments)])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("cutegemm_128x256_bfloat16_kernel_cutlass_gemm_kernel_KernelSpecsignature", OUR_GEMM),
        ("kernel_cutlass_reduce_partials_KernelSpecsignatureSignaturedtypebfloat16", OUR_GEMM),
        ("nvjet_sm90_tst_96x128_64x7_2x1_v_bz_bias_TNN", CUBLAS),
        ("void cublasLt::splitKreduce_kernel<32, 16, int, float, __nv_bfloat16>", CUBLAS),
        ("void cutlass::Kernel2<cutlass_80_simt_sgemm_128x32_8x5_nn_align1>", CUBLAS),
        ("cutegemm_attention_forward_128x128_bfloat16_128", ATTENTION),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", ATTENTION),
        ("triton_poi_fused__scaled_dot_product_cudnn_attention_gemm_view_4", OTHER),
        ("cutegemm_rms_norm_kernel_cutlass_row_kernel_RowSpeckindrms_norm", OTHER),
        ("Memset (Unknown)", OTHER),
    ],
)
def test_kernels_are_told_apart_by_name(name, kind):
    assert kind_of(name) == kind


def test_one_disturbed_step_does_not_move_the_profile():
    launches = [Launch("norm", 0, 1), Launch("norm", 2, 90), Launch("norm", 91, 92)]
    assert tally(launches, 3) == [Kernel("norm", OTHER, 1, 1)]


def test_a_kernel_that_starts_early_is_not_charged_for_its_wait():
    step = [Launch("norm", 0, 2), Launch("gemv", 1, 7), Launch("norm", 8, 9)]
    later = [Launch(name, start + 20, end + 20) for name, start, end in step]
    assert tally(later + step, 2) == [
        Kernel("gemv", CUBLAS, 1, 5, [5]),
        Kernel("norm", OTHER, 2, 3),
    ]


def test_the_launches_of_one_gemm_are_told_apart_by_their_order():
    lengths = [1, 7, 3, 1, 9, 3, 40, 8, 3]
    launches = [Launch("gemm", 50 * i, 50 * i + length) for i, length in enumerate(lengths)]
    assert tally(launches, 3)[0].each == [1, 8, 3]
    assert tally(launches[1:], 3)[0].each is None


@pytest.mark.parametrize(
    ("gap", "steps", "follows"),
    [(0.0019, 30, True), (0.0021, 30, False), (-0.0021, 30, False), (0, 20, False), (0, 0, False)],
)
def test_every_window_of_the_curve_counts(gap, steps, follows):
    assert summary.we_failed(Results({}, {}, curves(gap, steps))) != follows
    in_fp8 = curves(0) | {"cutegemm-fp8-row": curves(5 * gap, steps)[OURS]}
    assert summary.we_failed(Results({}, {}, in_fp8)) != follows


def test_only_our_own_failure_is_one():
    results = made_up()
    assert not summary.we_failed(results)
    results.models["bert"][0].outcomes[OURS].failure = "wrong"
    assert summary.we_failed(results)


def test_a_stored_run_comes_back_and_is_shown(stored, capsys):
    assert load(stored) == made_up()
    assert bench("--show", stored) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "cutegemm 8.000 - - 1.250x 1.00e-02 1.30" in shown
    assert "cutegemm 5.000 1.000 - 2.000 7 4.00x" in shown
    assert "eager failed on bert, a case: out of [memory]" in shown
    assert "leaves to cuBLAS on a case: 1 × stray" in shown
    assert "cutegemm follows eager's curve: the largest gap is 0.10%" in shown


def test_show_takes_names_and_lists_kernels(stored, capsys):
    assert bench("bert", "--kernels", "--show", stored) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "norm the rest 2 2.000" in shown and "curve" not in shown
    assert "ours our GEMMs 4 5.000 1000.0 2000.0 500.0 1500.0" in shown


def test_a_run_stored_without_each_launch_opens(stored):
    document = json.loads(stored.read_text(encoding="utf-8"))
    for kernel in document["models"]["bert"][0]["outcomes"][OURS]["kernels"]:
        del kernel["each"]
    stored.write_text(json.dumps(document))
    kernels = load(stored).models["bert"][0].outcomes[OURS].kernels
    assert kernels[0] == Kernel("ours", OUR_GEMM, 4, 0.005)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2"),
        ({"format": "cutegemm-bench"}, "was not written by `cutegemm bench models --json`"),
        ({"models": {"bert": [{"case": 3}]}}, "Expected `str`, got `int`"),
    ],
)
def test_another_file_is_refused(stored, capsys, change, message):
    stored.write_text(json.dumps(json.loads(stored.read_bytes()) | change))
    assert bench("--show", stored) == 2
    assert message in capsys.readouterr().err


@no_gpu
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gpt3", "choose from gpt2, llama, llama-train, llama-lora"),
        ("--rounds 0", "at least 1"),
        ("--json run.json", "exists"),
        ("--show run.json --json other.json", "--show measures nothing"),
        ("llama --show run.json", "has no results for llama"),
        ("--show absent.json", "No such file"),
    ],
)
def test_bad_arguments_change_nothing(stored, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(stored.parent)
    assert bench(*arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert list(stored.parent.iterdir()) == [stored] and load(stored) == made_up()


@no_gpu
def test_with_no_gpu_it_says_so(tmp_path, capsys, monkeypatch):
    assert bench("--json", tmp_path / "run.json") == 0
    assert "Not run, checked or timed: there is none." in capsys.readouterr().out
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("CUTEGEMM_REQUIRE_GPU", "1")
    assert bench() == 1


def test_the_manual_quotes_the_stored_run():
    docs = Path(__file__).parents[2] / "docs"
    results, manual = (
        load(docs / "data/models-h200.json.xz"),
        (docs / "models.md").read_text("utf-8"),
    )
    assert results.curves and not summary.we_failed(results)
    for name, workload in WORKLOADS.items():
        assert [row.case for row in results.models[name]] == [case.name for case in workload.cases]
        for row in results.models[name]:
            for ours in {OURS, *IN_FP8} & row.outcomes.keys():
                ratio = summary.speedup(row, ours, FROZEN if FROZEN in row.outcomes else INDUCTOR)
                assert f"| {row.outcomes[ours].spread:.1%} | {ratio:.3f}x |" in manual
