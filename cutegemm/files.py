"""Where cutegemm keeps its files, and how it writes them."""

import os
import uuid
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """$CUTEGEMM_CACHE_DIR, else the user's cache folder. It need not exist yet."""
    chosen = os.environ.get("CUTEGEMM_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("cutegemm")


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
