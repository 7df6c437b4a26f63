// Note 02: one MMA again, with a type each for A, B and the output, and sums in float.
// bf16 uses one of CuTe's atoms. e4m3 × e5m2 uses one written here.

#include "lab.cuh"

using namespace cute;

// The first half of an atom is the instruction, on plain registers.
struct Fp8Op {
  using DRegisters = float[4];
  using ARegisters = uint32_t[4];  // four FP8 values in each
  using BRegisters = uint32_t[2];
  using CRegisters = float[4];

  __device__ static void fma(float& d0, float& d1, float& d2, float& d3,
                             uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3,
                             uint32_t b0, uint32_t b1,
                             float c0, float c1, float c2, float c3) {
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e5m2.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"
        : "=f"(d0), "=f"(d1), "=f"(d2), "=f"(d3)
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "f"(c0), "f"(c1), "f"(c2), "f"(c3));
  }
};

// The second half says what the registers mean: (thread, value) -> column-major index in the tile.
template <>
struct cute::MMA_Traits<Fp8Op> {
  using ValTypeD = float;
  using ValTypeA = float_e4m3_t;
  using ValTypeB = float_e5m2_t;
  using ValTypeC = float;

  using Shape_MNK = Shape<_16, _8, _32>;
  using ThrID = Layout<_32>;  // one warp
  using ALayout = Layout<Shape<Shape<_4, _8>, Shape<_4, _2, _2>>,
                         Stride<Stride<_64, _1>, Stride<_16, _8, _256>>>;
  using BLayout = Layout<Shape<Shape<_4, _8>, Shape<_4, _2>>,
                         Stride<Stride<_32, _1>, Stride<_8, _128>>>;
  using CLayout = Layout<Shape<Shape<_4, _8>, Shape<_2, _2>>,
                         Stride<Stride<_32, _1>, Stride<_16, _8>>>;
};

using A = TYPE_A;
using B = TYPE_B;
using Out = TYPE_OUT;
using Op = std::conditional_t<sizeof(A) == 1, Fp8Op, SM80_16x8x8_F32BF16BF16F32_TN>;
using Mma = decltype(make_tiled_mma(Op{}));

__global__ void mixed_precision_gemm(A const* a, B const* b, Out const* c, Out* out) {
  Mma mma;
  auto [m, n, k] = Mma::AtomShape_MNK{};
  Tensor gA = make_tensor(make_gmem_ptr(a), make_shape(m, k), LayoutRight{});  // row-major
  Tensor gB = make_tensor(make_gmem_ptr(b), make_shape(n, k), LayoutRight{});
  Tensor gC = make_tensor(make_gmem_ptr(c), make_shape(m, n), LayoutRight{});
  Tensor gD = make_tensor(make_gmem_ptr(out), make_shape(m, n), LayoutRight{});

  ThrMMA thr_mma = mma.get_slice(threadIdx.x);
  Tensor tCgA = thr_mma.partition_A(gA);  // (MMA, MMA_M, MMA_K)
  Tensor tCgB = thr_mma.partition_B(gB);  // (MMA, MMA_N, MMA_K)
  Tensor tCgC = thr_mma.partition_C(gC);  // (MMA, MMA_M, MMA_N)
  Tensor tCgD = thr_mma.partition_C(gD);

  Tensor tCrA = thr_mma.make_fragment_A(tCgA);
  Tensor tCrB = thr_mma.make_fragment_B(tCgB);
  Tensor tCrC = thr_mma.make_fragment_C(tCgC);  // float: the atom decides, not gC
  Tensor tCrD = make_tensor_like<Out>(tCrC);    // the same four values, in the output's type

  copy(tCgA, tCrA);
  copy(tCgB, tCrB);
  if constexpr (HAS_C) {
    copy(tCgC, tCrD);
    transform(tCrD, tCrC, [](Out x) { return float(x); });  // widening is exact
  } else {
    clear(tCrC);
  }
  gemm(mma, tCrC, tCrA, tCrB, tCrC);
  transform(tCrC, tCrD, [](float x) { return Out(x); });  // round once, to nearest
  copy(tCrD, tCgD);
}

void launch(lab::Problem<A, B, Out> p) {
  mixed_precision_gemm<<<1, 32, 0, p.stream>>>(p.a, p.b, p.c, p.out);
}

LAB_EXPORT(launch)
