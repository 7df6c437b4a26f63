"""Dataclasses to and from JSON files that name their format and its version."""

import dataclasses
import json
import lzma
import sys
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

Kind = TypeVar("Kind")
Figure = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]  # a measurement


def write_document(content: Any, name: str, version: int) -> str:
    document = {"format": name, "version": version, **dataclasses.asdict(content)}
    return json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def load_document(path: Path, kind: type[Kind], name: str, version: int, command: str) -> Kind:
    """As `read_document`, into a dataclass. Unknown keys are a later release's, and are ignored."""
    try:
        return msgspec.convert(read_document(path, name, version, command), kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def read_document(path: Path, name: str, version: int, command: str) -> dict[str, Any]:
    """Raises ValueError, naming the file and the fault, if `command` did not write it."""
    try:
        content = path.read_bytes()
        document = json.loads(lzma.decompress(content) if path.suffix == ".xz" else content)
    except (ValueError, lzma.LZMAError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(document, dict) or document.get("format") != name:
        raise ValueError(f"{path} was not written by `{command}`")
    if document.get("version") != version:
        raise ValueError(
            f"{path} has format version {document.get('version')}, and this cutegemm reads "
            f"version {version}: use the cutegemm that wrote it"
        )
    return document
