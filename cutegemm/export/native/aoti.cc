// The functions that AOTInductor's code calls for aoti.py's ops. They use only torch's stable C
// ABI.
#include <torch/csrc/inductor/aoti_runtime/utils.h>

#include <vector>

#include "runtime.h"

namespace {

using Tensor = torch::aot_inductor::RAIIAtenTensorHandle;
#define CHECK AOTI_TORCH_ERROR_CODE_CHECK

struct Place {
  int32_t type, index;

  Tensor empty(const int64_t* shape, int64_t rank, int32_t dtype) const {
    std::vector<int64_t> strides(rank, 1);
    for (int64_t i = rank - 1; i > 0; --i) strides[i - 1] = strides[i] * shape[i];
    AtenTensorHandle made;
    CHECK(aoti_torch_empty_strided(rank, shape, strides.data(), dtype, type, index, &made));
    return made;
  }
};

void* address(AtenTensorHandle tensor) {
  void* data;
  CHECK(aoti_torch_get_data_ptr(tensor, &data));
  return data;
}

// A table is for dense and aligned tensors, and a slice of the model's input may be neither.
void* dense(AtenTensorHandle tensor, Place place, std::vector<Tensor>& copies) {
  int64_t rank, *shape, *strides, step = 1;
  int32_t dtype;
  CHECK(aoti_torch_get_dim(tensor, &rank));
  CHECK(aoti_torch_get_sizes(tensor, &shape));
  CHECK(aoti_torch_get_strides(tensor, &strides));
  bool fits = reinterpret_cast<uintptr_t>(address(tensor)) % 16 == 0;
  for (int64_t i = rank; i--; step *= shape[i]) fits &= shape[i] == 1 || strides[i] == step;
  if (fits) return address(tensor);
  CHECK(aoti_torch_get_dtype(tensor, &dtype));
  copies.push_back(place.empty(shape, rank, dtype));
  CHECK(aoti_torch_copy_(copies.back(), tensor, 0));
  return address(copies.back());
}

// `layouts` has each output's type, rank and shape. AOTInductor's runner reports what is thrown.
AOTITorchError call(const AtenTensorHandle* inputs, int64_t count, int64_t entry, int64_t size,
                    bool in_parts, const int64_t* layouts,
                    std::initializer_list<AtenTensorHandle*> results) {
  const int32_t dtypes[] = {aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(),
                            aoti_torch_dtype_float32()};
  Place place;
  CHECK(aoti_torch_get_device_type(inputs[0], &place.type));
  CHECK(aoti_torch_get_device_index(inputs[0], &place.index));
  void* stream = nullptr;
#ifdef USE_CUDA
  CHECK(aoti_torch_get_current_cuda_stream(place.index, &stream));
#endif

  std::vector<Tensor> copies, outs;
  std::vector<void*> pointers;
  for (int64_t i = 0; i < count; ++i) pointers.push_back(dense(inputs[i], place, copies));
  for (; outs.size() < results.size(); layouts += 2 + layouts[1]) {
    outs.push_back(place.empty(layouts + 2, layouts[1], dtypes[layouts[0]]));
    pointers.push_back(address(outs.back()));
  }
  int64_t bytes = in_parts ? cutegemm_most_workspace(entry) : cutegemm_workspace(entry, size);
  if (bytes) copies.push_back(place.empty(&bytes, 1, aoti_torch_dtype_uint8()));
  pointers.push_back(bytes ? address(copies.back()) : nullptr);
  auto launch = in_parts ? cutegemm_call_in_parts : cutegemm_call;
  if (size && launch(entry, size, pointers.data(), bytes, stream))
    throw std::runtime_error(std::string("cutegemm: ") + cutegemm_message());
  for (size_t i = 0; i < outs.size(); ++i) *results.begin()[i] = outs[i].release();
  return AOTI_TORCH_SUCCESS;
}

}  // namespace

#include "shims.inc"
