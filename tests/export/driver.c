/* A CUDA driver that hands each call to emulated.py. It is compiled against the real cuda.h, so it
   holds the runtime's own declarations to the driver's names and layouts. */
#include <cuda.h>
#include <driver_types.h>
#include <stdint.h>

CUresult (*handler)(const char *name, uint64_t *arguments);

#define U (uint64_t)
#define FORWARD(name, parameters, ...) \
  CUresult name parameters { return handler(#name, (uint64_t[16]){__VA_ARGS__}); }

FORWARD(cuInit, (unsigned flags), flags)
FORWARD(cuCtxGetDevice, (CUdevice * device), U device)
FORWARD(cuCtxSetCurrent, (CUcontext context), U context)
FORWARD(cuCtxPushCurrent, (CUcontext context), U context)
FORWARD(cuCtxPopCurrent, (CUcontext * context), U context)
FORWARD(cuDevicePrimaryCtxRetain, (CUcontext * context, CUdevice device), U context, device)
FORWARD(cuDeviceGetAttribute, (int *value, CUdevice_attribute which, CUdevice device), U value,
        which)
FORWARD(cuLibraryLoadData,
        (CUlibrary * library, const void *code, CUjit_option *a, void **b, unsigned c,
         CUlibraryOption *d, void **e, unsigned f),
        U library, U code)
FORWARD(cuLibraryGetKernel, (CUkernel * kernel, CUlibrary library, const char *name), U kernel,
        U library, U name)
FORWARD(cuKernelSetAttribute,
        (CUfunction_attribute which, int value, CUkernel kernel, CUdevice device), U kernel, which,
        value)
FORWARD(cuTensorMapEncodeTiled,
        (CUtensorMap * map, CUtensorMapDataType type, cuuint32_t rank, void *address,
         const cuuint64_t *extents, const cuuint64_t *strides, const cuuint32_t *box,
         const cuuint32_t *steps, CUtensorMapInterleave a, CUtensorMapSwizzle b,
         CUtensorMapL2promotion c, CUtensorMapFloatOOBfill d),
        U map, type, rank, U address, U extents, U strides, U box, U steps, a, b, c, d)
FORWARD(cuMemAlloc, (CUdeviceptr * block, size_t bytes), U block, bytes)
FORWARD(cuMemFree, (CUdeviceptr block), block)
FORWARD(cuMemcpyHtoD, (CUdeviceptr to, const void *from, size_t bytes), to, U from, bytes)
FORWARD(cuMemcpyDtoH, (void *to, CUdeviceptr from, size_t bytes), U to, from, bytes)

CUresult cuGetErrorName(CUresult result, const char **name) {
  *name = "an error of the emulated driver";
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction kernel, void **parameters,
                          void **extra) {
  cudaLaunchConfig_t same = {{c->gridDimX, c->gridDimY, c->gridDimZ},
                             {c->blockDimX, c->blockDimY, c->blockDimZ},
                             c->sharedMemBytes,
                             c->hStream,
                             (cudaLaunchAttribute *)c->attrs,
                             c->numAttrs};
  return handler("cuLaunchKernelEx",
                 (uint64_t[16]){(uint64_t)&same, U kernel, U parameters, U c->hStream});
}
