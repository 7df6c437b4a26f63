/* The packed functions that relax.py's calls name. relax.inc lists them. */
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include "runtime.h"

#ifndef CUTEGEMM_DEVICE_TYPE
#define CUTEGEMM_DEVICE_TYPE kDLCUDA
#endif

enum { MAX_TENSORS = 8 };

static int raise(const char *message) {
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", message);
  return -1;
}

static const DLTensor *as_tensor(const TVMFFIAny *value) {
  if (value->type_index == kTVMFFIDLTensorPtr) return value->v_ptr;
  return value->type_index == kTVMFFITensor ? (const DLTensor *)(value->v_obj + 1) : NULL;
}

/* The arguments are the inputs, the output and the workspace, whose shapes Relax has checked. The
   first has `row` elements for each unit of the entry's size. */
static int call(int entry, int64_t row, const TVMFFIAny *arguments, int32_t count) {
  void *pointers[MAX_TENSORS];
  int64_t elements[MAX_TENSORS] = {0};
  int device = 0;
  for (int i = 0; i < count; ++i) {
    const DLTensor *tensor = as_tensor(&arguments[i]);
    if (!tensor || tensor->device.device_type != CUTEGEMM_DEVICE_TYPE)
      return raise("cutegemm's kernels take tensors on a CUDA GPU");
    elements[i] = 1;
    for (int mode = tensor->ndim; mode--; elements[i] *= tensor->shape[mode])
      if (tensor->strides && tensor->shape[mode] > 1 && elements[i] &&
          tensor->strides[mode] != elements[i])
        return raise("cutegemm's kernels take compact tensors");
    pointers[i] = (char *)tensor->data + tensor->byte_offset;
    device = tensor->device.device_id;
  }
  void *stream = TVMFFIEnvGetStream(CUTEGEMM_DEVICE_TYPE, device);
  size_t workspace = cutegemm_most_workspace(entry);
  if (cutegemm_use_device(device) ||
      cutegemm_call_in_parts(entry, elements[0] / row, pointers, workspace, stream))
    return raise(cutegemm_message());
  return 0;
}

#define ENTRY(name, entry, row)                                                                  \
  TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void *self, const TVMFFIAny *arguments, int32_t count, \
                                          TVMFFIAny *result) {                                   \
    return call(entry, row, arguments, count);                                                   \
  }

#include "relax.inc"
