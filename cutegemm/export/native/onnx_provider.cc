// The plug-in execution provider: what ONNX Runtime loads, and asks which nodes it takes.
#include <fstream>

#include "onnx_node.h"

namespace cutegemm {

constexpr auto NAME = "cutegemm";

struct Computation : OrtNodeComputeInfo {
  FusedNode node;

  Computation(const Match& match, Node fused, std::shared_ptr<Pool> pool)
      : OrtNodeComputeInfo{}, node(match, fused, pool) {
    ort_version_supported = ORT_API_VERSION;
    CreateState = [](auto, auto, void** state) -> OrtStatus* { return *state = nullptr, nullptr; };
    ReleaseState = [](auto, auto) {};
    Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
      return guarded(
          [&] { static_cast<Computation*>(self)->node.run(Ort::KernelContext(context)); });
    };
  }
};

struct Provider : OrtEp {
  // With this option it takes every match, and lists the entries in a file. provider.py reads that.
  std::string survey;
  std::shared_ptr<Pool> pool = std::make_shared<Pool>();

  explicit Provider(Ort::ConstSessionOptions options) : OrtEp{} {
    if (options.HasConfigEntry("ep.cutegemm.survey"))
      survey = options.GetConfigEntry("ep.cutegemm.survey");
    ort_version_supported = ORT_API_VERSION;
    GetName = [](auto) noexcept { return NAME; };
    GetPreferredDataLayout = [](auto, OrtEpDataLayout* layout) noexcept -> OrtStatus* {
      return *layout = OrtEpDataLayout_NHWC, nullptr;
    };
    GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* info) noexcept {
      return guarded([&] { static_cast<Provider*>(self)->choose(Ort::ConstGraph(graph), info); });
    };
    Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** fused, size_t count,
                 OrtNodeComputeInfo** computations, OrtNode**) noexcept {
      return guarded([&] {
        for (size_t i = 0; i < count; ++i)
          computations[i] =
              static_cast<Provider*>(self)->compile(Ort::ConstGraph(graphs[i]), Node(fused[i]));
      });
    };
    ReleaseNodeComputeInfos = [](auto, OrtNodeComputeInfo** computations, size_t count) noexcept {
      for (size_t i = 0; i < count; ++i) delete static_cast<Computation*>(computations[i]);
    };
  }

  // ORT asks twice. In between it turns the convolutions that were taken to channels last.
  void choose(Ort::ConstGraph graph, OrtEpGraphSupportInfo* info) {
    auto all = graph.GetNodes();
    Matcher matcher(all);
    for (Node node : all) {
      auto match = matcher.match(node);
      if (!match || (survey.empty() && cutegemm_find(match->entry().c_str()) < 0)) continue;
      note("asked", *match);
      matcher.claim(*match);
      std::vector<const OrtNode*> nodes(match->nodes.begin(), match->nodes.end());
      OrtNodeFusionOptions options{ORT_API_VERSION, /* drop_constant_initializers */ true};
      Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(info, nodes.data(),
                                                                          nodes.size(), &options));
    }
  }

  Computation* compile(Ort::ConstGraph graph, Node fused) {
    auto nodes = graph.GetNodes();
    for (Node node : nodes) {
      auto match = Matcher(nodes).match(node);
      if (!match || match->nodes.size() != nodes.size() || match->channels_first) continue;
      note("taken", *match);
      return new Computation(*match, fused, pool);
    }
    throw std::runtime_error("cutegemm: ONNX Runtime has changed the nodes of " + fused.GetName());
  }

  void note(const char* stage, const Match& match) const {
    if (!survey.empty())
      std::ofstream(survey, std::ios::app) << stage << '@' << match.entry() << '\n';
  }
};

struct Factory : OrtEpFactory {
  Ort::MemoryInfo memory{NAME, OrtMemoryInfoDeviceType_GPU, VENDOR, 0, OrtDeviceMemoryType_DEFAULT,
                         0,    OrtDeviceAllocator};

  Factory() : OrtEpFactory{} {
    ort_version_supported = ORT_API_VERSION;
    GetName = GetVendor = [](auto) noexcept { return NAME; };
    GetVendorId = [](auto) noexcept { return VENDOR; };
    GetVersion = [](auto) noexcept { return "1.0.0"; };
    IsStreamAware = [](auto) noexcept { return false; };
    // ORT does not find a GPU in every container, so the provider is listed under the CPU.
    GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* hardware,
                             size_t count, OrtEpDevice** devices, size_t, size_t* found) noexcept {
      return guarded([&] {
        auto& api = Ort::GetEpApi();
        *found = 0;
        for (size_t i = 0; i < count && !*found; ++i) {
          if (Ort::ConstHardwareDevice(hardware[i]).Type() != OrtHardwareDeviceType_CPU) continue;
          Ort::ThrowOnError(api.CreateEpDevice(self, hardware[i], nullptr, nullptr, devices));
          *found = 1;
          Ort::ThrowOnError(
              api.EpDevice_AddAllocatorInfo(*devices, static_cast<Factory*>(self)->memory));
        }
      });
    };
    CreateEp = [](auto, auto, auto, size_t, const OrtSessionOptions* options, auto,
                  OrtEp** made) noexcept {
      return guarded([&] { *made = new Provider(Ort::ConstSessionOptions(options)); });
    };
    ReleaseEp = [](auto, OrtEp* provider) noexcept { delete static_cast<Provider*>(provider); };
    CreateAllocator = [](OrtEpFactory* self, auto, auto, OrtAllocator** made) noexcept {
      return guarded([&] { *made = new Allocator(static_cast<Factory*>(self)->memory); });
    };
    ReleaseAllocator = [](auto, OrtAllocator* made) noexcept {
      delete static_cast<Allocator*>(made);
    };
    CreateDataTransfer = [](auto, OrtDataTransferImpl** made) noexcept {
      return guarded([&] { *made = new Transfer; });
    };
  }
};

}  // namespace cutegemm

#pragma GCC visibility push(default)

extern "C" OrtStatus* CreateEpFactories(const char*, const OrtApiBase* base, const OrtLogger*,
                                        OrtEpFactory** factories, size_t, size_t* count) {
  const OrtApi* api = base->GetApi(ORT_API_VERSION);
  if (!api)
    return base->GetApi(1)->CreateStatus(ORT_EP_FAIL,
                                         "cutegemm's provider was built with the "
                                         "headers of a newer ONNX Runtime");
  Ort::InitApi(api);
  return cutegemm::guarded([&] { factories[0] = new cutegemm::Factory, *count = 1; });
}

extern "C" OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete static_cast<cutegemm::Factory*>(factory);
  return nullptr;
}
