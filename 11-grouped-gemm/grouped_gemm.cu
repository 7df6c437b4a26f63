// D = A B^T on Hopper, with a B of its own for each group of A's rows.
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include "lab.cuh"

using namespace cute;
using Element = bfloat16_t;

// Cooperating consumers take 64 rows each of one tile. In ping-pong each has a tile to itself.
constexpr bool kPingPong = PINGPONG;
constexpr int kTileM = kPingPong ? 64 : 128, kTileN = 256, kTileK = 64;
constexpr int kPartM = 64;
constexpr int kStages = 4;
constexpr int kCluster = CLUSTER;  // blocks, one above the other, that share their tiles of B
constexpr int kHeight = kCluster * kTileM;  // so every group is padded to a multiple of this
constexpr int kBand = 2048 / kHeight;       // a band of the tile order is this many clusters high
constexpr int kThreads = 384;               // three warpgroups

using TileA = Shape<Int<kTileM>, Int<kTileK>>;
using TileB = Shape<Int<kTileN>, Int<kTileK>>;
using PartA = Shape<Int<kPartM>, Int<kTileK>>;
using PartD = Shape<Int<kPartM>, Int<kTileN>>;
using Chunk = Shape<_64, _64>;  // the output leaves in pieces of this shape

// One warpgroup's instruction: 64 x N x 16, with both operands K-major in shared memory.
template <int N>
using Mma = decltype(make_tiled_mma(
    GMMA::ss_op_selector<Element, Element, float, Shape<_64, Int<N>, _16>,
                         GMMA::Major::K, GMMA::Major::K>()));

using Swizzled = GMMA::Layout_K_SW128_Atom<Element>;
using SmemA = decltype(tile_to_shape(Swizzled{}, append(TileA{}, Int<kStages>{})));
using SmemB = decltype(tile_to_shape(Swizzled{}, append(TileB{}, Int<kStages>{})));
using SmemD = decltype(tile_to_shape(Swizzled{}, append(Chunk{}, _2{})));
constexpr int kStageBytes = (kTileM + kTileN) * kTileK * sizeof(Element);

struct alignas(1024) Shared {  // the swizzle repeats every 1024 bytes of address
  Element a[cosize_v<SmemA>];
  Element b[cosize_v<SmemB>];
  Element d[2][cosize_v<SmemD>];  // the ring is never idle, so each consumer has two chunks here
  uint64_t full[kStages];
  uint64_t empty[kStages];
  uint64_t turn;  // ping-pong only: phase i ends with the main loop of the block's tile i
};

struct Problem {
  const int* offs;  // the row at which each group ends
  Element* out;
  int groups, m, n, k;
};

// Which tiles are this block's. Clusters take turns along a path through one group after another.
// A block only moves forward on it, so all that it keeps is the group that it has reached.
struct Schedule {
  int group = -1;
  int start = 0, end = 0;   // the group's rows
  int first = 0, stop = 0;  // its places on the path
  int place = 0;

  // Move on to this block's tile i, and say whether there is one.
  __device__ bool seek(const Problem& p, int i) {
    place = (blockIdx.x + i * gridDim.x) / kCluster;
    CUTE_NO_UNROLL
    while (place >= stop && end < p.m) {
      ++group;
      const int offset = group < p.groups ? __ldg(p.offs + group) : p.m;  // the rows left over
      start = end;
      end = min(max(offset, start), p.m);
      first = stop;
      stop += ceil_div(end - start, Int<kHeight>{}) * ceil_div(p.n, Int<kTileN>{});
    }
    return place < stop;
  }

  // The tile's top row, and its column of tiles. Within a group the path goes band by band.
  __device__ auto tile(const Problem& p) const {
    const int rows = ceil_div(end - start, Int<kHeight>{}), columns = ceil_div(p.n, Int<kTileN>{});
    const int top = (place - first) / (kBand * columns) * kBand;
    const int within = (place - first) % (kBand * columns);
    const int height = min(int{kBand}, rows - top);
    const int tile_m = (top + within % height) * kCluster + int(blockIdx.x % kCluster);
    return make_coord(start + tile_m * kTileM, within / height);
  }

  // The rows left over have no B. They take no steps, and so become zeros.
  __device__ int steps(const Problem& p) const {
    return group < p.groups ? ceil_div(p.k, Int<kTileK>{}) : 0;
  }
};

// One thread keeps the ring full, tile after tile.
template <class TmaA, class TmaB>
__device__ void produce(Shared& smem, const TmaA& tma_a, const TmaB& tma_b, const Problem& p) {
  Tensor sA = make_tensor(make_smem_ptr(smem.a), SmemA{});  // (TILE_M, TILE_K, STAGE)
  Tensor sB = make_tensor(make_smem_ptr(smem.b), SmemB{});  // (TILE_N, TILE_K, STAGE)
  Tensor mA = tma_a.get_tma_tensor(make_shape(p.m, p.k));
  Tensor mB = tma_b.get_tma_tensor(make_shape(p.n, p.k, p.groups));
  constexpr uint16_t kEveryBlock = (1 << kCluster) - 1;

  Schedule schedule;
  unsigned slot = 0;  // counts the steps of all this block's tiles
  for (int i = 0; schedule.seek(p, i); ++i) {
    const auto [top, tile_n] = schedule.tile(p);
    const int steps = schedule.steps(p);
    // A tile of A starts at any row, and may run on into the next group.
    Tensor gA = local_tile(domain_offset(make_coord(top, 0), mA), TileA{}, make_coord(0, _));
    Tensor gB = local_tile(mB(_, _, schedule.group), TileB{}, make_coord(tile_n, _));
    // (TMA, STEP) and (TMA, STAGE). Each block fetches a share of B, for the whole cluster.
    auto [tAgA, tAsA] = tma_partition(tma_a, group_modes<0, 2>(sA), group_modes<0, 2>(gA));
    auto [tBgB, tBsB] = tma_partition(tma_b, blockIdx.x % kCluster, Layout<Int<kCluster>>{},
                                      group_modes<0, 2>(sB), group_modes<0, 2>(gB));
    CUTE_NO_UNROLL
    for (int step = 0; step < steps; ++step, ++slot) {
      const int stage = slot % kStages;
      // Do not overwrite a stage that a consumer, in any block of the cluster, is still reading.
      wait_barrier(smem.empty[stage], (slot / kStages + 1) % 2);
      set_barrier_transaction_bytes(smem.full[stage], kStageBytes);  // and arrive
      copy(tma_a.with(smem.full[stage]), tAgA(_, step), tAsA(_, stage));
      copy(tma_b.with(smem.full[stage], kEveryBlock), tBgB(_, step), tBsB(_, stage));
    }
  }
  if constexpr (kCluster > 1) {
    // The block must not exit while its neighbour has yet to arrive on its barriers.
    for (int last = 0; last < kStages; ++last, ++slot) {
      wait_barrier(smem.empty[slot % kStages], (slot / kStages + 1) % 2);
    }
  }
}

// Round values i and i + 1, which lie side by side in a row, and write them to `to`.
template <class Values>
__device__ void round_pair(const Values& values, int i, Element* to) {
  *reinterpret_cast<__nv_bfloat162*>(to) = __floats2bfloat162_rn(values(i), values(i + 1));
}

// Send acc to the 64 rows from `top` a chunk at a time: one buffer fills while TMA reads the other.
template <class Acc, class TmaD>
__device__ void store(Shared& smem, const TmaD& tma_d, const Problem& p, Acc& acc,
                      int top, int tile_n, int consumer) {
  const int thread = threadIdx.x % 128;
  const auto sync_consumer = [&] { cutlass::arch::NamedBarrier::sync(128, consumer); };
  Tensor sD = make_tensor(make_smem_ptr(smem.d[consumer]), SmemD{});  // (64, 64, BUFFER)
  Tensor mD = domain_offset(make_coord(top, 0), tma_d.get_tma_tensor(make_shape(p.m, p.n)));
  Tensor gD = zipped_divide(mD, Chunk{});
  auto [tDgD, tDsD] = tma_partition(tma_d, group_modes<0, 2>(sD), gD);
  auto r2s = make_tiled_copy_C(Copy_Atom<SM90_U32x4_STSM_N, Element>{}, Mma<64>{});
  auto thread_r2s = r2s.get_slice(thread);
  Tensor tRsD = thread_r2s.partition_D(sD);  // (COPY, 1, 1, BUFFER)

  constexpr int kAcross = kTileN / 64;
  Tensor chunks = make_tensor(acc.data(), Shape<_32, Int<kAcross>>{});
  CUTE_UNROLL
  for (int chunk = 0; chunk < size<1>(chunks); ++chunk) {
    const auto where = make_coord(0, tile_n * kAcross + chunk);
    Tensor tCrD = make_tensor<Element>(partition_shape_C(Mma<64>{}, Chunk{}));
    CUTE_UNROLL
    for (int i = 0; i < 32; i += 2) round_pair(chunks(_, chunk), i, &tCrD(i));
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

// The same where the group ends within those rows. TMA would not stop there, so each thread stores
// its own values, if they are the group's.
template <class Acc>
__device__ void store_clipped(const Problem& p, Acc& acc, int top, int tile_n, int end) {
  auto thread_mma = Mma<kTileN>{}.get_slice(threadIdx.x % 128);
  auto mine = [&](auto matrix) {
    return thread_mma.partition_C(local_tile(matrix, PartD{}, make_coord(0, tile_n)));
  };
  const auto bounds = make_shape(end - top, p.n);
  Tensor tCcD = mine(make_identity_tensor(bounds));
  Tensor tCgD = mine(make_tensor(p.out + int64_t{top} * p.n, bounds, LayoutRight{}));
  CUTE_UNROLL
  for (int i = 0; i < size(acc); i += 2) {
    if (elem_less(tCcD(i), bounds)) round_pair(acc, i, &tCgD(i));
  }
}

// One warpgroup multiplies and stores its part of each of its tiles.
template <class TmaD>
__device__ void consume(Shared& smem, const TmaD& tma_d, const Problem& p, int consumer) {
  const int part = kPingPong ? 0 : consumer, lane = threadIdx.x % 32;
  Tensor sA = local_tile(make_tensor(make_smem_ptr(smem.a), SmemA{}), PartA{}, make_coord(part, 0));
  Tensor sB = make_tensor(make_smem_ptr(smem.b), SmemB{});
  Mma<kTileN> mma;
  auto group_mma = mma.get_slice(0);
  Tensor tCrA = group_mma.make_fragment_A(group_mma.partition_A(sA));  // (1, MMA_M, MMA_K, STAGE)
  Tensor tCrB = group_mma.make_fragment_B(group_mma.partition_B(sB));  // descriptors, not values
  Tensor acc = partition_fragment_C(mma, PartD{});                     // ((2, 2, N / 8), MMA_M, 1)

  // This warp has finished reading a slot: lane r tells the producer of block r.
  const auto release = [&](unsigned slot) {
    cutlass::arch::ClusterBarrier::arrive(&smem.empty[slot % kStages], lane, lane < kCluster);
  };

  Schedule schedule;
  for (int i = kPingPong ? consumer : 0; schedule.seek(p, i); i += kPingPong ? 2 : 1) {
    const int steps = schedule.steps(p);
    clear(acc);
    warpgroup_fence_operand(acc);  // the compiler must not move the clearing among the wgmmas
    // Wait out tile i - 1's main loop, or its phases of `full` would pass for ours.
    if constexpr (kPingPong) wait_barrier(smem.turn, (i + 1) % 2);
    unsigned slot = i * steps;  // tiles with no steps come last
    CUTE_NO_UNROLL
    for (int step = 0; step < steps; ++step, ++slot) {
      const int stage = slot % kStages;
      wait_barrier(smem.full[stage], slot / kStages % 2);  // do not read a stage before it lands
      warpgroup_arrive();  // wgmma must not overtake ordinary writes to acc
      gemm(mma, tCrA(_, _, _, stage), tCrB(_, _, _, stage), acc);
      warpgroup_commit_batch();
      warpgroup_wait<1>();  // do not release a stage that a wgmma is still reading
      if (step > 0) release(slot - 1);
    }
    if constexpr (kPingPong) arrive_barrier(smem.turn);
    warpgroup_wait<0>();           // do not read acc while a wgmma is writing it
    warpgroup_fence_operand(acc);  // nor may the compiler move such a read above the wait
    if (steps > 0) release(slot - 1);

    const auto [tile_top, tile_n] = schedule.tile(p);
    const int top = tile_top + part * kPartM;
    if (top + kPartM <= schedule.end || !CLIP) {
      store(smem, tma_d, p, acc, top, tile_n, consumer);
    } else if (top < schedule.end) {
      store_clipped(p, acc, top, tile_n, schedule.end);
    }
  }
  tma_store_wait<0>();  // the block must not give up its shared memory while TMA reads it
}

template <class TmaA, class TmaB, class TmaD>
__global__ void __launch_bounds__(kThreads, 1) __cluster_dims__(kCluster, 1, 1)
grouped_gemm(__grid_constant__ const TmaA tma_a, __grid_constant__ const TmaB tma_b,
             __grid_constant__ const TmaD tma_d, const Problem p) {
  extern __shared__ Shared shared[];
  Shared& smem = shared[0];
  // The shuffle tells the compiler that a whole warp has the same value.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      initialize_barrier(smem.full[stage], 1);
      initialize_barrier(smem.empty[stage], kCluster * (kPingPong ? 4 : 8));  // reading warps
    }
    initialize_barrier(smem.turn, 128);
    cutlass::arch::fence_barrier_init();  // TMA must not count bytes on an uninitialised barrier
  }
  cluster_arrive_relaxed();
  cluster_wait();  // nor may a thread of either block use one

  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 0 && elect_one_sync()) produce(smem, tma_a, tma_b, p);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    consume(smem, tma_d, p, warp / 4 - 1);
  }
}

template <class T>
auto row_major(T* data, int rows, int columns) {
  return make_tensor(make_gmem_ptr(data), make_shape(rows, columns),
                     make_stride(int64_t{columns}, _1{}));
}

void launch(lab::Problem<Element, Element, Element> p) {
  using LoadB = conditional_t<(kCluster > 1), SM90_TMA_LOAD_MULTICAST, SM90_TMA_LOAD>;
  auto tma_a = make_tma_atom(SM90_TMA_LOAD{}, row_major(p.a, p.m, p.k), SmemA{}(_, _, 0), TileA{});
  Tensor mB = make_tensor(make_gmem_ptr(p.b), make_shape(p.n, p.k, p.groups),
                          make_stride(int64_t{p.k}, _1{}, int64_t{p.n} * p.k));
  auto tma_b = make_tma_atom(LoadB{}, mB, SmemB{}(_, _, 0), TileB{}, Int<kCluster>{});
  auto tma_d = make_tma_atom(SM90_TMA_STORE{}, row_major(p.out, p.m, p.n), SmemD{}(_, _, 0),
                             Chunk{});

  auto kernel = grouped_gemm<decltype(tma_a), decltype(tma_b), decltype(tma_d)>;
  lab::check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
  const int clusters = p.sm_count / kCluster;  // the host does not know how many tiles there are
  kernel<<<clusters * kCluster, kThreads, sizeof(Shared), p.stream>>>(
      tma_a, tma_b, tma_d, Problem{p.offs, p.out, p.groups, p.m, p.n, p.k});
}
LAB_EXPORT(launch)
