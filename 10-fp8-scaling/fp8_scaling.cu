// D = activation(A B^T + C + bias) on Hopper, where A and B are FP8 values with float32 scales.
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cutlass/fast_math.h>

#include "lab.cuh"

using namespace cute;
using Element = bfloat16_t;  // of C, the bias and D
using ElementA = TYPE_A;     // e4m3 or e5m2
using ElementB = TYPE_B;

enum class Activation { none, gelu_tanh };
enum class Recipe { tensor, row, block };

constexpr Recipe kRecipe = Recipe::RECIPE;
constexpr bool kPromote = PROMOTE;
constexpr bool kStaged = STAGED && kRecipe == Recipe::block;  // the ring carries the scales
constexpr int kBlock = 128;  // a block's extent along K and, in B, along N

// Cooperating consumers take 64 rows each of one tile. In ping-pong each has a tile to itself.
constexpr bool kPingPong = PINGPONG;
constexpr int kTileM = 128, kTileN = kPingPong ? 128 : 256, kTileK = kBlock;
constexpr int kPartM = kPingPong ? 128 : 64;
constexpr int kStages = STAGES ? STAGES : kPingPong ? 6 - kStaged : 4;  // by default, all that fit
constexpr int kCluster = CLUSTER;  // blocks, one above the other, that share their tiles of B
constexpr int kBand = BAND;        // a band of the tile order is this many clusters high
constexpr int kThreads = 384;      // three warpgroups

using TileA = Shape<Int<kTileM>, Int<kTileK>>;
using TileB = Shape<Int<kTileN>, Int<kTileK>>;
using PartA = Shape<Int<kPartM>, Int<kTileK>>;
using PartD = Shape<Int<kPartM>, Int<kTileN>>;
using Chunk = Shape<_64, _64>;  // the output leaves in pieces of this shape

// One warpgroup's instruction: 64 x N x 32. FP8 operands can only be K-major.
template <int N>
using Mma = decltype(make_tiled_mma(
    GMMA::ss_op_selector<ElementA, ElementB, float, Shape<_64, Int<N>, _32>,
                         GMMA::Major::K, GMMA::Major::K>()));

template <class T>
using Swizzled = GMMA::Layout_K_SW128_Atom<T>;
using SmemA = decltype(tile_to_shape(Swizzled<ElementA>{}, append(TileA{}, Int<kStages>{})));
using SmemB = decltype(tile_to_shape(Swizzled<ElementB>{}, append(TileB{}, Int<kStages>{})));
using SmemD = decltype(tile_to_shape(Swizzled<Element>{}, append(Chunk{}, _2{})));
constexpr int kStageBytes = (kTileM + kTileN) * kTileK;

struct alignas(1024) Shared {  // the swizzle repeats every 1024 bytes of address
  ElementA a[cosize_v<SmemA>];
  ElementB b[cosize_v<SmemB>];
  Element d[2][cosize_v<SmemD>];  // the ring is never idle, so each consumer has two chunks here
  float scales[kStaged ? kStages : 1][kTileM + kTileN / kBlock];  // A's, then B's
  uint64_t full[kStages];
  uint64_t empty[kStages];
  uint64_t turn;  // ping-pong only: phase i ends with the main loop of the block's tile i
};

// Which tiles are this block's. Clusters take turns along a path that sweeps the output band by
// band, a column at a time, so that the tiles in progress share rows of A and B in L2.
struct Schedule {
  int rows, columns;  // of the output, in clusters

  __host__ __device__ Schedule(int m, int n)
      : rows(ceil_div(m, kCluster * kTileM)), columns(ceil_div(n, Int<kTileN>{})) {}

  __device__ int count() const {
    return ceil_div(rows * columns - int(blockIdx.x / kCluster), int(gridDim.x / kCluster));
  }

  __device__ auto tile(int i) const {
    const int place = (blockIdx.x + i * gridDim.x) / kCluster;
    const int top = place / (kBand * columns) * kBand, within = place % (kBand * columns);
    const int height = min(int{kBand}, rows - top);
    return make_coord((top + within % height) * kCluster + int(blockIdx.x % kCluster),
                      within / height);
  }
};

// A recipe is two layouts, (M, STEP) and (N, STEP). A stride of 0 shares a scale.
__device__ auto scale_layouts(int m, int n, int steps) {
  if constexpr (kRecipe == Recipe::block) {
    const auto blocks = make_shape(Int<kBlock>{}, ceil_div(n, Int<kBlock>{}));
    return make_tuple(make_layout(make_shape(m, steps), make_stride(_1{}, m)),
                      make_layout(make_shape(blocks, steps),
                                  make_stride(make_stride(_0{}, steps), _1{})));
  } else {
    using Strides = Stride<Int<kRecipe == Recipe::row>, _0>;
    return make_tuple(make_layout(make_shape(m, steps), Strides{}),
                      make_layout(make_shape(n, steps), Strides{}));
  }
}

// The scales of a row of A or of B. Past an edge, whose results are dropped, any scale will do,
// so long as it is read from inside the array.
struct Scales {
  const float *a, *b;
  int m, n, steps;

  __device__ const float* of_a(int row, int step) const {
    return a + get<0>(scale_layouts(m, n, steps))(min(row, m - 1), step);
  }

  __device__ const float* of_b(int row, int step) const {
    return b + get<1>(scale_layouts(m, n, steps))(min(row, n - 1), step);
  }

  __device__ float product(int row, int column, int step) const {
    return __ldg(of_a(row, step)) * __ldg(of_b(column, step));
  }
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

// One thread keeps the ring full, tile after tile.
template <class TmaA, class TmaB>
__device__ void produce(Shared& smem, const TmaA& tma_a, const TmaB& tma_b, int m, int n, int k) {
  Tensor sA = make_tensor(make_smem_ptr(smem.a), SmemA{});  // (TILE_M, TILE_K, STAGE)
  Tensor sB = make_tensor(make_smem_ptr(smem.b), SmemB{});  // (TILE_N, TILE_K, STAGE)
  Tensor gA = local_tile(tma_a.get_tma_tensor(make_shape(m, k)), TileA{}, make_coord(_, _));
  Tensor gB = local_tile(tma_b.get_tma_tensor(make_shape(n, k)), TileB{}, make_coord(_, _));
  // (TMA, TILE, STEP) and (TMA, STAGE). Each block fetches a share of B, for the whole cluster.
  auto [tAgA, tAsA] = tma_partition(tma_a, group_modes<0, 2>(sA), group_modes<0, 2>(gA));
  auto [tBgB, tBsB] = tma_partition(tma_b, blockIdx.x % kCluster, Layout<Int<kCluster>>{},
                                    group_modes<0, 2>(sB), group_modes<0, 2>(gB));
  constexpr uint16_t kEveryBlock = (1 << kCluster) - 1;

  const Schedule schedule(m, n);
  const int steps = size<3>(gA);
  unsigned slot = 0;  // counts the steps of all this block's tiles
  for (int i = 0; i < schedule.count(); ++i) {
    const auto [tile_m, tile_n] = schedule.tile(i);
    CUTE_NO_UNROLL
    for (int step = 0; step < steps; ++step, ++slot) {
      const int stage = slot % kStages;
      // Do not overwrite a stage that a consumer, in any block of the cluster, is still reading.
      wait_barrier(smem.empty[stage], (slot / kStages + 1) % 2);
      set_barrier_transaction_bytes(smem.full[stage], kStageBytes);  // and arrive
      copy(tma_a.with(smem.full[stage]), tAgA(_, tile_m, step), tAsA(_, stage));
      copy(tma_b.with(smem.full[stage], kEveryBlock), tBgB(_, tile_n, step), tBsB(_, stage));
    }
  }
  if constexpr (kCluster > 1) {
    // The block must not exit while its neighbour has yet to arrive on its barriers.
    for (int last = 0; last < kStages; ++last, ++slot) {
      wait_barrier(smem.empty[slot % kStages], (slot / kStages + 1) % 2);
    }
  }
}

// A second warp adds each step's block scales to its stage.
__device__ void produce_scales(Shared& smem, const Scales& scales) {
  const auto fetch = [](const float* from, float& to) {
    SM80_CP_ASYNC_CACHEALWAYS<float>::copy(*from, to);
  };
  const Schedule schedule(scales.m, scales.n);
  const int lane = threadIdx.x % 32;
  unsigned slot = 0;
  for (int i = 0; i < schedule.count(); ++i) {
    const auto [tile_m, tile_n] = schedule.tile(i);
    CUTE_NO_UNROLL
    for (int step = 0; step < scales.steps; ++step, ++slot) {
      const int stage = slot % kStages;
      float* staged = smem.scales[stage];
      // Do not overwrite scales that a consumer has yet to read.
      wait_barrier(smem.empty[stage], (slot / kStages + 1) % 2);
      CUTE_UNROLL
      for (int top = 0; top < kTileM; top += 32) {
        fetch(scales.of_a(tile_m * kTileM + top + lane, step), staged[top + lane]);
      }
      if (lane < kTileN / kBlock) {
        fetch(scales.of_b(tile_n * kTileN + lane * kBlock, step), staged[kTileM + lane]);
      }
      // Each lane arrives when its copies have landed, so that no consumer reads them earlier.
      cutlass::arch::cpasync_barrier_arrive_noinc(&smem.full[stage]);
    }
  }
  cp_async_wait<0>();  // a thread must not exit with copies under way
}

// Send acc to the output a chunk at a time, from chunk (top, left): one buffer fills while TMA
// reads the other.
template <class Acc, class TmaD>
__device__ void store(Shared& smem, const TmaD& tma_d, const Epilogue& epilogue, Acc& acc,
                      int top, int left, int consumer) {
  const int thread = threadIdx.x % 128;
  const auto sync_consumer = [&] { cutlass::arch::NamedBarrier::sync(128, consumer); };
  Tensor sD = make_tensor(make_smem_ptr(smem.d[consumer]), SmemD{});  // (64, 64, BUFFER)
  Tensor gD = zipped_divide(tma_d.get_tma_tensor(make_shape(epilogue.m, epilogue.n)), Chunk{});
  auto [tDgD, tDsD] = tma_partition(tma_d, group_modes<0, 2>(sD), gD);
  auto r2s = make_tiled_copy_C(Copy_Atom<SM90_U32x4_STSM_N, Element>{}, Mma<64>{});
  auto thread_r2s = r2s.get_slice(thread);
  Tensor tRsD = thread_r2s.partition_D(sD);  // (COPY, 1, 1, BUFFER)

  constexpr int kDown = kPartM / 64, kAcross = kTileN / 64;
  Tensor chunks = make_tensor(acc.data(), Shape<_32, Int<kDown * kAcross>>{});
  CUTE_UNROLL
  for (int chunk = 0; chunk < size<1>(chunks); ++chunk) {
    const auto where = make_coord(top + chunk / kAcross, left + chunk % kAcross);
    Tensor tCrD = epilogue(chunks(_, chunk), where, thread);
    if (thread == 0) tma_store_wait<1>();  // TMA has finished reading this buffer's last chunk
    sync_consumer();                       // and no thread overwrites it earlier
    copy(r2s, thread_r2s.retile_S(tCrD), tRsD(_, _, _, chunk % 2));
    tma_store_fence();  // TMA must not read what the buffer held before this thread's writes
    sync_consumer();    // nor before any other thread's
    if (thread == 0) {
      copy(tma_d, tDsD(_, chunk % 2), tDgD(_, where));
      tma_store_arrive();
    }
  }
}

// One step, a piece of 64 x 128 at a time: the tensor cores sum it into `partial`, and ordinary
// float32 instructions add that to acc. `scale(v)` is this step's factor for acc(v).
template <class A, class B, class Scale, class Acc>
__device__ void multiply_and_promote(A tCrA, B tCrB, Scale scale, Acc& acc) {
  Mma<kBlock> mma;
  Tensor partial = make_tensor_like(acc(_, 0, 0));  // ((2, 2, 16)): (COLUMN, ROW, COLUMN / 8)
  CUTE_UNROLL
  for (int piece = 0; piece < 2; ++piece) {
    const int down = kPingPong ? piece : 0, across = kPingPong ? 0 : piece;
    warpgroup_fence_operand(partial);  // the compiler must not move its reads among the wgmmas
    warpgroup_arrive();                // wgmma must not overtake the last promotion's reads
    CUTE_UNROLL
    for (int k = 0; k < kTileK / 32; ++k) {
      mma.accumulate_ = k ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;  // the first overwrites
      gemm(mma, tCrA(_, down, k), tCrB(_, across, k), partial);
    }
    warpgroup_commit_batch();
    __syncwarp();  // keeps the loads of scales, and the wait for them, below the wgmmas
    const float factors[] = {scale(64 * piece), scale(64 * piece + 2)};  // of the thread's two rows
    warpgroup_wait<0>();               // do not read partial while a wgmma is writing it
    warpgroup_fence_operand(partial);  // nor may the compiler move such a read above the wait
    CUTE_UNROLL
    for (int v = 0; v < 64; ++v) acc(64 * piece + v) += factors[v / 2 % 2] * partial(v);
  }
}

// One warpgroup multiplies and stores its part of each of its tiles.
template <class TmaD>
__device__ void consume(Shared& smem, const TmaD& tma_d, const Epilogue& epilogue,
                        const Scales& scales, int m, int n, int k, int consumer) {
  const int part = kPingPong ? 0 : consumer, lane = threadIdx.x % 32;
  Tensor sA = local_tile(make_tensor(make_smem_ptr(smem.a), SmemA{}), PartA{}, make_coord(part, 0));
  Tensor sB = make_tensor(make_smem_ptr(smem.b), SmemB{});
  Mma<kPromote ? kBlock : kTileN> mma;
  auto group_mma = mma.get_slice(0);
  Tensor tCrA = group_mma.make_fragment_A(group_mma.partition_A(sA));  // (1, MMA_M, MMA_K, STAGE)
  Tensor tCrB = group_mma.make_fragment_B(group_mma.partition_B(sB));  // descriptors, not values
  Tensor acc = partition_fragment_C(mma, PartD{});                     // (MMA, MMA_M, MMA_N)

  // This warp has finished reading a slot: lane r tells the producer of block r.
  const auto release = [&](unsigned slot) {
    cutlass::arch::ClusterBarrier::arrive(&smem.empty[slot % kStages], lane, lane < kCluster);
  };

  const Schedule schedule(m, n);
  const int steps = ceil_div(k, Int<kTileK>{});
  for (int i = kPingPong ? consumer : 0; i < schedule.count(); i += kPingPong ? 2 : 1) {
    const auto [tile_m, tile_n] = schedule.tile(i);
    const auto where = make_coord(tile_m * (kTileM / kPartM) + part, tile_n);
    Tensor cD = local_tile(make_identity_tensor(make_shape(m, n)), PartD{}, where);
    Tensor tCcD = mma.get_slice(threadIdx.x % 128).partition_C(cD);
    clear(acc);
    warpgroup_fence_operand(acc);  // the compiler must not move the clearing among the wgmmas
    // Wait out tile i - 1's main loop, or its phases of `full` would pass for ours.
    if constexpr (kPingPong) wait_barrier(smem.turn, (i + 1) % 2);
    unsigned slot = i * steps;
    CUTE_NO_UNROLL
    for (int step = 0; step < steps; ++step, ++slot) {
      const int stage = slot % kStages;
      wait_barrier(smem.full[stage], slot / kStages % 2);  // do not read a stage before it lands
      if constexpr (kPromote) {
        const auto scale = [&](int v) {
          const unsigned row = get<0>(tCcD(v)), column = get<1>(tCcD(v));
          if (!kStaged) return kRecipe == Recipe::block ? scales.product(row, column, step) : 1.0f;
          const float* staged = smem.scales[stage];
          return staged[row % kTileM] * staged[kTileM + column % kTileN / kBlock];
        };
        multiply_and_promote(tCrA(_, _, _, stage), tCrB(_, _, _, stage), scale, acc);
        if constexpr (kStaged) __syncwarp();  // one lane hands back the scales that all have read
        release(slot);
      } else {
        warpgroup_arrive();  // wgmma must not overtake ordinary writes to acc
        gemm(mma, tCrA(_, _, _, stage), tCrB(_, _, _, stage), acc);
        warpgroup_commit_batch();
        warpgroup_wait<1>();  // do not release a stage that a wgmma is still reading
        if (step > 0) release(slot - 1);
      }
    }
    if constexpr (kPingPong) arrive_barrier(smem.turn);
    if constexpr (!kPromote) {
      warpgroup_wait<0>();           // do not read acc while a wgmma is writing it
      warpgroup_fence_operand(acc);  // nor may the compiler move such a read above the wait
      release(slot - 1);
    }

    if constexpr (kRecipe != Recipe::block) {  // scales that no step changes come out of the sum
      CUTE_UNROLL
      for (int v = 0; v < size(acc); ++v) {
        const auto [row, column] = tCcD(v);
        acc(v) *= scales.product(row, column, 0);
      }
    }
    store(smem, tma_d, epilogue, acc, tile_m * (kTileM / 64) + part, tile_n * (kTileN / 64),
          consumer);
  }
  tma_store_wait<0>();  // the block must not give up its shared memory while TMA reads it
}

template <class TmaA, class TmaB, class TmaD>
__global__ void __launch_bounds__(kThreads, 1) __cluster_dims__(kCluster, 1, 1)
fp8_scaling(__grid_constant__ const TmaA tma_a, __grid_constant__ const TmaB tma_b,
            __grid_constant__ const TmaD tma_d, const Epilogue epilogue, const Scales scales,
            int m, int n, int k) {
  extern __shared__ Shared shared[];
  Shared& smem = shared[0];
  // The shuffle tells the compiler that a whole warp has the same value.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      initialize_barrier(smem.full[stage], 1 + 32 * kStaged);
      initialize_barrier(smem.empty[stage], kCluster * (kPingPong ? 4 : 8));  // reading warps
    }
    initialize_barrier(smem.turn, 128);
    cutlass::arch::fence_barrier_init();  // TMA must not count bytes on an uninitialised barrier
  }
  cluster_arrive_relaxed();
  cluster_wait();  // nor may a thread of either block use one

  if (warp < 4) {
    if constexpr (REALLOCATE) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 0 && elect_one_sync()) produce(smem, tma_a, tma_b, m, n, k);
    if constexpr (kStaged) {
      if (warp == 1) produce_scales(smem, scales);
    }
  } else {
    if constexpr (REALLOCATE) cutlass::arch::warpgroup_reg_alloc<232>();
    consume(smem, tma_d, epilogue, scales, m, n, k, warp / 4 - 1);
  }
}

template <class T>
auto row_major(T* data, int rows, int columns) {
  return make_tensor(make_gmem_ptr(data), make_shape(rows, columns),
                     make_stride(int64_t{columns}, _1{}));
}

void launch(lab::Problem<ElementA, ElementB, Element> p) {
  using LoadB = conditional_t<(kCluster > 1), SM90_TMA_LOAD_MULTICAST, SM90_TMA_LOAD>;
  auto tma_a = make_tma_atom(SM90_TMA_LOAD{}, row_major(p.a, p.m, p.k), SmemA{}(_, _, 0), TileA{});
  auto tma_b = make_tma_atom(LoadB{}, row_major(p.b, p.n, p.k), SmemB{}(_, _, 0), TileB{},
                             Int<kCluster>{});
  auto tma_d = make_tma_atom(SM90_TMA_STORE{}, row_major(p.out, p.m, p.n), SmemD{}(_, _, 0),
                             Chunk{});

  auto kernel = fp8_scaling<decltype(tma_a), decltype(tma_b), decltype(tma_d)>;
  lab::check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
  const Schedule schedule(p.m, p.n);
  int clusters = schedule.rows * schedule.columns;
  if (PERSISTENT) clusters = std::min(clusters, p.sm_count / kCluster);
  const Scales scales{p.scale_a, p.scale_b, p.m, p.n, ceil_div(p.k, int{kTileK})};
  kernel<<<clusters * kCluster, kThreads, sizeof(Shared), p.stream>>>(
      tma_a, tma_b, tma_d, Epilogue{p.c, p.bias, p.m, p.n}, scales, p.m, p.n, p.k);
}
LAB_EXPORT(launch)
