"""Every note's scripts, found by their folders."""

import copy
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from cutegemm.lab.cpp import build_jobs
from cutegemm.lab.folders import ROOT, cute_folders, kernel_scripts, note_folders, scripts
from cutegemm.lab.kernel import import_kernel
from cutegemm.lab.options import parse_options
from cutegemm.lab.script import supported
from cutegemm.sass import TENSOR_CORE, read_machine_code

FIRST = ROOT / "01-minimal-gemm"
INTRO, *KERNEL_NOTES = cute_folders()
PORTABLE_NOTES = [folder for folder in KERNEL_NOTES if folder.name < "07"]
OTHER_ARCHITECTURES = ("sm_80", "sm_89", "sm_100", "sm_120")  # every script compiles for sm_90a
LANGUAGES = pytest.mark.parametrize("language", ["cpp", "dsl"])
ON_A_GPU = [
    pytest.param(
        folder,
        id=folder.name,
        marks=pytest.mark.gpu if folder.name < "07" else pytest.mark.hopper,
    )
    for folder in (INTRO, *KERNEL_NOTES)
]


def each(folders):
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


def in_both(folders, quick_cpp=(), quick_dsl=None):
    """Each note in each language. nvcc is slow, so most of the C++ is left to the sweep."""
    quick = {"cpp": quick_cpp, "dsl": folders if quick_dsl is None else quick_dsl}
    return [
        pytest.param(
            folder,
            language,
            id=f"{folder.name}-{language}",
            marks=[] if folder in quick[language] else pytest.mark.sweep,
        )
        for folder in folders
        for language in quick
    ]


def specs_of(note):
    """What a script runs when it is given no options."""
    return parse_options(note, []).specs


def test_the_notes_to_14_have_no_gaps_and_no_two_notes_share_a_number():
    numbers = [int(folder.name[:2]) for folder in note_folders()]
    assert numbers[:15] == list(range(15)) and len(set(numbers)) == len(numbers)


@each(KERNEL_NOTES)
def test_a_note_has_all_its_files(folder):
    launcher, port = scripts(folder).values()
    wanted = {launcher.name, f"{launcher.stem}.cu", port.name, "README.md", "exercise.py"}
    wanted |= {"kernel_exercise.py", "kernel_exercise.md", "kernel_solution.md"}
    assert wanted <= {path.name for path in folder.iterdir()}
    assert (folder / "profile.sh").read_text() == (FIRST / "profile.sh").read_text()
    assert (folder / "profile.sh").stat().st_mode & 0o100
    assert import_kernel(launcher).note is import_kernel(port).note


@LANGUAGES
def test_the_introduction_runs(language, run_once):
    done = run_once(scripts(INTRO)[language])
    assert done.returncode == 0, done.stderr
    assert done.stdout


@pytest.mark.parametrize(("folder", "language"), in_both([INTRO, *KERNEL_NOTES], quick_cpp=[FIRST]))
def test_with_no_gpu_a_script_explains_and_emulates(folder, language, run_once):
    script = kernel_scripts(folder)[language]
    done = run_once(script)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "warning" not in done.stderr.lower()

    note = import_kernel(script).note
    specs = specs_of(note)
    titles = re.findall(r"^-+ (\w+=\d+(?:, \w+=\d+)*) -+$", done.stdout, re.MULTILINE)
    assert titles == [
        title
        for spec in specs
        for title in dict.fromkeys((spec.case.title, note.shrunk(spec).case.title))
    ]
    assert done.stdout.count("Compiled for sm_90a: ") == sum(spec.case.launches for spec in specs)
    lines = dict.fromkeys(["Result: Success", "Counted in the emulator"], len(specs))
    if folder != INTRO:
        mma = "[HQ]GMMA" if note.hopper else "HMMA"
        products = sum(spec.case.uses_tensor_cores for spec in specs)
        lines[rf"(?s)Tensor cores: \d+ {mma}.*?From the layouts"] = products  # in some kernel
    for line, count in lines.items():
        assert len(re.findall(line, done.stdout)) == count, line
    assert "serialised the wgmma" not in done.stdout
    assert "emulated on the CPU" in done.stdout and "Time: " not in done.stdout
    summary = f" Summary: {len(specs)} Succeed, 0 Failed "
    assert done.stdout.splitlines()[-1] == summary.center(100, "-")


@pytest.mark.parametrize(("folder", "language"), in_both([FIRST], quick_cpp=[FIRST]))
@pytest.mark.parametrize(
    ("option", "line"), [("--ptx", "mma.sync.aligned"), ("--sass", "HMMA.1688")]
)
def test_a_script_lists_its_code_and_runs_nothing(folder, language, option, line, run):
    done = run(scripts(folder)[language], option)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(line) == done.stdout.count("// M=16, N=8, K=8, fp16") == 2
    assert "Result" not in done.stdout


def test_arch_only_compiles(run):
    done = run(scripts(FIRST)["dsl"], "--arch", "sm_80")
    assert done.returncode == 0, done.stderr
    assert "Compiled for sm_80" in done.stdout and "Result" not in done.stdout


def test_a_large_shape_is_emulated_only_on_request(run):
    script, shape = kernel_scripts(INTRO)["dsl"], ("--shape", 3, 5, 100)
    assert " M=3, N=5, K=64 " in run(script, *shape).stdout
    exact = run(script, *shape, "--emulate").stdout
    assert "K=64" not in exact and "Result: Success" in exact


def test_with_no_gpu_a_wrong_kernel_fails(run, tmp_path):
    port = scripts(shutil.copytree(FIRST, tmp_path / FIRST.name))["dsl"]
    port.write_text(port.read_text().replace("tCrC.fill(0.0)", "tCrC.fill(1.0)"))
    done = run(port)
    assert done.returncode == 1
    assert " Summary: 1 Succeed, 1 Failed " in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("arguments", "gpu", "line"),
    [
        ((), False, "Correct, in the emulator"),
        (("--ptx",), False, "mma.sync.aligned.m16n8k8"),
        (("--sass",), False, "HMMA.1688"),
        pytest.param((), True, "Correct, on the GPU", marks=pytest.mark.gpu),
    ],
)
def test_the_standalone_file(arguments, gpu, line, run, tmp_path):
    script = shutil.copy(FIRST / "standalone.py", tmp_path)
    assert "cutegemm.lab" not in (FIRST / "standalone.py").read_text()
    done = run(script, *arguments, gpu=gpu)
    assert done.returncode == 0, done.stderr
    assert line in done.stdout


@pytest.mark.parametrize(
    ("folder", "language"), in_both([INTRO, *PORTABLE_NOTES], quick_dsl=PORTABLE_NOTES[1::4])
)
def test_a_portable_note_compiles_from_ampere_on(folder, language):
    """One case for each architecture, the last that it can run: nvcc is slow."""

    def compile_for(arch):
        kernel = copy.copy(import_kernel(kernel_scripts(folder)[language]))
        kernel.arch = arch
        return kernel, supported([kernel.note.spec(case) for case in kernel.note.cases], arch)[-1]

    jobs = [compile_for(arch) for arch in OTHER_ARCHITECTURES]
    with ThreadPoolExecutor(build_jobs()) as pool:
        apply = pool.map if language == "cpp" else map  # one thread alone may enter the DSL
        binaries = list(apply(lambda job: job[0].binary(job[1]), jobs))
    for arch, binary in zip(OTHER_ARCHITECTURES, binaries, strict=True):
        (code,) = read_machine_code(binary)
        assert code.count(*TENSOR_CORE) if folder != INTRO else code.count("STG"), arch


@LANGUAGES
@pytest.mark.parametrize("folder", ON_A_GPU)
def test_on_a_gpu_every_case_succeeds(folder, language, run):
    script = kernel_scripts(folder)[language]
    done = run(script, gpu=True)
    assert done.returncode == 0, done.stdout + done.stderr
    cases = len(specs_of(import_kernel(script).note)) - done.stdout.count("Skipped: ")
    assert f" Summary: {cases} Succeed, 0 Failed " in done.stdout
    assert done.stdout.count("Result: Success") == done.stdout.count("Time: ") == cases > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("language", "file", "right", "wrong"),
    [
        ("cpp", "minimal_gemm.cu", "get_slice(threadIdx.x)", "get_slice(threadIdx.x ^ 4)"),
        ("dsl", "cutedsl_minimal_gemm.py", "get_slice(thread)", "get_slice(thread ^ 4)"),
    ],
    ids=["cpp", "dsl"],
)
def test_a_wrong_kernel_fails(language, file, right, wrong, run, tmp_path):
    folder = shutil.copytree(FIRST, tmp_path / FIRST.name)
    text = (folder / file).read_text()
    assert right in text
    (folder / file).write_text(text.replace(right, wrong))
    cache = str(tmp_path / "cache")
    done = run(scripts(folder)[language], "--case", 1, gpu=True, CUTEGEMM_CACHE_DIR=cache)
    assert done.returncode == 1
    assert "Result: Failed" in done.stdout, done.stdout + done.stderr
    assert " Summary: 0 Succeed, 1 Failed " in done.stdout
    assert "Time: " not in done.stdout


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("ncu"), reason="needs ncu")
@LANGUAGES
def test_profile_writes_a_report_and_agrees_with_the_prediction(language, run, tmp_path):
    done = run(FIRST / "profile.sh", language, "--case", 2, gpu=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"global load requests +5 +5\n", done.stdout), done.stdout
    assert re.search(r"global load sectors per request +4 +4\n", done.stdout), done.stdout
    assert (tmp_path / f"{scripts(FIRST)[language].stem}.ncu-rep").stat().st_size


def test_with_no_gpu_profile_prints_the_prediction(run, tmp_path):
    done = run(FIRST / "profile.sh", "dsl", "--case", 1, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "global load sectors per request: 4" in done.stdout
    assert "there is no profile" in done.stdout
    assert not list(tmp_path.iterdir())


def test_a_required_gpu_that_is_missing_is_an_error(run):
    done = run(scripts(FIRST)["dsl"], CUTEGEMM_REQUIRE_GPU="1")
    assert done.returncode == 1
    assert done.stderr.startswith("error: CUTEGEMM_REQUIRE_GPU=1, but ")


def test_with_no_nvcc_the_launcher_says_so_and_the_port_works(run, tmp_path):
    bare = {"PATH": str(tmp_path), "CUDA_HOME": "", "CUTEGEMM_CACHE_DIR": str(tmp_path)}
    launcher, port = (run(script, "--case", 1, **bare) for script in scripts(FIRST).values())
    assert launcher.returncode == 1
    assert launcher.stderr.startswith("error: The C++ kernels need nvcc")
    assert port.returncode == 0, port.stderr
    assert "1 HMMA.1688.F16" in port.stdout


def test_the_submodule_folder_is_not_taken_for_the_dsl(run, tmp_path):
    (tmp_path / "cutlass").mkdir()
    driver = tmp_path / "without_dsl.py"
    driver.write_text(
        "import runpy, sys\n"
        "sys.path = [entry for entry in sys.path if 'nvidia_cutlass_dsl' not in entry]\n"
        "runpy.run_path(sys.argv[1], run_name='__main__')\n"
    )
    done = run(driver, scripts(FIRST)["dsl"], PYTHONSAFEPATH="")  # in a process that has no DSL yet
    assert done.returncode == 1
    assert "DSL is not installed. `import cutlass` finds only a folder" in done.stderr
