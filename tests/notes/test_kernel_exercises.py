"""The exercises in which the reader writes a kernel's key lines."""

import ast
import re
import runpy
import shutil
import textwrap

import pytest

from cutegemm.lab import gaps
from cutegemm.lab.folders import cute_folders

_, *FOLDERS = cute_folders()
FIRST, WIDE, PIPELINE = FOLDERS[0], FOLDERS[3], FOLDERS[5]
SUFFIXES = {"dsl": ".py", "cpp": ".cu"}
GAP = re.compile(r"^( *)(?:lab\.todo\(\)  #|#error) Gap (\d): .*\n", re.MULTILINE)


def filled(text, answers):
    return GAP.sub(lambda gap: textwrap.indent(answers[int(gap[2]) - 1], gap[1]), text)


@pytest.fixture
def attempt(run, tmp_path):
    """attempt(folder, language, {right: wrong}) starts an exercise, fills it in and checks it."""

    def attempt(folder, language, changes=(), gpu=False):
        copy = shutil.copytree(
            folder, tmp_path / folder.name, ignore=shutil.ignore_patterns("my_*")
        )
        script = copy / "kernel_exercise.py"
        first = run(script, language)
        (mine,) = copy.glob("my_*")
        assert first.returncode == 1
        remark = rf"\nNot yet: replace line \d+ of {re.escape(str(mine))}"
        assert re.search(remark, first.stdout), first.stderr
        answers = gaps.solution(copy, SUFFIXES[language])[1]
        for right, wrong in dict(changes).items():
            assert right in "".join(answers)
            answers = [answer.replace(right, wrong) for answer in answers]
        mine.write_text(written := filled(mine.read_text(), answers))
        done = run(script, language, gpu=gpu)
        assert mine.read_text() == written
        return done

    return attempt


@pytest.mark.parametrize("language", SUFFIXES)
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_solution_is_what_the_gaps_lack(folder, language, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    tasks = runpy.run_path(str(folder / "kernel_exercise.py"))["GAPS"]
    original, answers = gaps.solution(folder, SUFFIXES[language])
    cut = gaps.with_gaps(original, answers, tasks)
    assert len(GAP.findall(cut)) == len(tasks)
    assert filled(cut, answers) == original.read_text() != cut
    assert language == "cpp" or ast.parse(cut)
    sections = (folder / "kernel_exercise.md").read_text().split("\n## Gap ")[1:]
    assert ["<summary>Hint 1" in section for section in sections] == [True] * len(tasks)


@pytest.mark.parametrize(
    ("folder", "language"),
    [
        pytest.param(
            folder,
            language,
            id=f"{folder.name}-{language}",
            marks=[] if folder == FIRST and language == "dsl" else pytest.mark.sweep,
        )
        for folder in FOLDERS
        for language in SUFFIXES
    ],
)
def test_the_solution_passes(folder, language, attempt):
    done = attempt(folder, language)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Right in the emulator" in done.stdout
    assert done.stdout.splitlines()[-1] == "Correct"


@pytest.mark.gpu
def test_with_a_gpu_it_is_checked_there_too(attempt):
    done = attempt(FIRST, "dsl", gpu=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("Right in the emulator") == done.stdout.count("Right on the GPU") == 2


@pytest.mark.parametrize(
    ("folder", "changes", "hint"),
    [
        (PIPELINE, {"(stages - 1)  #": "(stages)  #"}, r"Missing wait: .*\n *at my_block_copy.py"),
        (
            WIDE,
            {"cute.copy(load_a, ": "cute.copy(copy_atom(1), "},
            r"the result is right, but it takes \d+ load requests where 16 will do",
        ),
    ],
    ids=["a fault", "narrow loads"],
)
def test_a_wrong_answer_is_told_why(folder, changes, hint, attempt):
    done = attempt(folder, "dsl", changes)
    assert done.returncode == 1
    assert re.search(rf"Not yet: (.|\n)*{hint}", done.stdout), done.stdout + done.stderr


def test_a_kernel_that_was_edited_in_a_gap_is_not_copied(run, tmp_path):
    copy = shutil.copytree(FIRST, tmp_path / FIRST.name, ignore=shutil.ignore_patterns("my_*"))
    port = copy / "cutedsl_minimal_gemm.py"
    port.write_text(port.read_text().replace("tCrC.fill(0.0)", "tCrC.fill(0)"))
    done = run(copy / "kernel_exercise.py")
    assert done.returncode == 1 and "has been edited where gap 2 goes" in done.stdout
    assert not list(copy.glob("my_*"))
