"""Where cutegemm keeps its files, and how it writes them."""

import os
import uuid
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """$CUTEGEMM_CACHE_DIR, else the user's cache folder. It need not exist yet."""
    chosen = os.environ.get("CUTEGEMM_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("cutegemm")


def unwritable(path: Path) -> str | None:
    """Why the file could not be written, even once its folders are made."""
    nearest = next(part for part in (path, *path.absolute().parents) if part.exists())
    if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
        return f"cannot write {path}: {nearest} is not writable as its folder"
    return None


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
