"""Runs functions in new Python processes, where the DSL's compiler can do no harm.

The compiler parses `sys.argv`, starts the CUDA driver, and aborts the process if two threads are
inside it. A lock would not do, since torch and other libraries use the same compiler.
"""

import contextlib
import hashlib
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")
Progress = Callable[[int, int], None]  # told now and then how many jobs are done, and of how many

MAX_WORKERS = 16  # each takes about 0.5 GB
PROGRESS_SECONDS = 0.25
PACKAGE = Path(__file__).parents[1]

# Not multiprocessing, which would run the user's main script again and refuses a daemon's children.
# Importing torch or JAX would take longer than compiling, so the package's __init__ is skipped.
_PROGRAM = """
import pickle, sys, types
package = sys.modules["cutegemm"] = types.ModuleType("cutegemm")
sys.path[:], package.__path__ = pickle.load(sys.stdin.buffer)
sys.modules["torch"] = sys.modules["jax"] = None
from cutegemm.runtime.workers import _serve
_serve(*pickle.load(sys.stdin.buffer))
"""


def source_digest(package: Path) -> str:
    """Hash all the source that a worker can import and that can change a kernel."""
    files = sorted([*package.glob("kernels/**/*.py"), *package.glob("runtime/**/*.py")])
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


SOURCE_DIGEST = source_digest(PACKAGE)  # of the code as imported, whatever is edited later


def map_in_workers(
    function: Callable[..., Result],
    jobs: Sequence[tuple],
    environment: Mapping[str, str],
    progress: Progress | None = None,
) -> list[Result]:
    """Call `function` on each job's arguments, with a worker for each core.

    The workers start in an empty folder, with `environment` added to this process's. Their warnings
    are repeated here, and a failure is raised as a RuntimeError.
    """
    if not jobs:
        return []
    count = min(len(jobs), len(os.sched_getaffinity(0)), MAX_WORKERS)
    paths = [os.path.abspath(entry) for entry in sys.path], [str(PACKAGE)]
    request = pickle.dumps(paths) + pickle.dumps((SOURCE_DIGEST, function, jobs, count))
    with tempfile.TemporaryDirectory(prefix="cutegemm-", ignore_cleanup_errors=True) as folder:
        answers = [Path(folder, f"{i}.answer") for i in range(len(jobs))]
        _run(request, Path(folder), environment, lambda: _report(progress, answers))
        found = [pickle.loads(answer.read_bytes()) for answer in answers]
    for message, category in dict.fromkeys(each for _, warned in found for each in warned):
        warnings.warn(message, category, stacklevel=1)
    return [result for result, _ in found]


def _report(progress: Progress | None, answers: list[Path]) -> None:
    if progress:
        progress(sum(map(Path.exists, answers)), len(answers))


def _run(request: bytes, folder: Path, environment: Mapping[str, str], tick: Callable) -> None:
    (folder / "request").write_bytes(request)
    with (folder / "request").open("rb") as source, (folder / "log").open("wb") as log:
        command, variables = [sys.executable, "-c", _PROGRAM], {**os.environ, **environment}
        first = subprocess.Popen(
            command, stdin=source, stdout=log, stderr=log, cwd=folder, env=variables
        )
    try:
        while first.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                first.wait(PROGRESS_SECONDS)
            tick()
    finally:
        first.kill()  # the others end when they find the folder gone
        first.wait()
    if first.returncode:
        raise RuntimeError(
            f"cutegemm's compiler ended with status {first.returncode}. `cutegemm doctor` "
            f"says whether anything is missing.\n{(folder / 'log').read_text(errors='replace')}"
        )


def _serve(digest: str, function: Callable, jobs: Sequence[tuple], count: int) -> None:
    """The first worker imports the DSL, and forks the others before it has any thread."""
    if digest != SOURCE_DIGEST:
        sys.exit("cutegemm's files have changed since the program imported them: start it again")
    if count > 1:
        importlib.import_module("cutlass.cute")
    for _ in range(count - 1):
        if not os.fork():
            _take_jobs(function, jobs)
            os._exit(0)
    _take_jobs(function, jobs)
    for _ in range(count - 1):
        if status := os.waitstatus_to_exitcode(os.wait()[1]):
            sys.exit(f"a worker ended with status {status}")
    os._exit(0)  # unloading the DSL takes time, and does nothing


def _take_jobs(function: Callable, jobs: Sequence[tuple]) -> None:
    """A job is that worker's which first makes its folder, so none waits while jobs are left."""
    for i, job in enumerate(jobs):
        try:
            os.mkdir(str(i))
        except FileExistsError:
            continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            result = function(*job)
        warned = [(str(each.message), each.category) for each in caught]
        Path(f"{i}.answer").write_bytes(pickle.dumps((result, warned)))
