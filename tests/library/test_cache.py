"""The compiler's workers and the cache. Compiling and linking need no GPU."""

import errno
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from cutegemm.kernels.gemm.config import KernelConfig
from cutegemm.kernels.gemm.signature import Signature
from cutegemm.kernels.gemm.spec import KernelSpec
from cutegemm.kernels.quantize.spec import QuantizeSpec
from cutegemm.runtime import cache, compiler, workers

SPEC = QuantizeSpec("bfloat16", "int8", "128x128", aligned=True)  # the quickest to compile
GEMM = KernelSpec(Signature(), KernelConfig(64, 32, 2, consumers=1))


@pytest.fixture(scope="module")
def object_file():
    return cache.fetch_kernels([SPEC])[0]


@pytest.fixture
def folder(monkeypatch, tmp_path):
    """An empty cache."""
    monkeypatch.setenv("CUTEGEMM_CACHE_DIR", str(tmp_path / "a cache"))
    monkeypatch.setattr(cache, "_object_files", {})
    return tmp_path / "a cache"


@pytest.fixture
def compilations(object_file, folder, monkeypatch):
    """What is compiled. The workers' jobs run here, and their compiler answers at once."""
    compiled = []

    def compile_here(spec):
        compiled.append(spec)
        return compiler.Binaries(object_file, b"", "")

    monkeypatch.setattr(compiler, "compile_here", compile_here)
    monkeypatch.setattr(workers, "map_in_workers", lambda f, jobs, *_: [f(*job) for job in jobs])
    return compiled


def load_afresh():
    """Load as a new process would, and see that what came back is a compiled launch."""
    cache._object_files.clear()
    cache._link.cache_clear()
    with pytest.raises(TypeError, match=r"Expects \d+ parameters"):
        cache.load_kernel(SPEC)()


def test_threads_and_later_processes_share_one_compilation(compilations):
    with ThreadPoolExecutor(4) as threads:
        kernels = list(threads.map(lambda _: cache.load_kernel(SPEC), range(4)))
    assert all(kernel is kernels[0] for kernel in kernels)
    load_afresh()
    assert compilations == [SPEC]


def test_a_damaged_entry_is_replaced(compilations):
    load_afresh()
    entry = cache.entry_path(SPEC)
    whole = entry.read_bytes()
    for damaged in (whole[: len(whole) // 2], b"", whole[:999] + b"\xff\xff" + whole[1001:]):
        entry.write_bytes(damaged)
        load_afresh()
        assert cache.read_entry(entry)
    assert len(compilations) == 4


def test_an_entry_cannot_pass_for_another(compilations):
    load_afresh()
    assert not cache.read_entry(cache.entry_path(SPEC).rename(cache.entry_path(GEMM)))


def test_the_cache_may_be_deleted_between_the_check_and_the_load(compilations, folder, monkeypatch):
    load_afresh()
    read = cache.read_entry
    monkeypatch.setattr(cache, "read_entry", lambda entry: (read(entry), shutil.rmtree(folder))[0])
    load_afresh()
    assert compilations == [SPEC] and not folder.exists()


@pytest.mark.parametrize("mode", [0o777, 0o775])
def test_nothing_is_run_from_a_folder_that_others_can_write(compilations, mode):
    load_afresh()
    cache.entry_path(SPEC).parent.chmod(mode)
    with pytest.warns(UserWarning, match="other users can write"):
        load_afresh()
    assert compilations == [SPEC] * 2


def test_nor_from_a_file_that_others_can_write_or_own(compilations):
    load_afresh()
    cache.entry_path(SPEC).chmod(0o666)
    load_afresh()
    assert compilations == [SPEC] * 2
    status = cache.entry_path(SPEC).stat()
    assert cache.is_trusted(status)
    assert not cache.is_trusted(os.stat_result((*status[:4], os.geteuid() + 1, *status[5:])))


def test_a_folder_that_cannot_be_made_costs_a_warning(folder):
    folder.write_text("in the way")
    with pytest.warns(UserWarning, match="CUTEGEMM_CACHE_DIR"):
        load_afresh()


@pytest.mark.parametrize("fault", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_folder_costs_a_warning(compilations, folder, monkeypatch, fault):
    def fail(path, content):
        if folder not in path.parents:
            return write(path, content)
        path.touch()
        raise OSError(fault, os.strerror(fault))

    write = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", fail)
    with pytest.warns(UserWarning, match=os.strerror(fault)):
        load_afresh()
    assert {file.suffix for file in cache.entry_path(SPEC).parent.iterdir()} <= {".lock"}


def test_eight_processes_fill_one_empty_cache_whatever_their_umask(folder):
    def build(_):
        return workers.map_in_workers(cache._build, [(SPEC, entry)], compiler.ENVIRONMENT)[0]

    entry, umask = cache.entry_path(SPEC), os.umask(0)
    try:
        with ThreadPoolExecutor(8) as threads:
            built = set(threads.map(build, range(8)))
    finally:
        os.umask(umask)
    assert built == {cache.read_entry(entry)}


def test_the_programs_arguments_and_folders_do_not_matter(folder, tmp_path, monkeypatch):
    (awkward := tmp_path / "José's files").mkdir()
    monkeypatch.setenv("TMPDIR", str(awkward))
    monkeypatch.setattr(tempfile, "tempdir", str(awkward))
    monkeypatch.setattr(sys, "argv", ["train.py", "-d", "cuda", "-h", "720"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUTEGEMM_CACHE_DIR", "relative")
    load_afresh()
    assert list(tmp_path.glob("relative/*/*.o")) and not list(awkward.glob("cutegemm*"))


def test_this_process_never_enters_the_compiler_that_others_may_be_in(folder, monkeypatch):
    monkeypatch.delattr("cutlass.cute.compile")
    load_afresh()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 instructions")
def test_the_host_code_runs_on_any_cpu_and_never_aborts(tmp_path):
    (path := tmp_path / "kernel.o").write_bytes(*cache.fetch_kernels([GEMM]))
    listing = subprocess.check_output(["objdump", "-dr", "--no-show-raw-insn", path], text=True)
    instructions = set(re.findall(r"^ +\w+:\t(\w+)", listing, re.MULTILINE))
    assert "mov" in instructions
    newer = r"v.*|pinsr[bdq]|pextr[bdq]|pshufb|s[ah][lr]x|rorx|andn|bzhi|mulx|[lt]zcnt|popcnt"
    assert not [name for name in instructions if re.fullmatch(newer, name)]
    assert "cuTensorMapEncodeTiled" in listing and "assert" not in listing


def test_a_worker_that_fails_raises():
    with pytest.raises(RuntimeError, match=r"(?s)ended with status 1.*invalid literal"):
        workers.map_in_workers(int, [("x",)], {})


def test_source_that_changes_under_a_running_program_is_not_compiled(monkeypatch):
    monkeypatch.setattr(workers, "SOURCE_DIGEST", "as imported")
    with pytest.raises(RuntimeError, match="start it again"):
        workers.map_in_workers(int, [("1",)], {})


def test_every_file_that_compiling_imports_is_in_the_key(tmp_path, monkeypatch):
    ask = """[spec.host_function() for spec in specs] and [
        module.__file__
        for name, module in __import__("sys").modules.items()
        if name.startswith("cutegemm.")
    ]"""
    (imported,) = workers.map_in_workers(eval, [(ask, {"specs": [SPEC, GEMM]})], {})
    assert len(imported) > 20
    copy = Path(shutil.copytree(workers.PACKAGE, tmp_path / "cutegemm"))
    entries = {cache.entry_path(SPEC)}
    for file in imported:
        with (copy / Path(file).relative_to(workers.PACKAGE)).open("a") as source:
            source.write("\n")
        monkeypatch.setattr(workers, "SOURCE_DIGEST", workers.source_digest(copy))
        entries.add(cache.entry_path(SPEC))
    assert len(entries) == 1 + len(imported)


def test_the_spec_the_toolchain_and_the_dsls_settings_are_in_the_key(monkeypatch):
    entries = {cache.entry_path(x) for x in (GEMM, replace(GEMM, signature=Signature("float16")))}
    monkeypatch.setattr(compiler, "toolchain", lambda: ("another",))
    entries.add(cache.entry_path(GEMM))
    monkeypatch.setattr(compiler, "ARCH", "another")
    entries.add(cache.entry_path(GEMM))
    monkeypatch.setenv("CUTE_DSL_LINEINFO", "1")
    assert len({*entries, cache.entry_path(GEMM)}) == 5
