// Runs one match, which ONNX Runtime has made a single node.
#pragma once

#include "onnx_memory.h"

namespace cutegemm {

using Items = std::vector<uint16_t>;

inline Shape broadcast(Shape a, Shape b) {
  if (a.size() < b.size()) a.swap(b);
  for (auto i = a.rbegin(), j = b.rbegin(); j != b.rend(); ++i, ++j) {
    if (*i != *j && *i != 1 && *j != 1)
      throw std::runtime_error("cutegemm: the shapes of a product and its residual do not agree");
    if (*i == 1) *i = *j;
  }
  return a;
}

inline Items expand(const Items& items, Shape from, const Shape& to) {
  Items expanded(count(to));
  from = Shape(to.size() - from.size(), 1) + from;
  for (size_t i = 0; i < expanded.size(); ++i) {
    int64_t rest = i, offset = 0, stride = 1;
    for (size_t mode = to.size(); mode--; rest /= to[mode], stride *= from[mode])
      offset += rest % to[mode] % from[mode] * stride;
    expanded[i] = items[offset];
  }
  return expanded;
}

// Copies a constant of shape (A, B, C) as (A, C, B).
inline Items transposed(Value value, const Shape& shape) {
  const uint16_t* from = constant(value).GetTensorData<uint16_t>();
  Items items(count(shape));
  for (int64_t a = 0; a < shape[0]; ++a)
    for (int64_t b = 0; b < shape[1]; ++b)
      for (int64_t c = 0; c < shape[2]; ++c) items[(a * shape[2] + c) * shape[1] + b] = *from++;
  return items;
}

class FusedNode {
 public:
  FusedNode(const Match& match, Node fused, std::shared_ptr<Pool> pool)
      : entry(cutegemm_find(match.entry().c_str())),
        x_tail(match.x_tail),
        out_tail(match.out_tail),
        static_size(match.size),
        static_shape(match.shape.value_or(Shape{})),
        pool(pool) {
    auto inputs = fused.GetInputs();
    for (Value value : {match.x, match.residual, match.post_residual}) {
      auto is_it = [&](Value input) { return same(input, value); };
      if (value)
        positions.push_back(std::find_if(inputs.begin(), inputs.end(), is_it) - inputs.begin());
    }
    constants.push_back(transposed(match.weight, match.weight_shape));
    if (match.bias) constants.push_back(transposed(match.bias, {1, 1, out_tail.back()}));
  }

  void run(Ort::KernelContext context) {
    if (entry < 0) throw std::runtime_error("cutegemm: a session that surveys cannot run");
    OnGpu on_gpu;
    // The weights go to the GPU in the first run, so that making a session needs none.
    std::call_once(uploaded, [&] {
      std::vector<Block> blocks;
      for (auto& items : constants) blocks.push_back(upload(items.data(), items.size()));
      weights = blocks, constants = {};
    });

    std::vector<Ort::ConstValue> inputs;
    for (size_t position : positions) inputs.push_back(context.GetInput(position));
    Shape shape = static_size ? static_shape : result_shape(inputs);
    Shape lead =
        static_size ? Shape{static_size} : Shape{shape.begin(), shape.end() - out_tail.size()};
    auto out = context.GetOutput(0, shape);
    if (!count(shape)) return;

    std::vector<Block> temporaries;
    std::vector<void*> pointers{reach(inputs[0], lead + x_tail, temporaries)};
    for (auto& block : weights) pointers.push_back(block.get());
    for (size_t i = 1; i < inputs.size(); ++i)
      pointers.push_back(reach(inputs[i], shape, temporaries));
    size_t workspace = cutegemm_most_workspace(entry), bytes = 2 * count(shape);
    void* place = out.GetTensorMutableRawData();
    if (!place) throw std::runtime_error("cutegemm: the GPU has no memory for a result");
    Block staged = cutegemm::on_gpu(out) ? nullptr : allocate(pool, bytes);
    pointers.push_back(staged ? staged.get() : place);
    pointers.push_back(temporaries.emplace_back(allocate(pool, workspace)).get());
    check(cutegemm_call_in_parts(entry, count(lead), pointers.data(), workspace, nullptr));
    if (staged) copy(place, false, staged.get(), true, bytes);
  }

 private:
  int entry;
  Shape x_tail, out_tail;
  int64_t static_size;
  Shape static_shape;
  std::shared_ptr<Pool> pool;
  std::vector<size_t> positions;  // of x and the residuals among the node's inputs
  std::vector<Items> constants;
  std::vector<Block> weights;
  std::once_flag uploaded;

  Shape result_shape(const std::vector<Ort::ConstValue>& inputs) const {
    Shape shape = inputs[0].GetTensorTypeAndShapeInfo().GetShape();
    if (shape.size() < x_tail.size() || !std::equal(x_tail.rbegin(), x_tail.rend(), shape.rbegin()))
      throw std::runtime_error("cutegemm: the shapes of an input and its weight do not agree");
    shape.resize(shape.size() - x_tail.size());
    shape = shape + out_tail;
    for (size_t i = 1; i < inputs.size(); ++i)
      shape = broadcast(shape, inputs[i].GetTensorTypeAndShapeInfo().GetShape());
    return shape;
  }

  Block upload(const void* items, size_t length) const {
    Block block = allocate(pool, 2 * length);
    copy(block.get(), true, items, false, 2 * length);
    return block;
  }

  // Returns an input's address on the GPU. Another provider may have left it in host memory.
  void* reach(Ort::ConstValue input, const Shape& shape, std::vector<Block>& temporaries) const {
    const void* data = input.GetTensorRawData();
    Shape own = input.GetTensorTypeAndShapeInfo().GetShape();
    if (count(own) == count(shape)) {
      if (on_gpu(input)) return const_cast<void*>(data);
      return temporaries.emplace_back(upload(data, count(own))).get();
    }
    if (static_size) throw std::runtime_error("cutegemm: an input has not its declared shape");
    Items items(count(own));  // a broadcast that the graph's shapes did not show, which is rare
    if (on_gpu(input))
      copy(items.data(), false, data, true, 2 * items.size());
    else
      std::copy_n(static_cast<const uint16_t*>(data), items.size(), items.begin());
    return temporaries.emplace_back(upload(expand(items, own, shape).data(), count(shape))).get();
  }
};

}  // namespace cutegemm
