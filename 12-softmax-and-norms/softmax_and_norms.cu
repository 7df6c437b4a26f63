// Softmax, RMSNorm and LayerNorm of rows: by a warp, a block, a cluster, and inside two GEMMs.
#include <cutlass/arch/barrier.h>
#include <cutlass/numeric_conversion.h>

#include <cfloat>
#include <cute/arch/cluster_sm90.hpp>

#include "lab.cuh"

using namespace cute;
using Element = bfloat16_t;

constexpr int kVector = 8;  // elements in one load of 16 bytes
using Packed = uint4;
using Values = cutlass::Array<float, kVector>;

// The tensors of row_cases.py, the stream, the case's extents, the SMs and the scalar.
struct Problem {
  const Element *x, *weight, *bias;  // (m, n), and (n) or null
  Element* out;                      // (m, n)
  const Element *residual, *w1, *w2;  // from here on, in steps 6 and 7 only
  Element *hidden, *normalised;
  float* squares;  // (tiles along a row, m)
  cudaStream_t stream;
  int m, n;
  int sm_count;
  float eps;
};

__device__ float fast_exp(float x) {  // e^x = 2^(x log2 e), which gives 0 for -infinity
  x *= 1.44269504f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A summary is the few numbers that an operator needs to know about some of a row's elements.
// `of` summarises one vector, `merge` joins two summaries, and `empty` changes nothing in a merge.
// Once a summary covers the whole row, `finish` gives the function from an input to its output.

struct Max {
  float top;

  __device__ static Max empty() { return {-FLT_MAX}; }  // -infinity would give NaN in x - top
  __device__ static Max of(const Values& x) {
    float top = empty().top;
    CUTE_UNROLL
    for (int i = 0; i < kVector; ++i) top = fmaxf(top, x[i]);
    return {top};
  }
  __device__ Max merge(Max other) const { return {fmaxf(top, other.top)}; }
};

struct Sum {
  float total;

  __device__ static Sum empty() { return {0}; }
  __device__ Sum merge(Sum other) const { return {total + other.total}; }
};

__device__ float sum_of_exp(const Values& x, float top) {
  float total = fast_exp(x[0] - top);
  CUTE_UNROLL
  for (int i = 1; i < kVector; ++i) total += fast_exp(x[i] - top);
  return total;
}

struct Softmax {
  float top, total;  // the largest element, and the sum of exp(x - top)

  __device__ static Softmax empty() { return {Max::empty().top, 0}; }
  __device__ static Softmax of(const Values& x) {
    const float top = Max::of(x).top;
    return {top, sum_of_exp(x, top)};
  }
  __device__ Softmax merge(Softmax other) const {
    const float shrink = fast_exp(-fabsf(top - other.top));  // for the side with the lower top
    return top > other.top ? Softmax{top, total + shrink * other.total}
                           : Softmax{other.top, other.total + shrink * total};
  }
  __device__ auto finish(int, float) const {
    return [top = top, inverse = __fdividef(1, total)](float x) {
      return fast_exp(x - top) * inverse;
    };
  }
};

struct RmsNorm {
  float squares;  // the sum of x^2

  __device__ static RmsNorm empty() { return {0}; }
  __device__ static RmsNorm of(const Values& x) {
    float squares = 0;
    CUTE_UNROLL
    for (int i = 0; i < kVector; ++i) squares += x[i] * x[i];
    return {squares};
  }
  __device__ RmsNorm merge(RmsNorm other) const { return {squares + other.squares}; }
  __device__ auto finish(int n, float eps) const {
    return [factor = rsqrtf(__fdividef(squares, n) + eps)](float x) { return x * factor; };
  }
};

struct LayerNorm {
  float count, mean, squares;  // the last is the sum of (x - mean)^2

  __device__ static LayerNorm empty() { return {0, 0, 0}; }
  __device__ static LayerNorm of(const Values& x) {
    float mean = 0, squares = 0;
    CUTE_UNROLL
    for (int i = 0; i < kVector; ++i) mean += x[i] / kVector;
    CUTE_UNROLL
    for (int i = 0; i < kVector; ++i) squares += (x[i] - mean) * (x[i] - mean);
    return {kVector, mean, squares};
  }
  __device__ LayerNorm merge(LayerNorm other) const {
    const float both = count + other.count, gap = other.mean - mean;
    const float share = __fdividef(other.count, fmaxf(both, 1));  // both may be empty
    return {both, mean + gap * share, squares + other.squares + gap * count * share * gap};
  }
  __device__ auto finish(int n, float eps) const {
    return [mean = mean, factor = rsqrtf(__fdividef(squares, n) + eps)](float x) {
      return (x - mean) * factor;
    };
  }
};

// Three levels of reduction. After each, every thread that took part has the merged summary.

template <class Summary>
using Floats = float[sizeof(Summary) / sizeof(float)];

template <int kLanes, class Summary>
__device__ Summary across_lanes(Summary mine) {
  CUTE_UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    Summary theirs = mine;
    for (float& x : reinterpret_cast<Floats<Summary>&>(theirs)) {
      x = __shfl_xor_sync(~0u, x, distance);
    }
    mine = mine.merge(theirs);
  }
  return mine;
}

template <int kThreads, class Summary>
__device__ Summary across_block(Summary mine) {
  constexpr int kWarps = kThreads / 32;
  mine = across_lanes<32>(mine);
  if constexpr (kWarps > 1) {
    __shared__ Summary of_warps[kWarps];
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = mine;
    __syncthreads();  // do not read a warp's summary before it is written
    mine = across_lanes<kWarps>(of_warps[threadIdx.x % kWarps]);
  }
  return mine;
}

template <int kBlocks, class Summary>
struct Inbox {  // in each block's shared memory
  Summary of_blocks[kBlocks];
  uint64_t full;

  __device__ void open() {
    if (MBARRIER && threadIdx.x == 0) {
      initialize_barrier(full, 1);
      set_barrier_transaction_bytes(full, sizeof(of_blocks));  // and arrive
      cutlass::arch::fence_barrier_init();  // no bytes may be counted on an uninitialised barrier
    }
    cluster_arrive_relaxed();  // this block is ready to receive
  }
};

// Store each float in the block with that rank, and count its bytes on that block's barrier.
template <class Summary>
__device__ void send(Summary summary, Summary& slot, uint64_t& full, int rank) {
  uint32_t address = set_block_rank(cast_smem_ptr_to_uint(&slot), rank);
  const uint32_t barrier = set_block_rank(cast_smem_ptr_to_uint(&full), rank);
  for (float x : reinterpret_cast<Floats<Summary>&>(summary)) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                 :: "r"(address), "r"(__float_as_uint(x)), "r"(barrier) : "memory");
    address += sizeof(float);
  }
}

template <int kBlocks, class Summary>
__device__ Summary across_cluster(Summary mine, Inbox<kBlocks, Summary>& inbox) {
  const int thread = threadIdx.x;
  Summary& slot = inbox.of_blocks[block_rank_in_cluster()];
  cluster_wait();  // do not write to a block that is not ready
  if constexpr (MBARRIER) {
    if (thread < kBlocks) send(mine, slot, inbox.full, thread);
    wait_barrier(inbox.full, 0);  // do not read a block's summary before it lands
  } else {
    if (thread < kBlocks) *static_cast<Summary*>(__cluster_map_shared_rank(&slot, thread)) = mine;
    cluster_sync();  // do not read a block's summary before it is written
  }
  return across_lanes<kBlocks>(inbox.of_blocks[thread % kBlocks]);
}

// Steps 1 to 5: a block, or a cluster, for each row.

__device__ Values widen(const Packed& x) {
  Values wide;
  CUTE_UNROLL
  for (int i = 0; i < kVector; i += 2) {  // a bf16 is the upper half of a float
    const uint32_t pair = reinterpret_cast<const uint32_t*>(&x)[i / 2];
    wide[i] = __uint_as_float(pair << 16), wide[i + 1] = __uint_as_float(pair & 0xffff0000);
  }
  return wide;
}

template <bool kWeight, bool kBias>
struct Rows {
  const Element *x, *weight, *bias;
  Element* out;
  int n;
  float eps;

  __device__ int vectors() const { return n / kVector; }

  template <class T>
  __device__ auto vector_of(T* matrix, int row, int j) const {
    Tensor whole = make_tensor(make_gmem_ptr(matrix + int64_t{row} * n), make_shape(n));
    return recast<Packed>(local_tile(whole, Shape<Int<kVector>>{}, j));
  }

  // Start to load vector j of a row, or its last vector if j is past the end.
  __device__ Packed load(const Element* matrix, int row, int j) const {
    return vector_of(matrix, row, min(j, vectors() - 1))(0);
  }

  // Make vector j of a row's output from the same vector of its input. Round once, at the end.
  template <class Function>
  __device__ void store(int row, int j, Packed input, Function function) const {
    Values y = widen(input), scale, shift;
    if constexpr (kWeight) scale = widen(load(weight, 0, j));
    if constexpr (kBias) shift = widen(load(bias, 0, j));
    CUTE_UNROLL
    for (int i = 0; i < kVector; ++i) {
      y[i] = function(y[i]);
      if constexpr (kWeight) y[i] *= scale[i];
      if constexpr (kBias) y[i] += shift[i];
    }
    const auto rounded = cutlass::NumericArrayConverter<Element, float, kVector>{}(y);
    vector_of(out, row, j)(0) = reinterpret_cast<const Packed&>(rounded);
  }
};

// One pass over a row: the block's threads take its vectors in turn.
template <int kThreads, class R, class Use>
__device__ void each_vector(const R& rows, Use use) {
  constexpr int kBatch = 4;  // loads that a thread starts before it waits for one
  CUTE_NO_UNROLL
  for (int first = threadIdx.x; first < rows.vectors(); first += kBatch * kThreads) {
    Packed batch[kBatch];
    CUTE_UNROLL
    for (int i = 0; i < kBatch; ++i) batch[i] = rows.load(rows.x, blockIdx.x, first + i * kThreads);
    CUTE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kThreads < rows.vectors()) use(first + i * kThreads, batch[i]);
    }
  }
}

// Step 1: the softmax as it is defined, by one warp.
template <class R>
__global__ void __launch_bounds__(32) three_passes(const R rows) {
  Max max = Max::empty();
  each_vector<32>(rows, [&](int, Packed x) { max = max.merge(Max::of(widen(x))); });
  const float top = across_lanes<32>(max).top;

  Sum sum = Sum::empty();
  each_vector<32>(rows, [&](int, Packed x) { sum.total += sum_of_exp(widen(x), top); });
  const auto function = Softmax{top, across_lanes<32>(sum).total}.finish(rows.n, rows.eps);

  each_vector<32>(rows, [&](int j, Packed x) { rows.store(blockIdx.x, j, x, function); });
}

// Step 2, with one warp, and step 3, with several.
template <class Summary, int kThreads, class R>
__global__ void __launch_bounds__(kThreads) two_passes(const R rows) {
  Summary mine = Summary::empty();
  each_vector<kThreads>(rows, [&](int, Packed x) { mine = mine.merge(Summary::of(widen(x))); });
  const auto function = across_block<kThreads>(mine).finish(rows.n, rows.eps);
  each_vector<kThreads>(rows, [&](int j, Packed x) { rows.store(blockIdx.x, j, x, function); });
}

// Step 4, with one block, and step 5, with a cluster: the row waits in registers.
template <class Summary, int kThreads, int kBlocks, int kVectors, class R>
__global__ void __launch_bounds__(kThreads) one_pass(const R rows) {
  using Shares = Layout<Shape<Int<kThreads>, Int<kBlocks>, Int<kVectors>>>;
  const int row = blockIdx.x / kBlocks, rank = blockIdx.x % kBlocks;
  const auto place = [&](int i) { return Shares{}(int(threadIdx.x), rank, i); };  // in the row
  __shared__ Inbox<kBlocks, Summary> inbox;
  if constexpr (kBlocks > 1) inbox.open();

  Packed kept[kVectors];
  CUTE_UNROLL
  for (int i = 0; i < kVectors; ++i) kept[i] = rows.load(rows.x, row, place(i));
  Summary mine = Summary::empty();
  CUTE_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    if (place(i) < rows.vectors()) mine = mine.merge(Summary::of(widen(kept[i])));
  }
  mine = across_block<kThreads>(mine);
  if constexpr (kBlocks > 1) mine = across_cluster(mine, inbox);
  const auto function = mine.finish(rows.n, rows.eps);
  CUTE_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    if (place(i) < rows.vectors()) rows.store(row, place(i), kept[i], function);
  }
}

// Steps 6 and 7: note 07's GEMM, with a tile small enough that two blocks share an SM.

constexpr int kTile = 128, kTileK = 64, kStages = 3;
constexpr int kGemmThreads = 256;  // two warpgroups, with 64 rows each

using TileD = Shape<Int<kTile>, Int<kTile>>;
using Slab = Shape<Int<kTile>, Int<kTileK>>;  // of A or B, in one step
using Ring = Shape<Int<kTile>, Int<kTileK>, Int<kStages>>;
using Mma = decltype(make_tiled_mma(
    GMMA::ss_op_selector<Element, Element, float, Shape<_64, Int<kTile>, _16>>(),
    Layout<Shape<_2, _1, _1>>{}));
template <class Extents>
using Smem = decltype(tile_to_shape(GMMA::Layout_K_SW128_Atom<Element>{}, Extents{}));

struct alignas(1024) Shared {  // the swizzle repeats every 1024 bytes of address
  Element a[size(Ring{})];     // and at the end, the output
  Element b[size(Ring{})];
  uint64_t full[kStages];
};

// A thread's accumulators as (ROW, COLUMN). It has two rows, and shares each with three lanes.
template <class Acc>
__device__ auto by_rows(Acc& acc) {
  return make_tensor(acc.data(), make_layout(layout<0, 1>(acc.layout()),
                                             select<0, 2>(layout<0>(acc.layout()))));
}

// The first product adds the residual. In step 7 it also writes `squares`, which the second reads.
template <bool kFirst, bool kFused, class TmaIn, class TmaOut>
__global__ void __launch_bounds__(kGemmThreads, 2)
linear(__grid_constant__ const TmaIn tma_a, __grid_constant__ const TmaIn tma_b,
       __grid_constant__ const TmaOut tma_d, const Element* residual, float* squares, int m, int n,
       float eps) {
  extern __shared__ Shared shared[];
  Shared& smem = shared[0];
  Tensor sA = make_tensor(make_smem_ptr(smem.a), Smem<Ring>{});
  Tensor sB = make_tensor(make_smem_ptr(smem.b), Smem<Ring>{});
  Tensor sD = make_tensor(make_smem_ptr(smem.a), Smem<TileD>{});
  // The shuffle tells the compiler that a whole warp has the same value.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool leader = warp == 0 && elect_one_sync();
  const int tiles_n = ceil_div(n, Int<kTile>{}), steps = ceil_div(n, Int<kTileK>{});
  const int tile_m = blockIdx.x / tiles_n, tile_n = blockIdx.x % tiles_n;  // neighbours share A

  const auto load = [&](int step) {
    const int stage = step % kStages;
    const auto slab = [&](const TmaIn& tma, auto s, int rows, int tile) {
      Tensor g = local_tile(tma.get_tma_tensor(make_shape(rows, n)), Slab{}, make_coord(tile, _));
      auto [tXgX, tXsX] = tma_partition(tma, group_modes<0, 2>(s), group_modes<0, 2>(g));
      copy(tma.with(smem.full[stage]), tXgX(_, step), tXsX(_, stage));
    };
    set_barrier_transaction_bytes(smem.full[stage], 2 * size(Slab{}) * sizeof(Element));
    slab(tma_a, sA, m, tile_m);
    slab(tma_b, sB, n, tile_n);
  };
  if (leader) {
    for (int stage = 0; stage < kStages; ++stage) initialize_barrier(smem.full[stage], 1);
    cutlass::arch::fence_barrier_init();  // TMA must not count bytes on an uninitialised barrier
  }
  __syncthreads();  // nor may a thread wait on one
  if (leader) {
    for (int step = 0; step < kStages && step < steps; ++step) load(step);
  }

  // While the first stages land, read what the epilogue needs.
  Tensor acc = partition_fragment_C(Mma{}, TileD{});
  Tensor values = by_rows(acc);
  const auto where = make_coord(tile_m, tile_n);
  Tensor cD = local_tile(make_identity_tensor(make_shape(m, n)), TileD{}, where);
  Tensor tCcD = Mma{}.get_slice(int(threadIdx.x)).partition_C(cD);
  const int rows[2] = {get<0>(tCcD(0)), get<0>(tCcD(2))};
  RmsNorm norms[2] = {RmsNorm::empty(), RmsNorm::empty()};
  clear(acc);
  if constexpr (kFirst) {  // the sum starts from the residual
    CUTE_UNROLL
    for (int i = 0; i < size(acc); i += 2) {
      const auto [row, column] = tCcD(i);
      const auto* from = reinterpret_cast<const uint32_t*>(residual + int64_t{row} * n + column);
      const uint32_t pair = row < m && column < n ? __ldg(from) : 0;
      acc(i) = Element::bitcast(pair), acc(i + 1) = Element::bitcast(pair >> 16);
    }
  } else if constexpr (kFused) {  // a row's four lanes take its partial sums in turn
    for (int tile = threadIdx.x % 4; tile < tiles_n; tile += 4) {
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) norms[r].squares += squares[tile * m + min(rows[r], m - 1)];
    }
  }

  auto group_mma = Mma{}.get_slice(warp / 4 * 128);
  Tensor tCrA = group_mma.partition_fragment_A(sA);  // descriptors
  Tensor tCrB = group_mma.partition_fragment_B(sB);
  warpgroup_fence_operand(acc);  // the compiler must not move the writes above among the wgmmas
  CUTE_NO_UNROLL
  for (int step = 0; step < steps; ++step) {
    const int stage = step % kStages;
    wait_barrier(smem.full[stage], step / kStages % 2);  // do not read a stage before it lands
    warpgroup_arrive();  // wgmma must not overtake ordinary writes to acc
    gemm(Mma{}, tCrA(_, _, _, stage), tCrB(_, _, _, stage), acc);
    warpgroup_commit_batch();
    warpgroup_wait<0>();  // this warp has finished reading the stage, and writing acc
    __syncthreads();      // so have the others: TMA, or the output, may overwrite the stage
    if (leader && step + kStages < steps) load(step + kStages);
  }
  warpgroup_fence_operand(acc);  // the compiler must not move a read of acc above the wait

  CUTE_UNROLL
  for (int r = 0; r < 2; ++r) {
    if constexpr (kFused && kFirst) {  // columns past the edge hold zeros, which add nothing
      CUTE_UNROLL
      for (int i = 0; i < size<1>(values); ++i) norms[r].squares += values(r, i) * values(r, i);
      const RmsNorm of_tile = across_lanes<4>(norms[r]);
      if (threadIdx.x % 4 == 0 && rows[r] < m) squares[tile_n * m + rows[r]] = of_tile.squares;
    } else if constexpr (kFused) {
      const auto function = across_lanes<4>(norms[r]).finish(n, eps);
      CUTE_UNROLL
      for (int i = 0; i < size<1>(values); ++i) values(r, i) = function(values(r, i));
    }
  }

  Tensor rounded = make_tensor<Element>(shape(acc));
  CUTE_UNROLL
  for (int i = 0; i < size(acc); i += 2) {
    reinterpret_cast<__nv_bfloat162&>(rounded(i)) = __floats2bfloat162_rn(acc(i), acc(i + 1));
  }
  auto r2s = make_tiled_copy_C(Copy_Atom<SM90_U32x4_STSM_N, Element>{}, Mma{});
  auto thread_r2s = r2s.get_slice(threadIdx.x);
  copy(r2s, thread_r2s.retile_S(rounded), thread_r2s.partition_D(sD));
  tma_store_fence();  // TMA must not read what sD held before this thread's writes
  __syncthreads();    // nor before any other thread's
  if (leader) {
    Tensor gD = local_tile(tma_d.get_tma_tensor(make_shape(m, n)), TileD{}, where);
    auto [tDgD, tDsD] = tma_partition(tma_d, group_modes<0, 2>(sD), group_modes<0, 2>(gD));
    copy(tma_d, tDsD, tDgD);
    tma_store_arrive();
    tma_store_wait<0>();  // the block must not give up its shared memory while TMA reads it
  }
}

template <bool kFirst, bool kFused>
void launch_linear(const Element* a, const Element* b, Element* d, const Problem& p) {
  const auto make_tma = [&](auto op, auto* data, int rows, auto box) {
    Tensor matrix = make_tensor(make_gmem_ptr(data), make_shape(rows, p.n),
                                make_stride(int64_t{p.n}, _1{}));
    return make_tma_atom(op, matrix, Smem<decltype(box)>{}, box);
  };
  auto tma_a = make_tma(SM90_TMA_LOAD{}, a, p.m, Slab{});
  auto tma_b = make_tma(SM90_TMA_LOAD{}, b, p.n, Slab{});
  auto tma_d = make_tma(SM90_TMA_STORE{}, d, p.m, TileD{});
  auto kernel = linear<kFirst, kFused, decltype(tma_a), decltype(tma_d)>;
  lab::check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
  const int tiles = ceil_div(p.m, Int<kTile>{}) * ceil_div(p.n, Int<kTile>{});
  kernel<<<tiles, kGemmThreads, sizeof(Shared), p.stream>>>(tma_a, tma_b, tma_d, p.residual,
                                                            p.squares, p.m, p.n, p.eps);
}

template <class Summary, int kStep, int kThreads, int kBlocks, int kVectors>
void launch(Problem p) {
  if constexpr (kStep <= 5) {
    using R = Rows<!is_same_v<Summary, Softmax>, is_same_v<Summary, LayerNorm>>;
    const R rows{p.x, p.weight, p.bias, p.out, p.n, p.eps};
    if constexpr (kStep == 1) {
      three_passes<<<p.m, 32, 0, p.stream>>>(rows);
    } else if constexpr (kStep <= 3) {
      two_passes<Summary, kThreads><<<p.m, kThreads, 0, p.stream>>>(rows);
    } else {
      cudaLaunchAttribute cluster{};
      cluster.id = cudaLaunchAttributeClusterDimension;
      cluster.val.clusterDim = {kBlocks, 1, 1};
      const cudaLaunchConfig_t config{p.m * kBlocks, kThreads, 0, p.stream, &cluster, kBlocks > 1};
      lab::check(
          cudaLaunchKernelEx(&config, one_pass<Summary, kThreads, kBlocks, kVectors, R>, rows));
    }
  } else if constexpr (kStep == 6) {
    const Rows<false, false> rows{p.hidden, nullptr, nullptr, p.normalised, p.n, p.eps};
    launch_linear<true, false>(p.x, p.w1, p.hidden, p);
    one_pass<RmsNorm, kThreads, 1, kVectors><<<p.m, kThreads, 0, p.stream>>>(rows);
    launch_linear<false, false>(p.normalised, p.w2, p.out, p);
  } else {
    launch_linear<true, true>(p.x, p.w1, p.hidden, p);
    launch_linear<false, true>(p.hidden, p.w2, p.out, p);
  }
}
LAB_EXPORT((launch<SUMMARY, STEP, THREADS, BLOCKS, VECTORS>))
