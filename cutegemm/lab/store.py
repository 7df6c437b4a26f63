"""The notes' build cache: a folder for each build, named by a hash of all that went into it."""

import hashlib
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from cutegemm.files import cache_folder

FORMAT = 1


def cached(name: str, inputs: Sequence[object], fill: Callable[[Path], None]) -> Path:
    """The folder that `fill` makes of `inputs`. It appears whole or not at all, and only once."""
    root = cache_folder().absolute()
    digest = hashlib.sha256(repr(list(inputs)).encode()).hexdigest()[:20]
    folder = root / f"notes-v{FORMAT}" / f"{name}-{digest}"
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            if not folder.is_dir():
                draft = Path(scratch, "build")
                draft.mkdir()
                fill(draft)
                draft.rename(folder)
    return folder
