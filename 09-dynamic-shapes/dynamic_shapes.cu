// D = activation(A B^T + C + bias) at any shape: the blocks of a cluster share a tile's K.
#include <cutlass/arch/barrier.h>
#include <cutlass/fast_math.h>

#include "lab.cuh"

using namespace cute;
using Element = bfloat16_t;

enum class Activation { none, gelu_tanh };

constexpr int kTileM = TILE_M, kTileN = TILE_N, kTileK = 64;
constexpr int kSplit = SPLIT;  // blocks in a cluster, each with a share of the tile's steps
constexpr int kStageBytes = (kTileM + kTileN) * kTileK * sizeof(Element);
constexpr int kStages = 192 * 1024 / kStageBytes;  // a smaller tile gets a deeper ring
constexpr int kThreads = 2 * kTileM;               // a warpgroup for every 64 rows

using TileA = Shape<Int<kTileM>, Int<kTileK>>;
using TileB = Shape<Int<kTileN>, Int<kTileK>>;
using TileD = Shape<Int<kTileM>, Int<kTileN>>;
using Run = Shape<_1, _4>;  // the epilogue works on pieces of this shape

// Each warpgroup's instruction: 64 x N x 16, with both operands K-major in shared memory.
using Mma = decltype(make_tiled_mma(
    GMMA::ss_op_selector<Element, Element, float, Shape<_64, Int<kTileN>, _16>,
                         GMMA::Major::K, GMMA::Major::K>(),
    Layout<Shape<Int<kTileM / 64>, _1, _1>>{}));

using Swizzled = GMMA::Layout_K_SW128_Atom<Element>;
using SmemA = decltype(tile_to_shape(Swizzled{}, append(TileA{}, Int<kStages>{})));
using SmemB = decltype(tile_to_shape(Swizzled{}, append(TileB{}, Int<kStages>{})));
using SmemD = Layout<TileD, Stride<Int<kTileN + 8>, _1>>;  // each row starts 8 banks further on

struct alignas(1024) Shared {  // the swizzle repeats every 1024 bytes of address
  union {
    struct {
      Element a[cosize_v<SmemA>];
      Element b[cosize_v<SmemB>];
    } ring;
    float d[cosize_v<SmemD>];  // the partial sums pass through the ring's memory, once it is idle
  };
  uint64_t full[kStages];
};

__device__ float gelu_tanh(float x) {
  const float half = 0.5f * x;
  return half + half * cutlass::fast_tanh(x * (0.7978846f + 0.03567741f * x * x));
}

// What becomes of the partial sums: add them up, add C and the bias, activate, and only then round.
struct Epilogue {
  const Element *c, *bias;
  Element* out;
  int m, n;

  __device__ void operator()(const float* partial, int tile_m, int tile_n, int rank) const {
    // The threads of the whole cluster, side by side, cover kDown rows of the tile.
    constexpr int kAcross = kTileN / 4, kDown = kSplit * kThreads / kAcross;
    constexpr int kBatch = ceil_div(8, kSplit);  // rows that a thread has in flight
    const int thread = rank * kThreads + threadIdx.x, run = thread % kAcross;
    const int rows = min(int{kTileM}, m - tile_m * kTileM);  // the rest are padding
    if (4 * run >= n - tile_n * kTileN) return;

    auto tile = [&](auto* data, auto stride) {
      Tensor matrix = make_tensor(make_gmem_ptr(data), make_shape(m, n), make_stride(stride, _1{}));
      return local_tile(matrix, TileD{}, make_coord(tile_m, tile_n));
    };
    auto mine = [&](auto tensor, int row) {
      return local_tile(tensor, Run{}, make_coord(row, run))(0, _);
    };
    CUTE_NO_UNROLL
    for (int top = thread / kAcross; top < rows; top += kBatch * kDown) {
      Tensor sums = make_tensor<float>(Shape<_4, Int<kBatch>>{});
      clear(sums);
      auto add = [&](auto tensor) {
        Tensor values = make_tensor<typename decltype(tensor)::value_type>(shape(sums));
        clear(values);
        CUTE_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if (top + i * kDown < rows) copy_aligned(mine(tensor, top + i * kDown), values(_, i));
        }
        CUTE_UNROLL
        for (int i = 0; i < size(sums); ++i) sums(i) += float(values(i));
      };
      CUTE_UNROLL
      for (int from = 0; from < kSplit; ++from) {  // always in this order, whoever finished first
        const void* theirs = kSplit > 1 ? __cluster_map_shared_rank(partial, from) : partial;
        add(make_tensor(static_cast<const float*>(theirs), SmemD{}));
      }
      if constexpr (HAS_C) add(tile(c, int64_t{n}));
      if constexpr (HAS_BIAS) add(tile(bias, _0{}));  // one row, m times
      if constexpr (Activation::ACTIVATION == Activation::gelu_tanh) transform(sums, gelu_tanh);

      Tensor rounded = make_tensor<Element>(shape(sums));
      CUTE_UNROLL
      for (int i = 0; i < size(sums); i += 2) {
        reinterpret_cast<__nv_bfloat162&>(rounded(i)) = __floats2bfloat162_rn(sums(i), sums(i + 1));
      }
      Tensor gD = tile(out, int64_t{n});
      CUTE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (top + i * kDown < rows) copy_aligned(rounded(_, i), mine(gD, top + i * kDown));
      }
    }
  }
};

template <class TmaA, class TmaB>
__global__ void __launch_bounds__(kThreads) __cluster_dims__(1, 1, kSplit)
dynamic_shapes(__grid_constant__ const TmaA tma_a, __grid_constant__ const TmaB tma_b,
               const Epilogue epilogue, int m, int n, int k) {
  extern __shared__ Shared shared[];
  Shared& smem = shared[0];
  Tensor sA = make_tensor(make_smem_ptr(smem.ring.a), SmemA{});  // (TILE_M, TILE_K, STAGE)
  Tensor sB = make_tensor(make_smem_ptr(smem.ring.b), SmemB{});  // (TILE_N, TILE_K, STAGE)
  Tensor sD = make_tensor(make_smem_ptr(smem.d), SmemD{});       // (TILE_M, TILE_N)

  // The shuffle tells the compiler that a whole warp has the same value.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool leader = warp == 0 && elect_one_sync();
  const int tile_m = blockIdx.x, tile_n = blockIdx.y, rank = blockIdx.z;

  // These two hold coordinates, not data: TMA makes the addresses.
  Tensor gA = local_tile(tma_a.get_tma_tensor(make_shape(m, k)), TileA{}, make_coord(tile_m, _));
  Tensor gB = local_tile(tma_b.get_tma_tensor(make_shape(n, k)), TileB{}, make_coord(tile_n, _));
  // (TMA, STEP) and (TMA, STAGE)
  auto [tAgA, tAsA] = tma_partition(tma_a, group_modes<0, 2>(sA), group_modes<0, 2>(gA));
  auto [tBgB, tBsB] = tma_partition(tma_b, group_modes<0, 2>(sB), group_modes<0, 2>(gB));
  // This block's share of the steps. Shares differ by at most one step, and may be empty.
  const int first = size<2>(gA) * rank / kSplit;
  const int steps = size<2>(gA) * (rank + 1) / kSplit - first;

  if (leader) {
    for (int stage = 0; stage < kStages; ++stage) initialize_barrier(smem.full[stage], 1);
    cutlass::arch::fence_barrier_init();  // TMA must not count bytes on an uninitialised barrier
  }
  __syncthreads();  // nor may a thread wait on one

  auto load = [&, tAgA = tAgA, tAsA = tAsA, tBgB = tBgB, tBsB = tBsB](int step) {
    const int stage = step % kStages;
    set_barrier_transaction_bytes(smem.full[stage], kStageBytes);  // and arrive
    copy(tma_a.with(smem.full[stage]), tAgA(_, first + step), tAsA(_, stage));
    copy(tma_b.with(smem.full[stage]), tBgB(_, first + step), tBsB(_, stage));
  };
  if (leader) {
    for (int step = 0; step < kStages && step < steps; ++step) load(step);
  }

  // A warpgroup's threads all pass the same operands, so slice by its first thread.
  Mma mma;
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
    warpgroup_wait<1>();  // this warp has finished reading step `done`
    __syncthreads();      // so have the others: TMA may overwrite its stage
    const int done = step - 1;
    if (leader && done >= 0 && done + kStages < steps) load(done + kStages);
  }
  warpgroup_wait<0>();           // do not read acc while a wgmma is writing it
  warpgroup_fence_operand(acc);  // nor may the compiler move such a read above the wait

  __syncthreads();  // sD overwrites the ring, which another warp may still be reading
  copy_aligned(acc, mma.get_slice(threadIdx.x).partition_C(sD));
  // No thread may read partial sums, its own block's or another's, before they are written.
  kSplit > 1 ? cluster_sync() : __syncthreads();
  epilogue(smem.d, tile_m, tile_n, rank);
  if constexpr (kSplit > 1) {
    __syncwarp();  // a warp's threads leave the epilogue apart, and must arrive together
    cluster_arrive_relaxed();
    cluster_wait();  // the block must not give up its shared memory while another reads it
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

  auto kernel = dynamic_shapes<decltype(tma_a), decltype(tma_b)>;
  lab::check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
  const dim3 grid(ceil_div(p.m, kTileM), ceil_div(p.n, kTileN), kSplit);
  kernel<<<grid, kThreads, sizeof(Shared), p.stream>>>(
      tma_a, tma_b, Epilogue{p.c, p.bias, p.out, p.m, p.n}, p.m, p.n, p.k);
}
LAB_EXPORT(launch)
