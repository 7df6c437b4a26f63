// D = activation(A B^T + C + bias) on Hopper: TMA fills a ring of stages, WGMMA reads them.
#include <cutlass/arch/barrier.h>
#include <cutlass/fast_math.h>

#include "lab.cuh"

using namespace cute;
using Element = bfloat16_t;

enum class Activation { none, gelu_tanh };

constexpr int kTileM = 128, kTileN = TILE_N, kTileK = 64;
constexpr int kStages = STAGES;
constexpr int kInFlight = IN_FLIGHT;  // wgmma groups left running at the end of a step
constexpr int kThreads = 256;         // two warpgroups

using TileA = Shape<Int<kTileM>, Int<kTileK>>;
using TileB = Shape<Int<kTileN>, Int<kTileK>>;
using TileD = Shape<Int<kTileM>, Int<kTileN>>;
using Chunk = Shape<Int<kTileM>, _64>;  // the epilogue works on pieces of this shape

// Each warpgroup's instruction: 64 x N x 16, with both operands K-major in shared memory.
template <int N>
using Mma = decltype(make_tiled_mma(
    GMMA::ss_op_selector<Element, Element, float, Shape<_64, Int<N>, _16>,
                         GMMA::Major::K, GMMA::Major::K>(),
    Layout<Shape<_2, _1, _1>>{}));

// Eight rows of 128 swizzled bytes, or of 16 plain ones.
using Swizzled = GMMA::Layout_K_SW128_Atom<Element>;
using Atom = conditional_t<SWIZZLE, Swizzled, GMMA::Layout_K_INTER_Atom<Element>>;
using SmemA = decltype(tile_to_shape(Atom{}, append(TileA{}, Int<kStages>{})));
using SmemB = decltype(tile_to_shape(Atom{}, append(TileB{}, Int<kStages>{})));
using SmemD = decltype(tile_to_shape(Swizzled{}, TileD{}));
constexpr int kStageBytes = (kTileM + kTileN) * kTileK * sizeof(Element);

struct alignas(1024) Shared {  // the swizzle repeats every 1024 bytes of address
  union {
    struct {
      Element a[cosize_v<SmemA>];
      Element b[cosize_v<SmemB>];
    } ring;
    Element d[cosize_v<SmemD>];  // the output passes through the ring's memory, once it is idle
  };
  uint64_t full[kStages];
};

__device__ float gelu_tanh(float x) {
  const float half = 0.5f * x;
  return half + half * cutlass::fast_tanh(x * (0.7978846f + 0.03567741f * x * x));
}

// What becomes of the accumulators: add C and the bias, activate, and only then round.
struct Epilogue {
  const Element *c, *bias;
  int m, n;

  // `values` are this thread's 32 of the chunk at `where`. They come in pairs, side by side.
  template <class Values, class Where>
  __device__ auto operator()(Values values, Where where, int thread) const {
    auto mine = [&](auto matrix) {
      return Mma<64>{}.get_slice(thread).partition_C(local_tile(matrix, Chunk{}, where));
    };
    const auto bounds = make_shape(m, n);
    // A value is inside the matrix if its offset from the thread's first, which is a constant,
    // is less than the room left there.
    const auto [row, column] = mine(make_identity_tensor(bounds))(0);
    const auto room = make_coord(m - row, n - column);
    Tensor offsets = Mma<64>{}.get_slice(_0{}).partition_C(make_identity_tensor(Chunk{}));
    Tensor tCgC = mine(make_tensor(c, bounds, make_stride(int64_t{n}, _1{})));
    Tensor tCgBias = mine(make_tensor(bias, bounds, make_stride(_0{}, _1{})));  // one row, m times
    Tensor tCrD = make_tensor<Element>(shape(offsets));
    CUTE_UNROLL
    for (int i = 0; i < 32; i += 2) {
      float x = values(i), y = values(i + 1);
      auto add = [&](const Element* from) {
        const uint32_t pair = elem_less(offsets(i), room) ? __ldg((const uint32_t*)from) : 0;
        x += Element::bitcast(pair), y += Element::bitcast(pair >> 16);
      };
      if constexpr (HAS_C) add(&tCgC(i));
      if constexpr (HAS_BIAS) add(&tCgBias(i));
      if constexpr (Activation::ACTIVATION == Activation::gelu_tanh) {
        x = gelu_tanh(x), y = gelu_tanh(y);
      }
      reinterpret_cast<__nv_bfloat162&>(tCrD(i)) = __floats2bfloat162_rn(x, y);
    }
    return tCrD;
  }
};

template <class TmaA, class TmaB, class TmaD>
__global__ void __launch_bounds__(kThreads)
hopper_wgmma(__grid_constant__ const TmaA tma_a, __grid_constant__ const TmaB tma_b,
             __grid_constant__ const TmaD tma_d, const Epilogue epilogue, int m, int n, int k) {
  extern __shared__ Shared shared[];
  Shared& smem = shared[0];
  Tensor sA = make_tensor(make_smem_ptr(smem.ring.a), SmemA{});  // (TILE_M, TILE_K, STAGE)
  Tensor sB = make_tensor(make_smem_ptr(smem.ring.b), SmemB{});  // (TILE_N, TILE_K, STAGE)
  Tensor sD = make_tensor(make_smem_ptr(smem.d), SmemD{});       // (TILE_M, TILE_N)

  // The shuffle tells the compiler that a whole warp has the same value.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool leader = warp == 0 && elect_one_sync();
  const int tile_m = blockIdx.x, tile_n = blockIdx.y;

  // These three hold coordinates, not data: TMA makes the addresses.
  Tensor gA = local_tile(tma_a.get_tma_tensor(make_shape(m, k)), TileA{}, make_coord(tile_m, _));
  Tensor gB = local_tile(tma_b.get_tma_tensor(make_shape(n, k)), TileB{}, make_coord(tile_n, _));
  Tensor gD = local_tile(tma_d.get_tma_tensor(make_shape(m, n)), TileD{},
                         make_coord(tile_m, tile_n));
  // (TMA, STEP) and (TMA, STAGE)
  auto [tAgA, tAsA] = tma_partition(tma_a, group_modes<0, 2>(sA), group_modes<0, 2>(gA));
  auto [tBgB, tBsB] = tma_partition(tma_b, group_modes<0, 2>(sB), group_modes<0, 2>(gB));
  const int steps = size<2>(gA);

  if (leader) {
    for (int stage = 0; stage < kStages; ++stage) initialize_barrier(smem.full[stage], 1);
    cutlass::arch::fence_barrier_init();  // TMA must not count bytes on an uninitialised barrier
  }
  __syncthreads();  // nor may a thread wait on one

  auto load = [&, tAgA = tAgA, tAsA = tAsA, tBgB = tBgB, tBsB = tBsB](int step) {
    const int stage = step % kStages;
    set_barrier_transaction_bytes(smem.full[stage], kStageBytes);  // and arrive
    copy(tma_a.with(smem.full[stage]), tAgA(_, step), tAsA(_, stage));
    copy(tma_b.with(smem.full[stage]), tBgB(_, step), tBsB(_, stage));
  };
  if (leader) {
    for (int step = 0; step < kStages && step < steps; ++step) load(step);
  }

  // A warpgroup's threads all pass the same operands, so slice by its first thread.
  Mma<kTileN> mma;
  auto group_mma = mma.get_slice(warp / 4 * 128);
  Tensor tCrA = group_mma.make_fragment_A(group_mma.partition_A(sA));  // (1, 1, MMA_K, STAGE)
  Tensor tCrB = group_mma.make_fragment_B(group_mma.partition_B(sB));  // descriptors, not values
  Tensor acc = partition_fragment_C(mma, TileD{});                     // ((2, 2, N / 8), 1, 1)
  clear(acc);

  warpgroup_fence_operand(acc);  // the compiler must not move the clearing among the wgmmas
  CUTE_NO_UNROLL
  for (int step = 0; step < steps; ++step) {
    const int stage = step % kStages;
    wait_barrier(smem.full[stage], step / kStages % 2);  // do not read a stage before it lands
    warpgroup_arrive();  // wgmma must not overtake ordinary writes to acc
    gemm(mma, tCrA(_, _, _, stage), tCrB(_, _, _, stage), acc);
    warpgroup_commit_batch();
    warpgroup_wait<kInFlight>();  // this warp has finished reading step `done`
    __syncthreads();              // so have the others: TMA may overwrite its stage
    const int done = step - kInFlight;
    if (leader && done >= 0 && done + kStages < steps) load(done + kStages);
  }
  warpgroup_wait<0>();           // do not read acc while a wgmma is writing it
  warpgroup_fence_operand(acc);  // nor may the compiler move such a read above the wait

  __syncthreads();  // sD overwrites the ring, which the other warpgroup may still be reading
  auto r2s = make_tiled_copy_C(Copy_Atom<SM90_U32x4_STSM_N, Element>{}, Mma<64>{});
  auto thread_r2s = r2s.get_slice(threadIdx.x);
  Tensor tRsD = thread_r2s.partition_D(sD);  // (COPY, 1, CHUNK)
  Tensor chunks = make_tensor(acc.data(), Shape<_32, Int<kTileN / 64>>{});
  CUTE_UNROLL
  for (int chunk = 0; chunk < size<1>(chunks); ++chunk) {
    const auto where = make_coord(tile_m, tile_n * size<1>(chunks) + chunk);
    Tensor tCrD = epilogue(chunks(_, chunk), where, threadIdx.x);
    copy(r2s, thread_r2s.retile_S(tCrD)(_, 0, 0), tRsD(_, 0, chunk));
  }
  tma_store_fence();  // TMA must not read what sD held before this thread's writes
  __syncthreads();    // nor before any other thread's
  if (leader) {
    auto [tDgD, tDsD] = tma_partition(tma_d, group_modes<0, 2>(sD), group_modes<0, 2>(gD));
    copy(tma_d, tDsD, tDgD);
    tma_store_arrive();
    tma_store_wait<0>();  // the block must not give up its shared memory while TMA reads it
  }
}

template <class T>
auto row_major(T* data, int rows, int columns) {
  return make_tensor(make_gmem_ptr(data), make_shape(rows, columns),
                     make_stride(int64_t{columns}, _1{}));
}

void launch(lab::Problem<Element, Element, Element> p) {
  auto tma_a = make_tma_atom(SM90_TMA_LOAD{}, row_major(p.a, p.m, p.k), SmemA{}(_, _, 0), TileA{});
  auto tma_b = make_tma_atom(SM90_TMA_LOAD{}, row_major(p.b, p.n, p.k), SmemB{}(_, _, 0), TileB{});
  auto tma_d = make_tma_atom(SM90_TMA_STORE{}, row_major(p.out, p.m, p.n), SmemD{}, TileD{});

  auto kernel = hopper_wgmma<decltype(tma_a), decltype(tma_b), decltype(tma_d)>;
  lab::check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
  const dim3 grid(ceil_div(p.m, kTileM), ceil_div(p.n, kTileN));
  kernel<<<grid, kThreads, sizeof(Shared), p.stream>>>(
      tma_a, tma_b, tma_d, Epilogue{p.c, p.bias, p.m, p.n}, p.m, p.n, p.k);
}
LAB_EXPORT(launch)
