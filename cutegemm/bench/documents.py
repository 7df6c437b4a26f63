"""Dataclasses to and from JSON files that name their format and its version."""

import dataclasses
import json
import math
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

Kind = TypeVar("Kind")


def write_document(content: Any, name: str, version: int) -> str:
    document = {"format": name, "version": version, **dataclasses.asdict(content)}
    return json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def load_document(path: Path, kind: type[Kind], name: str, version: int, command: str) -> Kind:
    """As `read_document`, into a dataclass. A field that the file lacks takes its default."""
    document = read_document(path, name, version, command)
    try:
        return _build(kind, document, "results")
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def read_document(path: Path, name: str, version: int, command: str) -> dict[str, Any]:
    """Read any version up to `version`.

    Raises ValueError, naming the file and the fault, if `command` did not write it.
    """
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(document, dict) or document.get("format") != name:
        raise ValueError(f"{path} was not written by `{command}`")
    if document.get("version") not in range(1, version + 1):
        raise ValueError(
            f"{path} has format version {document.get('version')}, and this cutegemm reads up to "
            f"version {version}: use the cutegemm that wrote it"
        )
    return document


def _build(kind: Any, value: Any, where: str) -> Any:
    """Turn parsed JSON into the annotated type. Unknown keys are a later release's, and ignored."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if value is None else _build(arguments[0], value, where)
    if origin is list and isinstance(value, list):
        return [_build(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _build(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        names = (
            field.name
            for field in dataclasses.fields(kind)
            if field.name in value or field.default is dataclasses.MISSING
        )
        return kind(**{key: _build(hints[key], value.get(key), f"{where}.{key}") for key in names})
    if kind is float and type(value) in (int, float) and 0 <= value < math.inf:
        return float(value)
    if kind is not float and type(value) is kind:
        return value
    raise ValueError(f"{where} is {'missing' if value is None else repr(value)[:60]}")
