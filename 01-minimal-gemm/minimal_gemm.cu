// Note 01: out = a @ b.T (+ c) at 16×8×8 in fp16, with one warp and one tensor-core instruction.

#include "lab.cuh"

using namespace cute;

// mma.sync.m16n8k8. The four types are those of D, A, B and C in D = A B + C.
using Mma = decltype(make_tiled_mma(SM80_16x8x8_F16F16F16F16_TN{}));

__global__ void minimal_gemm(half_t const* a, half_t const* b, half_t const* c, half_t* out) {
  // A tensor is a pointer and a layout. The g says that these lie in global memory.
  Tensor gA = make_tensor(make_gmem_ptr(a), Layout<Shape<_16, _8>, Stride<_8, _1>>{});    // (M, K)
  Tensor gB = make_tensor(make_gmem_ptr(b), Layout<Shape<_8, _8>, Stride<_8, _1>>{});     // (N, K)
  Tensor gC = make_tensor(make_gmem_ptr(c), Layout<Shape<_16, _8>, Stride<_8, _1>>{});    // (M, N)
  Tensor gD = make_tensor(make_gmem_ptr(out), Layout<Shape<_16, _8>, Stride<_8, _1>>{});  // (M, N)

  // The elements that the instruction expects from this thread. Views: nothing moves yet.
  Mma mma;
  ThrMMA thr_mma = mma.get_slice(threadIdx.x);
  Tensor tCgA = thr_mma.partition_A(gA);  // (MMA, MMA_M, MMA_K) = ((2, 2), 1, 1)
  Tensor tCgB = thr_mma.partition_B(gB);  // (MMA, MMA_N, MMA_K) = (2, 1, 1)
  Tensor tCgC = thr_mma.partition_C(gC);  // (MMA, MMA_M, MMA_N) = ((2, 2), 1, 1)
  Tensor tCgD = thr_mma.partition_C(gD);

  // Registers of the same shapes: the fragments.
  Tensor tCrA = thr_mma.make_fragment_A(tCgA);
  Tensor tCrB = thr_mma.make_fragment_B(tCgB);
  Tensor tCrC = thr_mma.make_fragment_C(tCgC);

  copy(tCgA, tCrA);
  copy(tCgB, tCrB);
  if constexpr (HAS_C) {
    copy(tCgC, tCrC);
  } else {
    clear(tCrC);
  }
  gemm(mma, tCrC, tCrA, tCrB, tCrC);  // all 32 threads issue it together
  copy(tCrC, tCgD);
}

void launch(lab::Problem<half_t> p) {
  minimal_gemm<<<1, 32, 0, p.stream>>>(p.a, p.b, p.c, p.out);
}

LAB_EXPORT(launch)
