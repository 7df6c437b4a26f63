"""Files that a command writes. None of the user's is replaced without --force."""

import os
from pathlib import Path

from cutegemm.cli import CommandError
from cutegemm.cli.terminal import show
from cutegemm.files import unwritable


def check_output(path: Path, force: bool) -> None:
    """Find out before a long run, not after it, that its results cannot be kept."""
    if path.is_dir():
        raise CommandError(f"{path} is a folder: name a file")
    if os.path.lexists(path) and not force:
        raise CommandError(f"{path} exists: choose another name, or pass --force")
    if fault := unwritable(path):
        raise CommandError(fault)


def write_output(path: Path, content: bytes, force: bool) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb" if force else "xb") as file:
            file.write(content)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}", status=1) from error
    show(f"Wrote {path}")
