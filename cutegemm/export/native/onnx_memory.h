// The provider's GPU memory, and copies to and from it.
//
// All work goes to the first GPU's default stream, which orders the reuse of a block as well.
#pragma once

#include <cstdio>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "onnx_patterns.h"
#include "runtime.h"

namespace cutegemm {

// Not NVIDIA's number, or ORT would hand this memory to its CUDA provider on another stream.
constexpr uint32_t VENDOR = 0xC07E;

inline void check(int status) {
  if (status) throw std::runtime_error(std::string("cutegemm: ") + cutegemm_message());
}

template <class... Arguments>
void cuda(const char* name, Arguments... arguments) {
  auto function = reinterpret_cast<int (*)(Arguments...)>(cutegemm_driver(name));
  check(function ? cutegemm_check(function(arguments...), name) : CUTEGEMM_CUDA_ERROR);
}

// No exception may pass into ORT.
template <class Work>
OrtStatus* guarded(Work work) noexcept try {
  work();
  return nullptr;
} catch (const std::exception& error) {
  return Ort::Status(error.what(), ORT_EP_FAIL).release();
}

struct OnGpu {
  OnGpu() {
    static void* context = [] {
      void* retained;
      cuda("cuDevicePrimaryCtxRetain", &retained, 0);
      return retained;
    }();
    cuda("cuCtxPushCurrent_v2", context);
  }
  ~OnGpu() {
    void* context;
    Ort::Status ignored(guarded([&] { cuda("cuCtxPopCurrent_v2", &context); }));
  }
};

// Keeps the blocks that are given back, since freeing one would wait for the GPU.
class Pool {
 public:
  void* take(size_t bytes) {
    size_t step = 512;  // sizes are rounded up by at most an eighth, so that blocks are used again
    while (step * 16 <= bytes) step *= 2;
    bytes = std::max(step, (bytes + step - 1) / step * step);
    std::lock_guard guard(lock);
    if (auto found = idle.find(bytes); found != idle.end()) return idle.extract(found).mapped();
    void* block;
    OnGpu on_gpu;
    cuda("cuMemAlloc_v2", &block, bytes);
    sizes[block] = bytes;
    return block;
  }

  void give_back(void* block) {
    std::lock_guard guard(lock);
    if (block) idle.emplace(sizes.at(block), block);
  }

  ~Pool() {
    for (auto& each : sizes)
      Ort::Status ignored(guarded([&] { OnGpu(), cuda("cuMemFree_v2", each.first); }));
  }

 private:
  std::mutex lock;
  std::multimap<size_t, void*> idle;
  std::map<void*, size_t> sizes;
};

using Block = std::shared_ptr<void>;

inline Block allocate(const std::shared_ptr<Pool>& pool, size_t bytes) {
  return {pool->take(bytes), [pool](void* block) { pool->give_back(block); }};
}

inline bool on_gpu(const OrtValue* value) {
  auto& api = Ort::GetEpApi();
  return api.MemoryDevice_GetVendorId(api.Value_GetMemoryDevice(value)) == VENDOR;
}

// The host's memory may be used again when this returns.
inline void copy(void* to, bool to_gpu, const void* from, bool from_gpu, size_t bytes) {
  auto name = !to_gpu ? "cuMemcpyDtoH_v2" : from_gpu ? "cuMemcpyDtoD_v2" : "cuMemcpyHtoD_v2";
  if (bytes) OnGpu(), cuda(name, to, from, bytes);
}

struct Allocator : OrtAllocator {
  const OrtMemoryInfo* info;
  Pool pool;

  explicit Allocator(const OrtMemoryInfo* info) : OrtAllocator{}, info(info) {
    version = ORT_API_VERSION;
    Alloc = Reserve = [](OrtAllocator* self, size_t bytes) noexcept {
      void* block = nullptr;
      Ort::Status status(guarded([&] { block = static_cast<Allocator*>(self)->pool.take(bytes); }));
      if (!status.IsOK()) std::fprintf(stderr, "%s\n", status.GetErrorMessage().c_str());
      return block;
    };
    Free = [](OrtAllocator* self, void* block) noexcept {
      static_cast<Allocator*>(self)->pool.give_back(block);
    };
    Info = [](const OrtAllocator* self) noexcept {
      return static_cast<const Allocator*>(self)->info;
    };
  }
};

struct Transfer : OrtDataTransferImpl {
  Transfer() : OrtDataTransferImpl{} {
    ort_version_supported = ORT_API_VERSION;
    Release = [](OrtDataTransferImpl* self) noexcept { delete static_cast<Transfer*>(self); };
    CanCopy = [](auto, const OrtMemoryDevice* from, const OrtMemoryDevice* to) noexcept {
      auto& api = Ort::GetEpApi();
      auto ours = [&](auto device) { return api.MemoryDevice_GetVendorId(device) == VENDOR; };
      auto known = [&](auto device) {
        return ours(device) ||
               api.MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU;
      };
      return known(from) && known(to) && (ours(from) || ours(to));
    };
    CopyTensors = [](auto, const OrtValue** from, OrtValue** to, auto, size_t count) noexcept {
      return guarded([&] {
        for (size_t i = 0; i < count; ++i) {
          Ort::ConstValue source(from[i]);
          copy(Ort::UnownedValue(to[i]).GetTensorMutableRawData(), on_gpu(to[i]),
               source.GetTensorRawData(), on_gpu(from[i]), source.GetTensorSizeInBytes());
        }
      });
    };
  }
};

}  // namespace cutegemm
