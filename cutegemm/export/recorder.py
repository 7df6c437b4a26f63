"""Runs a kernel's own host code against a stand-in for CUDA, and writes down what it launches.

The record is a tape: the launches' grids, attributes, parameters and tensor maps, laid out as
native/runtime.c reads them. So no family's geometry is written a second time in C, and neither the
DSL's runtime nor any code for this machine's CPU goes into a library.
"""

import ctypes
import functools
import struct
import tempfile
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cutegemm.emulator import elf
from cutegemm.emulator.runtime import (
    CLUSTER_SHAPE,
    DEVICE_ATTRIBUTES,
    IGNORED,
    SHARED_LIMIT,
    Configuration,
    Counts,
    Ints,
    Pointers,
    Sizes,
)
from cutegemm.emulator.tensor_map import SIZE
from cutegemm.export.cubins import find_cubin, parameter_sizes
from cutegemm.runtime.compiler import ENTRY

MAX_ATTRIBUTES, MAX_MAPS, MAX_PARAMETERS = 8, 32, 256  # of a launch, as in native/runtime.c
_LAUNCH, _ATTRIBUTE = struct.Struct("<9I"), struct.Struct("<4I")
_MAP = struct.Struct("<Q5Q4Q2I5I5I4I")
_MARK = b"\x89tensor"  # and its number, in the place of a tensor map's address


@dataclass(eq=False)
class Function:
    """A kernel in a cubin, with what the driver has to be told before its first launch."""

    cubin: bytes
    name: str
    sizes: list[int]  # of its parameters, in bytes
    maps: set[int] = field(default_factory=set)  # the parameters that are tensor maps
    attributes: dict[int, int] = field(default_factory=dict)


@dataclass
class Tape:
    """One call's launches. The host code gets tensor maps full of `filler`, and may edit them."""

    functions: dict[Function, int]  # the numbers of a whole library's kernels
    filler: bytes
    launches: list[bytes] = field(default_factory=list)
    maps: list[bytes] = field(default_factory=list)  # as they were launched, less their marks


class Recorder:
    """Stands for a loaded kernel. A launcher passes it a `Tape` in the place of the stream."""

    def __init__(self, object_file: bytes) -> None:
        from cutlass.runtime import load_module

        self._cubin, self._functions = find_cubin(object_file), list[Function]()
        self._maps: list[bytes] = []
        self._errors: list[Exception] = []
        self._callbacks: list[Any] = []
        with tempfile.NamedTemporaryFile(suffix=".o") as file:
            Path(file.name).write_bytes(elf.bind(object_file, self._address_of))
            self._host_code = load_module(file.name, enable_tvm_ffi=True)[ENTRY]

    def __call__(self, *arguments: Any) -> None:
        self._tape, self._maps = arguments[-1], []
        self._host_code(*arguments[:-1], 0)
        if self._errors:
            raise self._errors.pop()

    def _address_of(self, symbol: str) -> int | None:
        if IGNORED.fullmatch(symbol):
            return ctypes.cast(ctypes.CDLL(None).getpid, c_void_p).value
        if not (name := symbol.lstrip("_")).startswith("cu"):
            return None
        methods: dict[str, tuple] = {
            "cuda_dialect_init_library_once": (self._load, Pointers, c_void_p, c_void_p),
            "cudaGetDevice": (self._zero, Ints),
            "cuKernelGetAttribute": (self._zero, Ints),  # only for a limit that `_launch` sets
            "cudaDeviceGetAttribute": (self._describe, Ints, c_int),
            "cudaLibraryGetKernel": (self._find, Pointers, c_void_p, c_char_p),
            "cudaKernelSetAttributeForDevice": (self._set, c_size_t, c_int, c_int),
            "cuTensorMapEncodeTiled": (
                *(self._encode, c_void_p, c_int, c_uint, c_size_t),
                *(Sizes, Sizes, Counts, Counts, *[c_int] * 4),
            ),
            "cudaLaunchKernelEx": (self._launch, POINTER(Configuration), c_size_t, Pointers),
        }
        method, *types = methods.get(name, (functools.partial(_refuse, name),))
        self._callbacks.append(CFUNCTYPE(c_int, *types)(functools.partial(self._guard, method)))
        return ctypes.cast(self._callbacks[-1], c_void_p).value

    def _guard(self, method: Callable, *arguments: Any) -> int:
        """An exception cannot pass through C, so it waits for the host code to return."""
        try:
            method(*arguments)
        except Exception as error:
            self._errors.append(error)
        return 0

    def _load(self, library: Any, _: int, load_to_device: int) -> None:
        if not library[0]:
            library[0] = 1
            CFUNCTYPE(c_int, Pointers, c_int)(load_to_device)(library, 0)

    def _zero(self, answer: Any) -> None:
        answer[0] = 0

    def _describe(self, answer: Any, attribute: int) -> None:
        answer[0] = DEVICE_ATTRIBUTES[attribute]

    def _find(self, handle: Any, _: int, name: bytes) -> None:
        sizes = parameter_sizes(self._cubin, name.decode())
        self._functions.append(Function(self._cubin, name.decode(), sizes))
        handle[0] = len(self._functions)

    def _set(self, handle: int, attribute: int, value: int) -> None:
        if attribute != SHARED_LIMIT:
            self._functions[handle - 1].attributes[attribute] = value

    def _encode(self, place: int, dtype: int, rank: int, address: int, *rest: Any) -> None:
        extents, strides, box, steps, *settings = rest
        unused = [0] * (5 - rank)
        sizes = *extents[:rank], *unused, *strides[: rank - 1], *unused
        walk = *box[:rank], *unused, *steps[:rank], *unused
        marked = (_MARK + bytes([len(self._maps)])).ljust(SIZE, self._tape.filler)
        ctypes.memmove(place, marked, SIZE)
        self._maps.append(_MAP.pack(address, *sizes, dtype, rank, *walk, *settings))

    def _launch(self, configuration: Any, handle: int, parameters: Any) -> None:
        given, function, tape = configuration[0], self._functions[handle - 1], self._tape
        limit = function.attributes.get(SHARED_LIMIT, 0)
        function.attributes[SHARED_LIMIT] = max(limit, given.shared_bytes)
        number = tape.functions.setdefault(function, len(tape.functions))
        count = given.attribute_count
        extents = *given.grid.tuple(), *given.block.tuple()
        parts = [_LAUNCH.pack(number, *extents, given.shared_bytes, count)]
        for each in given.attributes[:count]:  # the rest of a value is not initialised
            value = each.value[:3] if each.id == CLUSTER_SHAPE else (each.value[0], 0, 0)
            parts.append(_ATTRIBUTE.pack(each.id, *value))
        for i, size in enumerate(function.sizes):
            value = ctypes.string_at(parameters[i], size)
            if size == SIZE and value.startswith(_MARK):
                function.maps.add(i)
                tape.maps.append(tape.filler * 8 + value[8:])
                value = self._maps[value[len(_MARK)]]
            elif _MARK in value:
                _refuse("a kernel whose tensor map is not a parameter of its own")
            parts.append(value + bytes(-size % 4))
        if count > MAX_ATTRIBUTES or len(function.maps) > MAX_MAPS or i >= MAX_PARAMETERS:
            _refuse("a kernel with so many parameters")
        tape.launches.append(b"".join(parts))


def _refuse(what: str) -> None:
    raise NotImplementedError(f"cutegemm cannot export host code that calls {what}")


@functools.cache
def recorder_for(object_file: bytes) -> Recorder:
    """Host code is never unloaded, so its callbacks have to stay."""
    return Recorder(object_file)
