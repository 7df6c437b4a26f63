"""Note 16: its Triton kernels in the interpreter, and its cuTile kernels' code and arguments."""

import ctypes
import importlib
import importlib.metadata
import re
import shutil
import sys

import pytest
import torch

from cutegemm import emulator
from cutegemm.emulator.tensor_map import TensorMap
from cutegemm.lab.emulation import emulate
from cutegemm.lab.folders import ROOT
from cutegemm.lab.kernel import import_kernel
from cutegemm.lab.note import LabError
from cutegemm.lab.operands import check
from cutegemm.lab.options import parse_options
from cutegemm.sass import read_machine_code

FOLDER = ROOT / "16-other-languages"
CASES = {"triton_gemm": 6, "triton_softmax": 2, "cutile_gemm": 3, "cutile_softmax": 2}
needs_cutile = pytest.mark.skipif(sys.version_info < (3, 11), reason="cuTile needs Python 3.11")


def built(name, case=1, **flags):
    kernel = import_kernel(FOLDER / f"{name}.py")
    return kernel, kernel.note.spec(kernel.note.cases[case - 1], flags)


def code_of(name, case=1, **flags):
    kernel, spec = built(name, case, **flags)
    (code,) = read_machine_code(kernel.binary(spec))
    return code


@pytest.mark.parametrize("name", ["triton_gemm", "triton_softmax"])
def test_with_no_gpu_triton_is_compiled_and_interpreted(name, run_once):
    done = run_once(FOLDER / f"{name}.py")
    assert done.returncode == 0, done.stdout + done.stderr
    for line in ("Compiled for sm_90a", "Triton decided", "Result: Success"):
        assert done.stdout.count(line) == CASES[name]
    assert "in Triton's interpreter" in done.stdout and "Time: " not in done.stdout
    assert "serialised" not in done.stdout and "warning" not in done.stderr.lower()


@needs_cutile
@pytest.mark.parametrize("name", ["cutile_gemm", "cutile_softmax"])
def test_with_no_gpu_cutile_is_compiled_and_says_that_it_did_not_run(name, run_once):
    done = run_once(FOLDER / f"{name}.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("no spills") == done.stdout.count("cuTile decided") == CASES[name]
    assert "compiled but not run" in done.stdout and "Result" not in done.stdout


def test_a_wrong_triton_kernel_fails_in_the_interpreter(run, tmp_path):
    script = shutil.copytree(FOLDER, tmp_path / FOLDER.name) / "triton_gemm.py"
    script.write_text(script.read_text().replace("left += CHUNK", "left += 0"))
    done = run(script, "--case", 3, TRITON_INTERPRET="1")
    assert done.returncode == 1
    assert re.findall(r"Result: (\w+)", done.stdout) == ["Success", "Failed"], done.stderr


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(1, 8, 8), (129, 136, 72), (700, 520, 64)])
@pytest.mark.parametrize("flags", ["--band 4", "--tile-n 128 --band 1 --aligned 0"])
def test_triton_at_other_shapes_and_flags(shape, flags, run):
    options = ["--emulate", "--shape", *shape, *flags.split()]
    done = run(FOLDER / "triton_gemm.py", *options, TRITON_INTERPRET="1")
    assert " Summary: 2 Succeed, 0 Failed " in done.stdout, done.stdout + done.stderr


def test_triton_loads_as_the_note_says():
    pointers, tma = (code_of("triton_gemm", 3, persistent=each) for each in (0, 1))
    assert pointers.count("LDGSTS") and not pointers.count("UTMALDG", "UTMASTG")
    assert tma.count("UTMALDG") and tma.count("UTMASTG") and not tma.count("LDGSTS")


@pytest.mark.sweep
def test_triton_pipelines_no_load_that_may_be_unaligned():
    assert not code_of("triton_gemm", 3, aligned=False).count("LDGSTS")
    assert code_of("triton_gemm", 1, aligned=False).count("LDGSTS")


@pytest.mark.sweep
def test_too_many_stages_are_refused():
    with pytest.raises(LabError, match="lower --stages"):
        code_of("triton_gemm", 2, persistent=1, stages=4)


@needs_cutile
@pytest.mark.sweep
def test_cutiles_hints_do_what_the_note_says():
    unhinted = code_of("cutile_gemm", warps=0)
    assert unhinted.spills and unhinted.wgmma_serialised
    assert "UTMALDG.2D.MULTICAST" in code_of("cutile_gemm", cluster=2).count("UTMALDG")
    assert code_of("cutile_softmax", tma=True).count("UTMALDG")


@needs_cutile
@pytest.mark.parametrize("case", [1, 3])
def test_cutiles_gemm_is_right_in_the_emulator_with_the_launchs_own_arguments(case):
    """The test stands in for the driver, with the tensor maps that tileiras 13.5 asks it for."""
    kernel, spec = built("cutile_gemm", case)
    spec = kernel.note.spec(spec.case.resized(265, 392, 200))
    flatten = importlib.import_module("with_cutile").flatten
    ptx = re.sub(r"\.hidden|\.language.*|\.visible \.global.*", "", kernel.ptx(spec))
    boxes = {"a": (64, 128), "b": (64, 256), "c": (64, 128), "bias": (256,), "out": (64, 128)}

    def tensor_map(name, tensor):
        strides = tuple(2 * stride for stride in tensor.stride()[:-1])
        swizzle = 0 if name in ("c", "bias") else 128
        return TensorMap(tensor.data_ptr(), 2, tensor.shape[::-1], strides, boxes[name], swizzle)

    def launch(x):
        call = kernel.plan(spec, x, 4)
        tensors = {name: tensor for name, tensor in vars(x).items() if tensor is not None}
        at = {tensor.data_ptr(): tensor for tensor in tensors.values()}
        values = [
            at[value] if kind is ctypes.c_void_p else bytes(kind(value))
            for value, kind in zip(*flatten(call.arguments), strict=True)
        ]
        maps = [tensor_map(*each).pack() for each in tensors.items()]
        threads = int(kernel.decisions(spec)["threads"])
        return emulator.run_ptx(ptx, *values, *maps, grid=call.blocks, block=threads)

    verdict = check(lambda x: emulate(launch, x), spec.case, spec.case.operands("cpu"))
    assert verdict.passed, verdict.remark


def test_a_missing_cutile_is_explained(monkeypatch):
    kernel, spec = built("cutile_softmax")
    monkeypatch.setattr("with_cutile.PACKAGES", ("no-such-package",))
    with pytest.raises(LabError, match=r"cuTile needs no-such-package.*pip install"):
        kernel.binary(spec)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("triton_gemm", "8 8 12", "multiples of 8"),
        ("cutile_gemm", "8 12 8", "multiples of 8"),
        ("triton_softmax", "1 32776", "a row is one tile"),
        ("cutile_softmax", "1 12", "a multiple of 8"),
        ("cutile_softmax", "0 8", "M must be positive"),
    ],
)
def test_a_bad_shape_is_refused(name, shape, message, capsys):
    with pytest.raises(SystemExit):
        parse_options(built(name)[0].note, ["--shape", *shape.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["triton_softmax", "cutile_softmax"])
def test_a_required_gpu_that_is_missing_is_an_error(name, monkeypatch):
    kernel, _ = built(name)
    monkeypatch.setenv("CUTEGEMM_REQUIRE_GPU", "1")
    monkeypatch.setattr("cutegemm.lab.script.missing_gpu", lambda hopper: "there is none")
    monkeypatch.setattr(sys, "argv", [name])
    with pytest.raises(SystemExit, match="CUTEGEMM_REQUIRE_GPU=1, but there is none"):
        sys.modules[type(kernel).__module__].main(kernel)


@pytest.mark.sweep
def test_with_no_gpu_profile_explains_the_kernel(run, tmp_path):
    done = run(FOLDER / "profile.sh", "triton_softmax", "--case", 1, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "4 LDG.E.128" in done.stdout and "there is no profile" in done.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("right", "wrong", "hint"),
    [
        ('other=-float("inf")', "other=0.0", "Which padding"),
        ("total * tl.exp(top - new_top)", "total", "under the old top"),
        ("tl.maximum(top, tl.max(chunk))", "tl.max(chunk)", "far below"),
    ],
)
def test_a_wrong_answer_gets_its_hint(right, wrong, hint, run, tmp_path):
    solution = re.search(r"(?s)```python solution\n(.*?)```", (FOLDER / "README.md").read_text())[1]
    exercise = shutil.copytree(FOLDER, tmp_path / FOLDER.name) / "exercise.py"
    answer = solution.replace(right, wrong) + "def check"
    exercise.write_text(exercise.read_text().replace("def check", answer))
    assert re.fullmatch(f"Not yet: .*{hint}.*\n", run(exercise, TRITON_INTERPRET="1").stdout)


@pytest.mark.hopper
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu_every_case_succeeds(name, run):
    if name.startswith("cutile"):
        pytest.importorskip("cuda.tile")
    done = run(FOLDER / f"{name}.py", gpu=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("Result: Success") == done.stdout.count("Time: ") == CASES[name]


@pytest.mark.hopper
@pytest.mark.parametrize("persistent", [0, 1])
def test_what_is_explained_is_what_triton_launches(persistent):
    kernel, spec = built("triton_gemm", 3, persistent=persistent)
    call = kernel.plan(spec, spec.case.operands("cuda"), 1)
    launched = call.kernel[(call.blocks,)](*call.arguments, **call.options)
    torch.cuda.synchronize()
    cubin = launched.metadata_group[f"{launched.name}.cubin"]
    assert read_machine_code(cubin) == read_machine_code(kernel.binary(spec))
