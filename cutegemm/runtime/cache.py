"""Compiled kernels, kept in memory and on disk.

An entry on disk is an object file and a checksum, named by a hash of all that decides its code. It
appears by an atomic rename, so readers need no lock. A folder that cannot be written or trusted
costs a warning and a compilation in each process, never a failure.
"""

import contextlib
import functools
import hashlib
import os
import platform
import stat
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock

from cutegemm.files import cache_folder, write_atomically
from cutegemm.runtime import compiler, workers
from cutegemm.runtime.compiler import Spec

Kernel = Callable[..., None]

FORMAT_VERSION = 2
LOCK_SECONDS = 120  # after which another process's compilation is no longer waited for

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_LOCK = threading.RLock()  # so that threads share a compilation

_object_files: dict[str, bytes] = {}  # by their entries' names


def load_kernel(spec: Spec) -> Kernel:
    """Return the kernel's launch: from memory, else from disk, else from the compiler."""
    return load_kernels([spec])[0]


def load_kernels(specs: Iterable[Spec]) -> list[Kernel]:
    """As `load_kernel`, compiling in parallel."""
    with _LOCK:
        return [_link(object_file) for object_file in fetch_kernels(specs)]


def as_argument(record: tuple) -> object:
    """Convert nested tuples of numbers once, so that a launch need not convert them again."""
    import tvm_ffi

    return tvm_ffi.convert(record)


def fetch_kernels(specs: Iterable[Spec], progress: workers.Progress | None = None) -> list[bytes]:
    """Return the kernels' object files, compiling in parallel those that are not cached.

    Unlike `load_kernel`, this does not start the CUDA driver.
    """
    entries = [(spec, entry_path(spec)) for spec in specs]
    with _LOCK:
        for _, entry in entries:
            if entry.name not in _object_files and (content := read_entry(entry)):
                _object_files[entry.name] = content
        missing = [job for job in dict.fromkeys(entries) if job[1].name not in _object_files]
        built = workers.map_in_workers(_build, missing, compiler.ENVIRONMENT, progress)
        _object_files.update(zip((entry.name for _, entry in missing), built, strict=True))
    return [_object_files[entry.name] for _, entry in entries]


def entry_path(spec: Spec) -> Path:
    settings = sorted(
        item
        for item in os.environ.items()
        if item[0].startswith("CUTE_DSL_") and not item[0].endswith(("_LIBS", "_DIR", "_ARCH"))
    )
    target = (compiler.ARCH, platform.machine())
    key = repr((compiler.toolchain(), settings, target, workers.SOURCE_DIGEST, spec))
    name = hashlib.sha256(key.encode()).hexdigest()[:32]
    return cache_folder().absolute() / f"kernels-v{FORMAT_VERSION}" / f"{name}.o"


def read_entry(entry: Path) -> bytes | None:
    """Return the entry's object file, or None if it is absent, damaged or not to be trusted."""
    try:
        with entry.open("rb") as file:
            if not (is_trusted(os.fstat(file.fileno())) and is_trusted(entry.parent.stat())):
                return None
            stored = file.read()
    except OSError:
        return None
    content = stored[:-_CHECKSUM_BYTES]
    return content if _checksum(entry, content) == stored[-_CHECKSUM_BYTES:] else None


def is_trusted(status: os.stat_result) -> bool:
    """Whether only this user and root can write a file or a folder. An entry is code that runs."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(entry: Path, content: bytes) -> bytes:
    """The checksum covers the name, so that an entry cannot pass for another."""
    return hashlib.sha256(entry.name.encode() + content).digest()


@functools.cache
def _link(object_file: bytes) -> Kernel:
    """Link from a private copy, since the entry may have been deleted or replaced by now."""
    from cutlass.runtime import load_module

    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        Path(file.name).write_bytes(object_file)
        return load_module(file.name, enable_tvm_ffi=True)[compiler.ENTRY]


def _build(spec: Spec, entry: Path) -> bytes:
    """Compile an entry and store it. This runs in a worker."""
    os.umask(os.umask(0) | stat.S_IWGRP | stat.S_IWOTH)
    with contextlib.ExitStack() as stack:
        # The lock only spares processes the same work, so they may go on without it.
        with contextlib.suppress(OSError, NotImplementedError):
            _make_folder(entry.parent)
            stack.enter_context(filelock.FileLock(entry.with_suffix(".lock"), LOCK_SECONDS))
        if content := read_entry(entry):
            return content
        content = compiler.compile_here(spec).object_file
        try:
            _make_folder(entry.parent)
            write_atomically(entry, content + _checksum(entry, content))
        except OSError as error:
            warnings.warn(
                f"cutegemm cannot keep compiled kernels in {entry.parent} ({error.strerror}), so "
                "each process compiles its own. Set CUTEGEMM_CACHE_DIR to a folder of your own.",
                stacklevel=1,
            )
        return content


def _make_folder(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not is_trusted(folder.stat()):
        raise PermissionError(0, "other users can write there")
