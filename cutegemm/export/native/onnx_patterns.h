// Finds, in ONNX Runtime's graph, a product and the nodes after it that its epilogue can take.
#pragma once

#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace cutegemm {

using Node = Ort::ConstNode;
using Value = Ort::ConstValueInfo;
using Shape = std::vector<int64_t>;  // with -1 for a size that is not known

constexpr auto FLOAT16 = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16;
constexpr auto BFLOAT16 = ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16;
constexpr auto CHANNELS_LAST = "com.ms.internal.nhwc";  // the domain of a Conv that ORT has turned

inline int64_t count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

inline Shape operator+(Shape a, const Shape& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

inline std::optional<Shape> shape_of(Value value) {
  auto info = value.TypeInfo().GetTensorTypeAndShapeInfo();
  return info.HasShape() ? std::optional(info.GetShape()) : std::nullopt;
}

inline bool is_static(const std::optional<Shape>& shape) {
  return shape && std::all_of(shape->begin(), shape->end(), [](int64_t size) { return size > 0; });
}

inline bool is_constant(Value value) { return value && value.IsConstantInitializer(); }
inline bool same(Value a, Value b) { return a && b && a.GetName() == b.GetName(); }
inline Value result(Node node) { return node.GetOutputs()[0]; }

inline Ort::ConstValue constant(Value value) {
  Ort::ConstValue tensor;
  Ort::ThrowOnError(value.GetInitializer(tensor));
  return tensor;
}

inline bool is(Node node, const char* type, const char* domain = "") {
  return node && node.GetOperatorType() == type && node.GetDomain() == domain;
}

template <class T>
T attribute(Node node, const char* name, T value) {
  Ort::ConstOpAttr found;
  if (!node.GetAttributeByName(name, found).IsOK() || !found) return value;
  if constexpr (std::is_same_v<T, Shape>)
    Ort::ThrowOnError(found.GetValueArray(value));
  else
    Ort::ThrowOnError(found.GetValue(value));
  return value;
}

// One product with its epilogue. x is (..., x_tail) and the product (..., out_tail). The leading
// dimensions together are the entry's size: the rows, or a convolution's batch.
struct Match {
  std::vector<Node> nodes;
  Value x, weight, bias, residual, post_residual, out;
  std::string words, activation;  // in the language of operators.py
  Shape x_tail, out_tail;
  Shape weight_shape;          // (A, B, C), which the kernel reads as (A, C, B)
  std::optional<Shape> shape;  // of `out`, as far as it is known
  int64_t size = 0;            // if it is the same in every run
  bool is_conv = false, channels_first = false;

  std::string entry() const {
    return words + (bias ? " bias" : "") + (residual ? " residual" : "") +
           (activation.empty() ? "" : " activation=" + activation) +
           (post_residual ? " post_residual" : "") + "@" + std::to_string(size);
  }
};

class Matcher {
 public:
  explicit Matcher(const std::vector<Node>& nodes) {
    for (Node node : nodes)
      for (Value output : node.GetOutputs())
        if (output) producers[output.GetName()] = node;
  }

  // Nodes must come in topological order, and `claim` keeps a match's from the later ones.
  std::optional<Match> match(Node node) {
    m = {};
    bool conv = is(node, "Conv") || is(node, "Conv", CHANNELS_LAST);
    if (!conv && !is(node, "MatMul") && !is(node, "Gemm")) return {};
    auto inputs = node.GetInputs();
    m.nodes = {node}, m.x = inputs[0], m.weight = inputs[1], m.out = result(node);
    if (inputs.size() > 2) m.bias = inputs[2];
    if (is_constant(m.x) || !is_constant(m.weight)) return {};
    auto weight = constant(m.weight).GetTensorTypeAndShapeInfo();
    type = weight.GetElementType();
    if ((type != FLOAT16 && type != BFLOAT16) || !is_static(weight.GetShape())) return {};
    if (!(conv ? begin_conv(node, weight.GetShape()) : begin_linear(node, weight.GetShape())))
      return {};
    m.words += type == FLOAT16 ? " dtype=fp16" : " dtype=bf16";
    while (take_reshape() || take_addend() || take_activation()) {
    }
    return m;
  }

  void claim(const Match& match) {
    for (Node node : match.nodes) claimed.insert(node.GetId());
  }

 private:
  Match m;
  ONNXTensorElementDataType type;
  std::set<size_t> claimed;
  std::map<std::string, Node> producers;  // ORT's own query warns of a graph's inputs

  bool begin_linear(Node node, Shape weight) {
    if (weight.size() != 2 || attribute<int64_t>(node, "transA", 0)) return false;
    if (attribute(node, "alpha", 1.f) != 1 || (m.bias && attribute(node, "beta", 1.f) != 1))
      return false;
    bool k_major = attribute<int64_t>(node, "transB", 0);
    int64_t n = weight[!k_major], k = weight[k_major];
    if (k % 8 || n == 1) return false;  // TMA could not address x, or a residual might widen it
    m.words = "linear n=" + std::to_string(n) + " k=" + std::to_string(k);
    m.x_tail = {k}, m.out_tail = {n}, m.weight_shape = k_major ? Shape{n, 1, k} : Shape{1, k, n};
    if ((m.shape = shape_of(m.x)) && m.shape->empty()) return false;
    if (m.shape) m.shape->back() = n;
    if (is_static(m.shape)) m.size = count(*m.shape) / n;
    if (m.bias && !is_row(m.bias)) {  // Gemm's C
      if (!is_tile(m.bias)) return false;
      m.residual = std::exchange(m.bias, Value{});
    }
    // With static shapes ORT itself turns a MatMul and an Add into a Gemm between two Reshapes.
    Node before = producers[m.x.GetName()];
    if (m.size && is_view(before) && sole_user(m.x) && !is_constant(before.GetInputs()[0]))
      m.nodes.push_back(before), m.x = before.GetInputs()[0];
    return true;
  }

  bool begin_conv(Node node, Shape weight) {
    auto x = shape_of(m.x);
    size_t rank = weight.size() - 2;
    if (rank < 1 || rank > 2 || !x || x->size() != weight.size()) return false;
    m.is_conv = true, m.channels_first = is(node, "Conv");
    if (m.channels_first) std::rotate(x->begin() + 1, x->begin() + 2, x->end());
    m.x_tail = {x->begin() + 1, x->end()};
    Shape kernel{weight.begin() + 2, weight.end()}, pads = attribute(node, "pads", Shape(2 * rank));
    Shape stride = attribute(node, "strides", Shape(rank, 1));
    Shape dilation = attribute(node, "dilations", Shape(rank, 1));
    Shape padding{pads.begin(), pads.begin() + pads.size() / 2};
    auto automatic = attribute<std::string>(node, "auto_pad", "NOTSET");
    if (!is_static(m.x_tail) || m.x_tail.back() != weight[1] || weight[0] % 8) return false;
    if (padding + padding != pads || (automatic != "NOTSET" && automatic != "VALID")) return false;
    if (padding.size() != rank || stride.size() != rank || dilation.size() != rank) return false;
    if (!is_static(stride) || (m.bias && !is_constant(m.bias))) return false;
    for (size_t i = 0; i < rank; ++i) {
      int64_t room = m.x_tail[i] + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1;
      if (room < 0 || padding[i] < 0) return false;
      m.out_tail.push_back(room / stride[i] + 1);
    }
    m.out_tail.push_back(weight[0]);
    auto pair = [&](const char* name, const Shape& sizes, int first) {  // conv1d is one row high
      return name + std::to_string(rank == 2 ? sizes[0] : first) + "x" +
             std::to_string(sizes[rank - 1]);
    };
    m.words = "conv2d in_channels=" + std::to_string(weight[1]) +
              " out_channels=" + std::to_string(weight[0]) + pair(" image=", m.x_tail, 1) +
              pair(" kernel=", kernel, 1) + pair(" stride=", stride, 1) +
              pair(" padding=", padding, 0) + pair(" dilation=", dilation, 1);
    m.weight_shape = {weight[0], weight[1], count(kernel)};
    m.size = std::max<int64_t>(x->front(), 0), m.shape = Shape{x->front()} + m.out_tail;
    if (m.channels_first) std::rotate(m.shape->begin() + 1, m.shape->end() - 1, m.shape->end());
    return true;
  }

  // The nodes that read a value, or none if anything else needs it too.
  std::vector<Node> users(Value value) const {
    std::vector<Node> found;
    if (value.IsGraphOutput()) return {};
    for (auto use : value.GetConsumers()) {
      if (!use.node || claimed.count(use.node.GetId())) return {};
      found.push_back(use.node);
    }
    return found;
  }

  Node sole_user(Value value) const {
    auto found = users(value);
    return found.size() == 1 ? found[0] : Node{};
  }

  // If `node` is an Add or a Mul of `value`, its other operand.
  static Value partner(Node node, const char* type, Value value) {
    if (!is(node, type)) return {};
    auto inputs = node.GetInputs();
    return same(inputs[0], value) ? inputs[1] : same(inputs[1], value) ? inputs[0] : Value{};
  }

  // Whether a value is a number, rounded to the graph's type.
  bool equals(Value value, float number) const {
    if (!is_constant(value)) return false;
    auto tensor = constant(value);
    auto shape = tensor.GetTensorTypeAndShapeInfo().GetShape();
    if (shape.size() > 1 || count(shape) != 1) return false;
    uint16_t bits = type == FLOAT16 ? Ort::Float16_t(number).val : Ort::BFloat16_t(number).val;
    return *tensor.GetTensorData<uint16_t>() == bits;
  }

  bool is_view(Node node) const {
    return is(node, "Reshape") && !claimed.count(node.GetId()) && node.GetInputs().size() == 2 &&
           is_constant(node.GetInputs()[1]);
  }

  bool is_row(Value value) const {
    if (m.is_conv || !is_constant(value)) return false;
    auto shape = constant(value).GetTensorTypeAndShapeInfo().GetShape();
    return !shape.empty() && shape.size() <= (m.shape ? m.shape->size() : 1) &&
           shape.back() == m.out_tail[0] && count(shape) == shape.back();
  }

  // Whether a value may have the product's shape. If it turns out not to, the node broadcasts.
  bool is_tile(Value value) const {
    if (is_constant(value)) return false;
    auto shape = shape_of(value);
    if (m.size) return shape == m.shape;
    if (!shape || !m.shape) return !m.is_conv;
    auto may_agree = [&](int64_t a, int64_t b) {
      return a == b || (!m.is_conv && std::min(a, b) < 0 && std::max(a, b) != 1);
    };
    return std::equal(shape->begin(), shape->end(), m.shape->begin(), m.shape->end(), may_agree);
  }

  bool take(std::initializer_list<Node> nodes) {
    m.nodes.insert(m.nodes.end(), nodes);
    m.out = result(m.nodes.back());
    return true;
  }

  bool take_reshape() {
    Node node = sole_user(m.out);
    if (!m.size || m.is_conv || !is_view(node)) return false;
    auto shape = shape_of(result(node));
    if (!is_static(shape) || shape->empty() || shape->back() != m.out_tail[0]) return false;
    m.shape = shape;
    return take({node});
  }

  bool take_addend() {
    Node node = sole_user(m.out);
    Value addend = partner(node, "Add", m.out);
    bool late = !m.activation.empty();
    if (!addend || (late && m.is_conv)) return false;
    Value& tile = late ? m.post_residual : m.residual;
    if (!late && !m.bias && is_row(addend))
      m.bias = addend;
    else if (!tile && is_tile(addend))
      tile = addend;
    else
      return false;
    return take({node});
  }

  bool take_activation() {
    if (!m.activation.empty()) return false;
    auto next = users(m.out);
    if (next.size() == 2) return take_spelled_out(next[0]) || take_spelled_out(next[1]);
    if (next.size() != 1 || next[0].GetInputs().size() != 1) return false;
    Node node = next[0];
    if (is(node, "Relu")) m.activation = "relu";
    if (is(node, "FastGelu", "com.microsoft")) m.activation = "gelu_tanh";
    if (is(node, "Gelu") || is(node, "Gelu", "com.microsoft"))
      m.activation =
          attribute<std::string>(node, "approximate", "") == "tanh" ? "gelu_tanh" : "gelu";
    return !m.activation.empty() && take({node});
  }

  // x * sigmoid(x), or the product of x, 0.5 and 1 + erf(x / sqrt(2)) in any order.
  bool take_spelled_out(Node first) {
    Value x = m.out;
    Node second = sole_user(result(first));
    if (is(first, "Sigmoid") && same(partner(second, "Mul", result(first)), x))
      return m.activation = "silu", take({first, second});

    bool divides = is(first, "Div") && equals(first.GetInputs()[1], std::sqrt(2.f));
    if (!(divides || equals(partner(first, "Mul", x), std::sqrt(.5f))) || !is(second, "Erf"))
      return false;
    Node plus = sole_user(result(second));
    if (!equals(partner(plus, "Add", result(second)), 1)) return false;
    Node times = sole_user(result(plus));
    Value factor = partner(times, "Mul", result(plus));
    if (!factor) return false;
    Node before = producers[factor.GetName()], after = sole_user(result(times));
    Value last = partner(after, "Mul", result(times));
    if ((same(factor, x) && equals(last, .5f)) || (equals(factor, .5f) && same(last, x)))
      return m.activation = "gelu", take({first, second, plus, times, after});
    if (equals(partner(before, "Mul", x), .5f) && sole_user(factor))
      return m.activation = "gelu", take({first, second, plus, before, times});
    return false;
  }
};

}  // namespace cutegemm
