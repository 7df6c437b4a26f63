"""What the notes share, with CPU tensors and stand-in kernels in place of a GPU."""

import contextlib
import ctypes
import functools
import os
import re
import sys
import types
from dataclasses import replace

import pytest
import torch

from cutegemm import lab
from cutegemm.bench.timer import Timing
from cutegemm.lab import gemm_peers, ladder, ladder_results, profile, script, timing
from cutegemm.lab.folders import ROOT, scripts
from cutegemm.lab.kernel import Kernel, import_kernel
from cutegemm.lab.note import LabError
from cutegemm.lab.operands import check, make_operands
from cutegemm.lab.options import parse_options
from cutegemm.lab.store import cached

FULL = lab.Case(24, 16, 32, c=True, bias=True, activation="relu")
NOTE = lab.Note(
    cases=[lab.Case(16, 8, 8, settings={"stages": 1}), FULL],
    flags={"stages": lab.Flag(3, "buffers", (1, 2, 3)), "deep_swizzle": lab.Flag(True, "100%")},
)
on_cpu = functools.partial(make_operands, device="cpu")


def right(x):
    total = x.a.double() @ x.b.double().T
    x.out.copy_(total if x.c is None else (total + x.c + x.bias).relu())


def forgets_the_bias(x):
    right(replace(x, bias=0))


def skips_an_element(x):
    before = x.out[3, 5].clone()
    right(x)
    x.out[3, 5] = before


def overruns(x):
    right(x)
    x.out.as_strided((1,), (1,), x.out.storage_offset() + x.out.numel()).zero_()


def swaps_two_rows(x):
    right(x)
    x.out[[0, 1]] = x.out[[1, 0]]


def refuses(x):
    raise RuntimeError("too many resources requested for launch")


class StandIn(Kernel):
    language = "stand-in"

    def __init__(self, launch):
        super().__init__(NOTE, ROOT / "stand_in.py", None)
        self.launch, self.arch = launch, "sm_90a"

    def binary(self, spec):
        return self.source

    def load(self, spec):
        return self.launch


@pytest.fixture
def pretend_gpu(monkeypatch):
    """The CPU plays the GPU. cuBLAS takes 1 µs, and anything else 4."""

    def time_on_device(contenders, rounds):
        for calls in contenders.values():
            calls[0]()
        return {name: Timing(1e-6 if "cuBLAS" in name else 4e-6, 0.0) for name in contenders}

    monkeypatch.delenv("ENABLE_PROF", raising=False)
    monkeypatch.setattr(script, "missing_gpu", lambda hopper: None)
    monkeypatch.setattr(script, "make_operands", on_cpu)
    monkeypatch.setattr(timing, "time_on_device", time_on_device)


def status_of(function, *args):
    with pytest.raises(SystemExit) as exit:
        function(*args)
    return exit.value.code


def test_a_right_kernel_gets_the_report(pretend_gpu, capsys):
    assert status_of(lab.main, StandIn(right), ["--case", "1"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        " M=16, N=8, K=8 ".center(100, "-"),
        " Result: Success, Max diff = 0.00000, Mean diff = 0.00000, RE = 0.00% ".center(100, "-"),
        "  fp16 × fp16 -> fp16, stages=1, deep_swizzle=1",
        "  Time: 4.00 µs; cuBLAS: 1.00 µs; 0.25x its speed",
        " Summary: 1 Succeed, 0 Failed ".center(100, "-"),
    ]


@pytest.mark.parametrize(
    ("launch", "remark"),
    [
        (forgets_the_bias, "The worst element is out["),
        (skips_an_element, "out[3, 5] = nan"),
        (overruns, "wrote outside the output"),
        (swaps_two_rows, "in the wrong places"),
        (refuses, "too many resources"),
    ],
)
def test_a_wrong_kernel_fails_and_gets_no_time(launch, remark, pretend_gpu, capsys):
    assert status_of(lab.main, StandIn(launch), ["--case", "2"]) == 1
    out = capsys.readouterr().out
    assert "Result: Failed" in out and remark in out and "Summary: 0 Succeed, 1 Failed" in out
    assert "Time" not in out


@pytest.mark.parametrize(("error", "passes"), [(0.0009, True), (0.0011, False)])
def test_a_case_passes_below_a_tenth_of_a_percent(error, passes):
    case = lab.Case(16, 8, 8, out_dtype=torch.float32)
    verdict = check(lambda x: (right(x), x.out.mul_(1 + error)), case, on_cpu(case))
    assert verdict.passed == passes
    assert verdict.relative_error == pytest.approx(error, rel=0.01)


def test_the_peer_does_the_same_work(pretend_gpu):
    case = replace(FULL, dtype=torch.float32)
    assert check(lambda x: x.out.copy_(gemm_peers._cublas(case, x)), case, on_cpu(case)).passed
    fp8 = lab.Case(16, 8, 32, torch.float8_e4m3fn, out_dtype=torch.float32)
    assert timing.time_beside_peer({}, fp8, on_cpu(fp8))[1] == "cuBLAS in bf16"


def test_enable_prof_launches_once_and_checks_nothing(pretend_gpu, monkeypatch, capsys):
    monkeypatch.setenv("ENABLE_PROF", "1")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda.profiler, "profile", contextlib.nullcontext)
    launches = []
    lab.main(StandIn(launches.append), [])
    assert [x.out.shape for x in launches] == [(16, 8), (24, 16)]
    assert "Result" not in capsys.readouterr().out


def test_the_command_line_wins_over_the_case_and_the_case_over_the_default():
    def settings(*argv):
        return [tuple(spec.settings.values()) for spec in parse_options(NOTE, argv).specs]

    assert settings() == [(1, True), (3, True)]
    assert settings("--stages", "2", "--deep-swizzle", "0") == [(2, False), (2, False)]
    (spec,) = parse_options(NOTE, ["--shape", "5", "6", "7"]).specs
    assert spec.case == replace(FULL, m=5, n=6, k=7)


@pytest.mark.parametrize(
    ("note", "argv", "message"),
    [
        (NOTE, "--stages 9", "invalid choice"),
        (NOTE, "--case 0", "invalid choice"),
        (NOTE, "--shape 16 0 8", "must be positive"),
        (NOTE, "--shape 65536 65536 8", "32 bits"),
        (NOTE, "--arch sm_75", "sm_80 or later"),
        (NOTE, "--arch sm_90a --emulate", "one or the other"),
        (NOTE, "--ptx --sass", "not allowed with"),
        (NOTE, "--arch hopper", "sm_80 or later"),
        (replace(NOTE, hopper=True), "--arch sm_80", "sm_90a alone"),
        (replace(NOTE, validate=lambda spec: int("odd")), "", "'odd'"),
    ],
)
def test_bad_options_are_refused(note, argv, message, capsys):
    assert status_of(parse_options, note, argv.split()) == 2
    assert message in capsys.readouterr().err


def test_fp8_is_skipped_before_ada(capsys):
    specs = [NOTE.spec(FULL), NOTE.spec(lab.Case(16, 8, 32, torch.float8_e4m3fn))]
    assert script.supported(specs, "sm_89") == script.supported(specs, "sm_100") == specs
    assert script.supported(specs, "sm_86") == specs[:1]
    assert "Skipped: sm_86 has no FP8" in capsys.readouterr().out


def test_a_build_is_made_once_and_a_failed_one_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTEGEMM_CACHE_DIR", str(tmp_path))
    with pytest.raises(RuntimeError):
        cached("kernel", ["source"], refuses)
    fills = []
    first, again, edited = (cached("kernel", [s], fills.append) for s in ("source", "source", "2"))
    assert first == again != edited and len(fills) == 2


def test_the_submodules_headers_come_before_the_wheels(tmp_path, monkeypatch):
    monkeypatch.setattr(lab.nvcc, "LAB", tmp_path / "cutegemm" / "lab")
    headers = tmp_path / "cutlass" / "include"
    (headers / "cute").mkdir(parents=True)
    assert "cutlass_library" in lab.nvcc.find_headers().parts
    (headers / "cute" / "tensor.hpp").touch()
    assert lab.nvcc.find_headers() == headers


def test_the_cpp_binding_passes_every_field_and_notices_edits(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTEGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: types.SimpleNamespace(cuda_stream=77))
    monkeypatch.setattr(lab.cpp, "sm_count", lambda: 5)
    (tmp_path / "scale.cuh").write_text("constexpr int scale = STAGES;")
    (tmp_path / "echo.cu").write_text(
        """
        #include "lab.cuh"
        #include "scale.cuh"
        void launch(lab::Problem<TYPE_A, TYPE_B, TYPE_OUT> p) {
          std::string text;
          for (long field : {long(p.a), long(p.b), long(p.c), long(p.bias), long(p.out),
                             long(p.stream), long(p.m), long(p.n), long(p.k), long(p.sm_count)})
            text += std::to_string(field) + " ";
          throw std::runtime_error(text);
        }
        LAB_EXPORT(launch)
        extern "C" int get_scale() { return scale; }
        """
    )
    kernel, spec, x = lab.Cuda(NOTE, tmp_path / "echo.py"), NOTE.spec(FULL), on_cpu(FULL)
    with pytest.raises(RuntimeError) as thrown:
        kernel.load(spec)(replace(x, c=None))
    fields = [x.a.data_ptr(), x.b.data_ptr(), 0, x.bias.data_ptr(), x.out.data_ptr()]
    assert str(thrown.value).split()[1:] == [str(f) for f in (*fields, 77, 24, 16, 32, 5)]
    assert ctypes.CDLL(kernel.binary(spec)).get_scale() == 3
    assert kernel.binary(NOTE.spec(FULL, {"deep_swizzle": False})) == kernel.binary(spec)

    (tmp_path / "scale.cuh").write_text("#error edited")
    with pytest.raises(LabError, match="#error edited"):
        kernel.binary(spec)


def test_a_compiled_port_takes_bare_tensors_in_the_right_order():
    """The DSL's entry checks its arguments in turn: here it must get as far as the device."""
    kernel = import_kernel(scripts(ROOT / "01-minimal-gemm")["dsl"])
    for case in kernel.note.cases:
        with pytest.raises(ValueError, match="expected device_type=cuda"):
            kernel.load(kernel.note.spec(case))(on_cpu(case))


def test_counters_stand_beside_their_predictions():
    raw_page = (
        '==PROF== a remark\n"ID","Kernel Name","sectors","requests","odd"\n"","","sector","",""\n'
        '"0","gemm(a, b)","1,280","512","n/a"\n"1","gemm(a, b)","0","0","1.5"\n'
    )
    first, second = profile.parse_launches(raw_page)
    counters = {"ratio": ("sectors", "requests"), "odd": ("odd",)}

    def rows(launch):
        return [row.split() for row in profile.compare(counters, launch, {"ratio": 4}).split("\n")]

    assert rows(first) == [["measured", "predicted"], ["ratio", "2.50", "4"], ["odd", "n/a"]]
    assert rows(second)[1:] == [["ratio", "n/a", "4"], ["odd", "1.50"]]


@pytest.fixture
def pretend_ncu(tmp_path, monkeypatch):
    """An ncu that keeps its command line as its report, and finds one launch in any report."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "ncu").write_text(
        f"#!{sys.executable}\n"
        "import os, sys\n"
        "if '--export' in sys.argv:\n"
        "    with open(sys.argv[sys.argv.index('--export') + 1], 'w') as report:\n"
        "        print(os.environ['ENABLE_PROF'], *sys.argv[1:], file=report)\n"
        "else:\n"
        '    print(\'"ID","launch__registers_per_thread"\\n"0","99"\')\n'
    )
    (tmp_path / "bin" / "ncu").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setattr(profile, "missing_gpu", lambda hopper: None)
    monkeypatch.chdir(tmp_path)


def test_a_profile_attaches_the_source_and_keeps_earlier_reports(pretend_ncu, tmp_path, capsys):
    (tmp_path / "cutedsl_minimal_gemm.ncu-rep").write_text("a baseline")
    profile.main([str(ROOT / "01-minimal-gemm"), "dsl", "--case", "2"])
    assert re.search(r"registers per thread +99\n", capsys.readouterr().out)
    assert (tmp_path / "cutedsl_minimal_gemm.ncu-rep").read_text() == "a baseline"
    command = (tmp_path / "cutedsl_minimal_gemm-2.ncu-rep").read_text()
    assert command.startswith("1 --clock-control none") and "--import-source yes" in command
    assert command.endswith("cutedsl_minimal_gemm.py --case 2\n")


def test_a_profile_that_misses_a_launch_is_an_error(pretend_ncu):
    assert "1 launches for 2 cases" in status_of(
        profile.main, [str(ROOT / "01-minimal-gemm"), "dsl"]
    )


def test_a_profile_has_a_table_for_each_kernel_of_a_case(pretend_ncu, monkeypatch, capsys):
    launches = [{"launch__registers_per_thread": count} for count in (11, 22, 33, 44, 55)]
    monkeypatch.setattr(profile, "parse_launches", lambda table: launches)
    profile.main([str(ROOT / "13-attention"), "dsl", "--case", "1", "--counters-only"])
    found = re.findall(r"step=(\d)|(Kernel \d of 3)|per thread +(\d+)", capsys.readouterr().out)
    assert ", ".join(map("".join, found)) == (
        "1, Kernel 1 of 3, 11, Kernel 2 of 3, 22, Kernel 3 of 3, 33, 2, 44, 3, 55"
    )


def test_an_exercise_hints_at_a_wrong_answer_but_hides_no_bug(capsys):
    assert status_of(lab.exercise, lambda: lab.expect(False, "try 4")) == 1
    assert capsys.readouterr().out == "Not yet: try 4\n"
    with pytest.raises(ZeroDivisionError):
        lab.exercise(lambda: 1 / 0)


@pytest.fixture
def small_ladder(pretend_gpu, monkeypatch):
    monkeypatch.setattr(ladder, "PROBLEM", FULL)
    monkeypatch.setattr(ladder, "make_operands", on_cpu)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a stand-in")

    def measure(port):
        kernels = {"cpp": StandIn(right), "dsl": StandIn(port)}
        return ladder.measure([ladder.Step("03-tiled-mma", "a < b", NOTE.spec(FULL), kernels)])

    return measure


def test_no_build_is_run_from_a_folder_that_others_can_write(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTEGEMM_CACHE_DIR", str(tmp_path))
    cached("kernel", [], lambda folder: None).parent.chmod(0o777)
    with pytest.raises(LabError, match="Other users can write"):
        cached("kernel", [], lambda folder: None)


def test_the_ladder_stores_what_it_measured(small_ladder, tmp_path):
    (tmp_path / "notes.md").write_text("mine\n<!-- ladder -->\nold\n<!-- /ladder -->\nmine too\n")
    results = small_ladder(right)
    ladder_results.write(results, tmp_path)
    assert ladder_results.read(tmp_path) == results
    manual = (tmp_path / "notes.md").read_text()
    assert re.search(r"\| 03 \| a < b \|.* 0.25x \| 0.25x \|", manual)
    assert manual.startswith("mine\n") and manual.endswith("mine too\n") and "old" not in manual
    assert "a &lt; b" in (tmp_path / "ladder.svg").read_text()


def test_a_step_in_one_language_is_timed_with_the_others(small_ladder, monkeypatch, tmp_path):
    monkeypatch.setattr(ladder, "OTHER_LANGUAGES", {"triton": {"Triton": "pytest"}})
    steps = [
        ladder.Step("08-a", "both", NOTE.spec(FULL), dict.fromkeys(("cpp", "dsl"), StandIn(right))),
        ladder.Step("16-b", "one", NOTE.spec(FULL), {"triton": StandIn(right)}),
    ]
    ladder_results.write(ladder.measure(steps), tmp_path)
    results = ladder_results.read(tmp_path)
    assert results["software"]["Triton"] == pytest.__version__
    assert re.search(r"\n\| 16 \| one \| [\d.]+ \| 0.25x \|\n", ladder_results.table(results))
    chart = (tmp_path / "ladder.svg").read_text()
    bars = [chart.count(colour) for _, colour in ladder_results.LANGUAGES.values()]
    assert bars == [2, 2, 2, 0]  # with the legend's


def test_the_ladder_redraws_a_released_file_of_format_1(tmp_path, capsys):
    released = (ROOT / "tests" / "notes" / "ladder-v1.json").read_bytes()  # as 9d7d6cb wrote it
    (tmp_path / "ladder.json").write_bytes(released)
    ladder.main(["--redraw", "--output", str(tmp_path)])
    table = capsys.readouterr().out
    assert "| 05 | 128×128 tiles | 235 | 215 | 0.30x | 0.28x |" in table
    assert "| | cuBLAS | 782 | 782 | | |\n\n4096 × 4096 × 4096 in bf16, NVIDIA H100" in table
    assert "cuBLAS 782" in (tmp_path / "ladder.svg").read_text()
    assert (tmp_path / "ladder.json").read_bytes() == released


def test_the_ladder_can_leave_a_language_out():
    def languages(*without):
        return [x for step in ladder.find_steps(without=without) for x in step.kernels]

    assert languages()[-4:] == ["dsl", "triton", "triton", "cutile"]
    assert languages("triton")[-2:] == ["dsl", "cutile"]


def test_the_ladder_times_no_wrong_kernel(small_ladder):
    with pytest.raises(LabError, match=r"03-tiled-mma: a < b \(dsl\): Failed"):
        small_ladder(forgets_the_bias)


@pytest.mark.parametrize("text", ['{"format": 99}', '{"format": 1}', "[]", "{"])
def test_the_ladder_refuses_results_that_it_cannot_read(text, tmp_path):
    (tmp_path / "ladder.json").write_text(text)
    assert "ladder.json" in status_of(ladder.main, ["--redraw", "--output", str(tmp_path)])
    assert [path.name for path in tmp_path.iterdir()] == ["ladder.json"]


def test_the_ladder_starts_with_the_naive_kernel_and_shows_its_small_figures():
    first = ladder.find_steps()[0]
    assert [kernel.source.name for kernel in first.kernels.values()] == [
        "naive_gemm.cu",
        "cutedsl_naive_gemm.py",
    ]
    results = ladder_results.read(ROOT / "docs")
    slow = {"seconds": 1000 * results["cublas"]["seconds"], "spread": 0.0}
    results["steps"] = [{"note": first.note, "label": first.label, "cpp": slow, "dsl": slow}]
    assert re.search(r"\| 0\.\d \| 0\.\d \| 0.0010x \| 0.0010x \|", ladder_results.table(results))
