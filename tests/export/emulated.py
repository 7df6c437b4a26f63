"""A GPU for exported code: driver.c's calls, answered with the project's emulator."""

import contextlib
import ctypes
import itertools
import mmap
import pickle
import subprocess
import threading
from collections import Counter
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint64, c_void_p
from pathlib import Path

from cutegemm.emulator import ptx
from cutegemm.emulator.global_memory import GlobalMemory
from cutegemm.emulator.grid import GARBAGE, LIMIT, Attempt, Run
from cutegemm.emulator.runtime import DEVICE_ATTRIBUTES, Runtime
from cutegemm.export.cubins import find_cubin
from cutegemm.files import write_atomically
from cutegemm.lab.nvcc import NO_RUNTIME, find_nvcc
from cutegemm.runtime.cache import entry_path
from cutegemm.runtime.compiler import compile_kernels

INVALID_CONTEXT, UNKNOWN = 201, 999
NEARBY = 1 << 20  # bytes that count as a host tensor's, whose size the driver is not told
mprotect = CFUNCTYPE(c_int, c_void_p, c_uint64, c_int)(("mprotect", ctypes.CDLL(None)))


class EmulatedGpu:
    """Its memory is closed to the host between calls. `tensors` are CPU tensors that it may use.

    With `any_memory` a kernel may use whatever its parameters point to.
    """

    def __init__(self, folder):
        self.path = folder / "driver.so"
        source, options = Path(__file__).with_name("driver.c"), ["--shared", "-Xcompiler=-fPIC"]
        subprocess.run([find_nvcc(), *options, *NO_RUNTIME, source, "-o", self.path], check=True)
        self._handler = CFUNCTYPE(c_int, c_char_p, POINTER(c_uint64))(self._handle)
        slot = c_void_p.in_dll(ctypes.CDLL(self.path), "handler")
        slot.value = ctypes.cast(self._handler, c_void_p).value
        self._ptx, self._libraries, self._kernels, self._blocks = {}, [None], [None], {}
        self._thread, self._encoder, self._lock = threading.local(), Runtime({}), threading.Lock()
        self.reset()

    def reset(self):
        self.calls, self.errors, self.launches, self.streams = Counter(), [], [], []
        self.tensors, self.any_memory, self.runs, self._mapped = [], False, True, []
        self.attributes = dict(DEVICE_ATTRIBUTES)

    def compile(self, specs):
        """Stands for `fetch_kernels`, whose cache drops the PTX."""
        paths = {spec: entry_path(spec).with_suffix(".binaries") for spec in specs}
        missing = [spec for spec, path in paths.items() if not path.exists()]
        for spec, binaries in zip(missing, compile_kernels(missing), strict=True):
            write_atomically(paths[spec], pickle.dumps(binaries))
        found = [pickle.loads(paths[spec].read_bytes()) for spec in specs]
        self._ptx |= {find_cubin(each.object_file): each.ptx for each in found}
        self.binaries = dict(zip(specs, found, strict=True))
        return [each.object_file for each in found]

    def _handle(self, name, arguments):
        name = name.decode()
        with self._lock:
            self.calls[name] += 1
            try:
                if name.startswith("cuTensorMapEncode"):
                    return self._encode(name, arguments[:16]) or 0
                method = getattr(self, name)
                return method(*arguments[: method.__code__.co_argcount - 1]) or 0
            except BaseException as error:
                self.errors.append(error)
                return UNKNOWN

    @property
    def _contexts(self):
        return self._thread.__dict__.setdefault("contexts", [])

    def cuInit(self):
        pass

    def cuCtxGetDevice(self, device):
        c_int.from_address(device).value = 0
        return 0 if self._contexts else INVALID_CONTEXT

    def cuDevicePrimaryCtxRetain(self, context):
        c_uint64.from_address(context).value = 1

    def cuCtxSetCurrent(self, context):
        self._contexts[-1:] = [context]

    def cuCtxPushCurrent(self, context):
        self._contexts.append(context)

    def cuCtxPopCurrent(self):
        self._contexts.pop()

    def cuDeviceGetAttribute(self, value, attribute):
        c_int.from_address(value).value = self.attributes[attribute]

    def cuLibraryLoadData(self, library, code):
        known = (x for x in self._ptx if ctypes.string_at(code, 4096) == x[:4096])
        (cubin,) = (x for x in known if ctypes.string_at(code, len(x)) == x)
        c_uint64.from_address(library).value = len(self._libraries)
        self._libraries.append(Runtime(ptx.parse(self._ptx[cubin])))

    def cuLibraryGetKernel(self, kernel, library, name):
        runtime, handle = self._libraries[library], c_uint64()
        _call(runtime, "cudaLibraryGetKernel", ctypes.addressof(handle), 0, name)
        c_uint64.from_address(kernel).value = len(self._kernels)
        self._kernels.append((runtime, handle.value))

    def cuKernelSetAttribute(self, kernel, attribute, value):
        runtime, handle = self._kernels[kernel]
        _call(runtime, "cudaFuncSetAttribute", handle, attribute, value)

    def _encode(self, name, arguments):
        assert self._contexts and arguments[0] % 64 == 0
        _call(self._encoder, name, *arguments)
        self._mapped.append(arguments[3])

    def cuLaunchKernelEx(self, configuration, kernel, parameters, stream):
        runtime, handle = self._kernels[kernel]
        _call(runtime, "cudaLaunchKernelEx", configuration, handle, parameters)
        self.launches.append(launch := runtime.launches.pop())
        self.streams.append(stream)
        assert self._contexts and not launch.objection(), launch.objection()
        mapped, self._mapped = self._mapped, []
        if not self.runs:
            return
        memory = GlobalMemory()
        for x in self.tensors:
            memory.add("a tensor", x.data_ptr(), x.nbytes, x)
        for start, (size, _) in self._blocks.items():
            memory.add("a block", start, size, None)
        words = memoryview(launch.parameters[: len(launch.parameters) // 8 * 8]).cast("Q")
        for start, size in _around([*mapped, *words]) if self.any_memory else ():
            memory.add("host memory", start, size, None)
        with self._opened():
            Attempt(Run([launch]), memory, LIMIT, GARBAGE).complete()

    def cuMemAlloc(self, block, size):
        assert self._contexts
        pages = mmap.mmap(-1, size + mmap.PAGESIZE)
        start = c_uint64.from_address(block).value = ctypes.addressof(c_int.from_buffer(pages))
        ctypes.memset(start, 0xFF, size)
        self._blocks[start] = size, pages
        mprotect(start, size, 0)

    def cuMemFree(self, block):
        del self._blocks[block]

    def cuMemcpyHtoD(self, to, source, size):
        self._copy(to, source, size, device=to, host=source)

    def cuMemcpyDtoH(self, to, source, size):
        self._copy(to, source, size, device=source, host=to)

    def _copy(self, to, source, size, device, host):
        def is_inside(x):
            return any(y <= x <= y + n - size for y, (n, _) in self._blocks.items())

        assert self._contexts and is_inside(device) and not is_inside(host)
        with self._opened():
            ctypes.memmove(to, source, size)

    @contextlib.contextmanager
    def _opened(self):
        for start, (size, _) in self._blocks.items():
            mprotect(start, size, mmap.PROT_READ | mmap.PROT_WRITE)
        yield
        for start, (size, _) in self._blocks.items():
            mprotect(start, size, 0)


def _call(runtime, name, *arguments):
    CFUNCTYPE(c_int, *[c_uint64] * len(arguments))(runtime.address_of(name))(*arguments)
    if runtime.errors:
        raise runtime.errors.pop()


def _around(addresses):
    lines = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    mapped = [[int(x, 16) for x in ends.split("-")] for ends, mode, *_ in lines if mode[0] == "r"]
    for address, (start, end) in itertools.product(addresses, mapped):
        if start <= address < end and address > 2**32:
            yield address, min(NEARBY, end - address)
