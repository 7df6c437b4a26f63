// Note 06: note 05's GEMM, with every tile passing through a ring of buffers in shared memory.

#include "describe.cuh"
#include "lab.cuh"

using namespace cute;
using T = bfloat16_t;

using Tiler = Shape<_128, _128, _64>;  // (M, N, K)

constexpr auto make_mma() {
  auto atom = SM80_16x8x16_F32BF16BF16F32_TN{};
  auto warps = Layout<Shape<_2, _2, _1>>{};
  // Two atoms along N for each warp: B then has the four 8×8 matrices of one ldmatrix.
  return make_tiled_mma(atom, warps, make_tile(_32{}, _32{}, _16{}));
}
using Mma = decltype(make_mma());

// Copies of one swizzled atom, 8 rows of 128 bytes, laid over a shape.
template <class Extents>
constexpr auto make_shared_layout(Extents extents) {
  auto rows = Layout<Shape<_8, _64>, Stride<_64, _1>>{};
  auto atom = composition(Swizzle<SWIZZLE, 3, 3>{}, rows);
  return tile_to_shape(atom, extents);
}
using Ring = decltype(make_shared_layout(Shape<_128, _64, Int<STAGES>>{}));  // of A, and of B
using Staging = decltype(make_shared_layout(Shape<_128, _128>{}));           // of C, then of D
constexpr int kSharedBytes = sizeof(T) * cute::max(2 * cosize_v<Ring>, cosize_v<Staging>);

// Between global and shared memory: eight threads to a row, 16 bytes each.
template <class Op>
constexpr auto make_row_copy(Op) {
  auto threads = Layout<Shape<_16, _8>, Stride<_8, _1>>{};
  auto values = Layout<Shape<_1, _8>>{};
  return make_tiled_copy(Copy_Atom<Op, T>{}, threads, values);
}
using G2S = decltype(make_row_copy(SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint128_t>{}));
using S2G = decltype(make_row_copy(UniversalCopy<uint128_t>{}));

// From shared memory to registers: the MMA says who gets what.
using LdMatrix = Copy_Atom<SM75_U32x4_LDSM_N, T>;
using S2RA = decltype(make_tiled_copy_A(LdMatrix{}, Mma{}));
using S2RB = decltype(make_tiled_copy_B(LdMatrix{}, Mma{}));

// C and the output move in pairs, which the MMA's own order already keeps together.
using CopyC = decltype(make_tiled_copy_C(Copy_Atom<UniversalCopy<uint32_t>, T>{}, Mma{}));

// For each of a thread's coordinates, whether it lies inside the matrix. Their offsets from the
// first one are constants, so comparing those with the room that is left saves registers.
template <class Coords, class Extents>
__device__ auto in_bounds(Coords coords, Extents extents) {
  auto [row, column] = coords(0);
  auto room = make_coord(get<0>(extents) - row, get<1>(extents) - column);
  Tensor offsets = make_coord_tensor(coords.layout());
  return lazy::transform(offsets, [=](auto offset) { return elem_less(offset, room); });
}

// Start one step of A or B on its way into the ring, with zeros for what lies outside.
template <class Global, class Coords, class Shared, class Extents>
__device__ void fetch(G2S g2s, Global tXgX, Coords tXcX, Shared tXsX, Extents extents, int step) {
  Tensor tXpX = in_bounds(tXcX(_, _, _, step), extents);
  copy_if(g2s, tXpX, tXgX(_, _, _, step), tXsX(_, _, _, step % STAGES));
}

__global__ void block_copy(T const* a, T const* b, T const* c, T* out, int m, int n, int k) {
  Tensor mA = make_tensor(make_gmem_ptr(a), make_shape(m, k), LayoutRight{});  // row-major
  Tensor mB = make_tensor(make_gmem_ptr(b), make_shape(n, k), LayoutRight{});
  Tensor mC = make_tensor(make_gmem_ptr(c), make_shape(m, n), LayoutRight{});
  Tensor mD = make_tensor(make_gmem_ptr(out), make_shape(m, n), LayoutRight{});

  // This block's tile of the output, and the strips of A and B that it needs.
  auto block = make_coord(int(blockIdx.x), int(blockIdx.y), _);
  Tensor gA = local_tile(mA, Tiler{}, block, Step<_1, X, _1>{});  // (128, 64, steps)
  Tensor gB = local_tile(mB, Tiler{}, block, Step<X, _1, _1>{});  // (128, 64, steps)
  Tensor gC = local_tile(mC, Tiler{}, block, Step<_1, _1, X>{});  // (128, 128)
  Tensor gD = local_tile(mD, Tiler{}, block, Step<_1, _1, X>{});

  // The same cuts of tensors whose elements are their own coordinates.
  Tensor cA = local_tile(make_identity_tensor(shape(mA)), Tiler{}, block, Step<_1, X, _1>{});
  Tensor cB = local_tile(make_identity_tensor(shape(mB)), Tiler{}, block, Step<X, _1, _1>{});
  Tensor cD = local_tile(make_identity_tensor(shape(mD)), Tiler{}, block, Step<_1, _1, X>{});

  // One allocation. It holds A and B during the loop, and C and the output after it.
  extern __shared__ __align__(128) T shared[];
  Tensor sA = make_tensor(make_smem_ptr(shared), Ring{});  // (128, 64, STAGES)
  Tensor sB = make_tensor(make_smem_ptr(shared + cosize_v<Ring>), Ring{});
  Tensor sD = make_tensor(make_smem_ptr(shared), Staging{});  // (128, 128)

  // Registers. The compiler keeps a slice of A or B only until its last use.
  Mma mma;
  Shape<_128, _64> operand;
  Tensor tCrA = make_tensor<T>(partition_shape_A(mma, operand));  // (MMA, MMA_M, MMA_K)
  Tensor tCrB = make_tensor<T>(partition_shape_B(mma, operand));  // (MMA, MMA_N, MMA_K)
  Tensor tCrC = partition_fragment_C(mma, take<0, 2>(Tiler{}));   // (MMA, MMA_M, MMA_N)
  Tensor tCrD = make_fragment_like<T>(tCrC);                      // the same elements in bf16

  // What this thread fetches, for the whole block.
  G2S g2s;
  int thread = threadIdx.x;
  ThrCopy thr_g2s = g2s.get_slice(thread);
  Tensor tAgA = thr_g2s.partition_S(gA);  // (CPY, CPY_M, CPY_K, steps)
  Tensor tAcA = thr_g2s.partition_S(cA);
  Tensor tAsA = thr_g2s.partition_D(sA);  // (CPY, CPY_M, CPY_K, STAGES)
  Tensor tBgB = thr_g2s.partition_S(gB);
  Tensor tBcB = thr_g2s.partition_S(cB);
  Tensor tBsB = thr_g2s.partition_D(sB);

  // The rows that this thread names to ldmatrix, and the registers that it gets back.
  S2RA s2r_a;
  S2RB s2r_b;
  Tensor tXsA = s2r_a.get_slice(thread).partition_S(sA);  // (CPY, CPY_M, slices, STAGES)
  Tensor tXrA = s2r_a.get_slice(thread).retile_D(tCrA);   // (CPY, CPY_M, slices)
  Tensor tXsB = s2r_b.get_slice(thread).partition_S(sB);
  Tensor tXrB = s2r_b.get_slice(thread).retile_D(tCrB);

  CUTE_UNROLL
  for (int step = 0; step < STAGES - 1; ++step) {  // a head start
    fetch(g2s, tAgA, tAcA, tAsA, shape(mA), step);
    fetch(g2s, tBgB, tBcB, tBsB, shape(mB), step);
    cp_async_fence();  // closes a group, so that a wait can tell this step from the next
  }

  clear(tCrC);
  for (int step = 0; step < size<3>(tAgA); ++step) {
    fetch(g2s, tAgA, tAcA, tAsA, shape(mA), step + STAGES - 1);
    fetch(g2s, tBgB, tBcB, tBsB, shape(mB), step + STAGES - 1);
    cp_async_fence();             // one group a step, even past the end of K: the wait counts them
    cp_async_wait<STAGES - 1>();  // do not read this step before this thread's part has landed
    __syncthreads();              // nor before every other thread's part has
    CUTE_UNROLL
    for (int part = 0; part < size<2>(tCrA); ++part) {
      copy(s2r_a, tXsA(_, _, part, step % STAGES), tXrA(_, _, part));
      copy(s2r_b, tXsB(_, _, part, step % STAGES), tXrB(_, _, part));
      gemm(mma, tCrC, tCrA(_, _, part), tCrB(_, _, part), tCrC);
    }
    __syncthreads();  // do not fetch into this buffer while another warp still reads it
  }
  cp_async_wait<0>();  // zeros from past the end of K must not land on C or the output,
  __syncthreads();     // whichever thread asked for them

  CopyC copy_c;
  ThrCopy thr_copy_c = copy_c.get_slice(thread);
  Tensor tDrD = thr_copy_c.retile_S(tCrD);  // (CPY, CPY_M, CPY_N)
  Tensor tDsD = thr_copy_c.partition_D(sD);
  Tensor tRsD = thr_g2s.partition_D(sD);  // by rows: G2S and S2G divide a tile alike
  Tensor tRpD = in_bounds(thr_g2s.partition_D(cD), shape(mD));
  if (c != nullptr) {
    copy_if(g2s, tRpD, thr_g2s.partition_S(gC), tRsD);
    cp_async_fence();    // a wait sees only closed groups
    cp_async_wait<0>();  // do not read C before this thread's part has landed
    __syncthreads();     // nor before every other thread's part has
    copy(copy_c, tDsD, tDrD);
    transform(tCrC, tCrD, tCrC, [](float sum, T term) { return sum + float(term); });
  }
  copy(tCrC, tCrD);          // rounds to bf16
  copy(copy_c, tDrD, tDsD);  // overwrites just the elements of C that this thread read
  __syncthreads();           // do not read a row before all of its owners have written it
  copy_if(S2G{}, tRpD, tRsD, thr_g2s.partition_D(gD));
}

void launch(lab::Problem<T> p) {
  auto limit = cudaFuncAttributeMaxDynamicSharedMemorySize;  // 48 KiB until it is raised
  lab::check(cudaFuncSetAttribute(block_copy, limit, kSharedBytes));
  dim3 grid(ceil_div(p.m, 128), ceil_div(p.n, 128)), threads(int(size(Mma{})));
  block_copy<<<grid, threads, kSharedBytes, p.stream>>>(p.a, p.b, p.c, p.out, p.m, p.n, p.k);
}

LAB_EXPORT(launch)
LAB_DESCRIBE(lab::Description()
                 .copy("g2s", G2S{})
                 .copy("s2r_a", S2RA{})
                 .copy("s2r_b", S2RB{})
                 .copy("copy_c", CopyC{})
                 .copy("s2g", S2G{})
                 .layout("ring", Ring{})
                 .layout("staging", Staging{}))
