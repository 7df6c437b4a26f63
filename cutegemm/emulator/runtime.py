"""A stand-in for the CUDA runtime. Host code calls it, and it records the launches.

An exception cannot pass through C, so a call that is wrong succeeds, and its fault is kept.
"""

import ctypes
import re
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from cutegemm.emulator.block import Dim3
from cutegemm.emulator.faults import Fault, Kind
from cutegemm.emulator.launch import DEFAULT_SHARED_BYTES, MAX_SHARED_BYTES, Launch
from cutegemm.emulator.program import Program
from cutegemm.emulator.ptx import Kernel
from cutegemm.emulator.shared_memory import START
from cutegemm.emulator.tensor_map import MAX_RANK, SIZE, TensorMap, Walk

# Numbers from CUDA's headers.
DEVICE_ATTRIBUTES = {16: 132, 75: 9, 76: 0, 81: 228 * 1024, 97: MAX_SHARED_BYTES}  # an H100's
STATIC_SHARED_BYTES, SHARED_LIMIT = 1, 8  # attributes of a kernel
CLUSTER_SHAPE, OVERLAP = 4, 6  # attributes of a launch
ITEM_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4)  # by CUtensorMapDataType
TF32 = 11
SWIZZLES = (0, 32, 64, 128)

# These run when the process ends, after Python has, or have nothing to do.
IGNORED = re.compile(
    r"__cuda(Un)?[Rr]egister(FatBinary(End)?|Var)|cuda_dialect_unload_library_once"
)
PASSED_ON = ("cuda_dialect_assert_success",)


class Extents(Structure):
    _fields_ = (("x", c_uint), ("y", c_uint), ("z", c_uint))

    def tuple(self) -> Dim3:
        return self.x, self.y, self.z


class Attribute(Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class Configuration(Structure):
    _fields_ = (
        ("grid", Extents),
        ("block", Extents),
        ("shared_bytes", c_size_t),
        ("stream", c_void_p),
        ("attributes", POINTER(Attribute)),
        ("attribute_count", c_uint),
    )


Pointers, Ints = POINTER(c_void_p), POINTER(c_int)
Sizes, Counts = POINTER(ctypes.c_uint64), POINTER(c_uint)

_FUNCTIONS: dict[str, tuple[Callable[..., None], tuple[type, ...]]] = {}
_NO_ERROR = ctypes.create_string_buffer(b"no error")


def _stands_for(names: str, *types: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """`types` are those of the C function's parameters, as far as the method takes them."""

    def register(method: Callable[..., None]) -> Callable[..., None]:
        _FUNCTIONS.update(dict.fromkeys(names.split(), (method, types)))
        return method

    return register


class Runtime:
    """A handle is the address of a C++ kernel's host stub, or a number that the DSL was given."""

    def __init__(self, kernels: dict[str, Kernel]) -> None:
        self.launches: list[Launch] = []
        self.errors: list[Exception] = []
        self._kernels = kernels
        self._programs: dict[int, Program] = {}
        self._shared_limits: dict[int, int] = {}
        self._pushed: list[tuple[Dim3, Dim3, int]] = []
        self._callbacks: dict[str, Any] = {}

    def address_of(self, symbol: str) -> int | None:
        """What an import of that name is bound to. None if it is no function of CUDA's."""
        if IGNORED.fullmatch(symbol):
            return ctypes.cast(ctypes.CDLL(None).getpid, c_void_p).value
        name = symbol.lstrip("_")
        if name in PASSED_ON or not re.match(r"cu(da)?[A-Z_]", name):
            return None
        if name not in self._callbacks:
            self._callbacks[name] = self._callback(name)
        return ctypes.cast(self._callbacks[name], c_void_p).value

    def _callback(self, name: str) -> Any:
        if name in ("cudaGetErrorString", "cudaGetErrorName"):
            return CFUNCTYPE(c_void_p)(lambda: ctypes.addressof(_NO_ERROR))
        method, types = _FUNCTIONS.get(name, (None, ()))

        def call(*arguments: Any) -> int:
            try:
                if method is None:
                    raise Fault(Kind.UNSUPPORTED, f"the host's call of {name}")
                method(self, *arguments)
            except Exception as error:
                self.errors.append(error)
            return 0

        return CFUNCTYPE(c_int, *types)(call)

    @_stands_for("cudaGetLastError cudaPeekAtLastError cudaSetDevice cudaLibraryLoadData")
    @_stands_for("cudaDeviceSynchronize cudaStreamSynchronize")
    def _succeed(self) -> None:
        pass

    @_stands_for("cudaGetDevice", Ints)
    def _get_device(self, device: Any) -> None:
        device[0] = 0

    @_stands_for("cudaDeviceGetAttribute", Ints, c_int)
    def _get_device_attribute(self, value: Any, attribute: int) -> None:
        if attribute not in DEVICE_ATTRIBUTES:
            raise Fault(Kind.UNSUPPORTED, f"the device's attribute number {attribute}")
        value[0] = DEVICE_ATTRIBUTES[attribute]

    @_stands_for("cuda_dialect_init_library_once", Pointers, c_void_p, c_void_p)
    def _load_dsl_module(self, library: Any, _: int, load_to_device: int) -> None:
        if not library[0]:
            library[0] = 1
            CFUNCTYPE(c_int, Pointers, c_int)(load_to_device)(library, 0)

    @_stands_for("cudaLibraryGetKernel", Pointers, c_void_p, c_char_p)
    def _find_kernel(self, handle: Any, _: int, name: bytes) -> None:
        handle[0] = len(self._programs) + 1
        self._register(0, handle[0], 0, name)

    @_stands_for("cudaRegisterFunction", c_void_p, c_void_p, c_void_p, c_char_p)
    def _register(self, _: int, handle: int, __: int, name: bytes) -> None:
        if name.decode() not in self._kernels:
            raise ValueError(f"the host code has a kernel {name.decode()}, and the PTX has not")
        self._programs[handle] = Program(self._kernels[name.decode()])

    @_stands_for("cudaGetKernel", Pointers, c_void_p)
    def _get_kernel(self, handle: Any, stub: int) -> None:
        handle[0] = stub

    @_stands_for("cuKernelGetAttribute", Ints, c_int, c_void_p)
    def _get_kernel_attribute(self, value: Any, attribute: int, handle: int) -> None:
        if attribute != STATIC_SHARED_BYTES:
            raise Fault(Kind.UNSUPPORTED, f"a kernel's attribute number {attribute}")
        value[0] = self._programs[handle].dynamic_start - START

    @_stands_for("cudaFuncSetAttribute cudaKernelSetAttributeForDevice", c_void_p, c_int, c_int)
    def _set_kernel_attribute(self, handle: int, attribute: int, value: int) -> None:
        if attribute == SHARED_LIMIT:
            self._shared_limits[handle] = value

    @_stands_for("cudaGetDriverEntryPoint", c_char_p, Pointers, c_size_t, Ints)
    def _find_entry(self, name: bytes, function: Any, _: int, status: Any) -> None:
        function[0] = self.address_of(name.decode())
        if status:
            status[0] = 0

    @_stands_for("cudaGetDriverEntryPointByVersion", c_char_p, Pointers, c_uint, c_size_t, Ints)
    def _find_versioned_entry(self, name: bytes, function: Any, _: int, *rest: Any) -> None:
        self._find_entry(name, function, *rest)

    @_stands_for(
        "cuTensorMapEncodeTiled",
        *(c_void_p, c_int, c_uint, c_size_t, Sizes, Sizes, Counts, Counts, *[c_int] * 4),
    )
    def _encode_tiled(self, place: int, dtype: int, rank: int, address: int, *rest: Any) -> None:
        extents, strides, box, steps, *settings = rest
        if {*steps[:rank]} - {1}:
            raise Fault(Kind.UNSUPPORTED, "a tiled tensor map with steps")
        _encode(place, (dtype, rank, address, extents, strides), box[:rank], settings)

    @_stands_for(
        "cuTensorMapEncodeIm2col",
        *(c_void_p, c_int, c_uint, c_size_t, Sizes, Sizes, Ints, Ints, c_uint, c_uint, Counts),
        *[c_int] * 4,
    )
    def _encode_im2col(self, place: int, dtype: int, rank: int, address: int, *rest: Any) -> None:
        extents, strides, lower, upper, channels, pixels, steps, *settings = rest
        walk = Walk(tuple(lower[: rank - 2]), tuple(upper[: rank - 2]), tuple(steps[1 : rank - 1]))
        _encode(place, (dtype, rank, address, extents, strides), [channels, pixels], settings, walk)

    @_stands_for("cudaPushCallConfiguration", Extents, Extents, c_size_t)
    def _push(self, grid: Extents, block: Extents, shared_bytes: int) -> None:
        self._pushed.append((grid.tuple(), block.tuple(), shared_bytes))

    @_stands_for("cudaPopCallConfiguration", *[POINTER(Extents)] * 2, POINTER(c_size_t), Pointers)
    def _pop(self, grid: Any, block: Any, shared_bytes: Any, stream: Any) -> None:
        (grid[0], block[0], shared_bytes[0]), stream[0] = self._pushed.pop(), None

    @_stands_for("cudaLaunchKernel", c_void_p, Extents, Extents, Pointers, c_size_t)
    def _launch_plainly(
        self, handle: int, grid: Extents, block: Extents, arguments: Any, shared_bytes: int
    ) -> None:
        self._launch([Configuration(grid, block, shared_bytes)], handle, arguments)

    @_stands_for(
        "cudaLaunchKernelEx cudaLaunchKernelExC", POINTER(Configuration), c_void_p, Pointers
    )
    def _launch(self, configuration: Any, handle: int, arguments: Any) -> None:
        given, program = configuration[0], self._programs[handle]
        attributes = {each.id: each.value for each in given.attributes[: given.attribute_count]}
        built_in = program.kernel.directives.get("reqnctapercluster", ())
        x, y, z, *_ = attributes.get(CLUSTER_SHAPE, (*built_in, 1, 1, 1))
        parameters = bytearray(program.parameter_bytes)
        for index, variable in enumerate(program.kernel.parameters):
            start = program.addresses[variable]
            parameters[start : start + variable.size] = ctypes.string_at(
                arguments[index], variable.size
            )
        default_limit = DEFAULT_SHARED_BYTES - (program.dynamic_start - START)
        launch = Launch(
            program,
            given.grid.tuple(),
            given.block.tuple(),
            bytes(parameters),
            given.shared_bytes,
            cluster=(x, y, z),
            overlaps=OVERLAP in attributes and bool(attributes[OVERLAP][0]),
            shared_limit=self._shared_limits.get(handle, default_limit),
        )
        self.launches.append(launch)


def _encode(place: int, tensor: tuple, box: list, settings: list, walk: Walk | None = None) -> None:
    (dtype, rank, address, extents, strides), (interleave, swizzle, _, fill) = tensor, settings
    if not (3 if walk else 1) <= rank <= MAX_RANK:
        raise Fault(Kind.BAD_LAUNCH, f"a tensor map has rank {rank}")
    if dtype >= len(ITEM_BYTES) or swizzle > 3 or interleave or fill:
        what = "a tensor map with sub-byte items, an interleave or a NaN fill"
        raise Fault(Kind.UNSUPPORTED, what)
    sizes = (tuple(extents[:rank]), tuple(strides[: rank - 1]), tuple(box))
    made = TensorMap(address, ITEM_BYTES[dtype], *sizes, SWIZZLES[swizzle], walk, dtype == TF32)
    if objection := made.objection():
        raise Fault(Kind.BAD_LAUNCH, f"a tensor map is not valid: {objection}")
    ctypes.memmove(place, made.pack(), SIZE)
