// A convolution with the channels last: direct, then with a halo, by im2col, and implicit.
#include <cutlass/arch/barrier.h>

#include <cute/atom/copy_traits_sm90_im2col.hpp>

#include "lab.cuh"

using namespace cute;
using Element = half_t;

// The kernels list a tensor's modes fastest first: x is (C, W, H, N), the weight is (C, S, R, K)
// and the output is (K, Q, P, N). `vectors` splits the first mode into (VECTOR, which vector).
constexpr int kR = WINDOW_H, kS = WINDOW_W, kStride = STRIDE;
constexpr int kDepth = DEPTH, kFilters = FILTERS;  // the channels and the filters taken at a time
constexpr int kThreads = 256;

// The input pixel (w, h) under the first tap of the window of output pixel (q, p).
__device__ int2 corner(int q, int p) { return {q * kStride - PAD_W, p * kStride - PAD_H}; }

// One vector of a pixel's channels, or zeros if the pixel is padding.
template <class X>
__device__ auto load_pixel(const X& x, int vector, int w, int h, int n) {
  Tensor values = make_tensor<Element>(Int<kDepth>{});
  clear(values);
  if (0 <= w && w < size<2>(x) && 0 <= h && h < size<3>(x)) {
    copy_aligned(x(_, vector, w, h, n), values);
  }
  return values;
}

template <class Source>
__device__ auto in_registers(const Source& source) {
  Tensor values = make_fragment_like(source);
  copy_aligned(source, values);
  return values;
}

// Step 1: a thread computes one output, straight from global memory.
template <class X, class Weight, class Out>
__global__ void __launch_bounds__(kThreads) direct(X x, Weight weight, Out out) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= size(out)) return;
  const auto [k, q, p, n] = idx2crd(index, shape(out));
  const auto [left, top] = corner(q, p);
  float total = 0;
  CUTE_NO_UNROLL
  for (int vector = 0; vector < size<1>(x); ++vector) {
    CUTE_NO_UNROLL  // or the compiler keeps every tap's address in registers
    for (int r = 0; r < kR; ++r) {
      CUTE_UNROLL
      for (int s = 0; s < kS; ++s) {
        Tensor values = load_pixel(x, vector, left + s, top + r, n);
        Tensor weights = in_registers(weight(_, vector, s, r, k));
        for (int c = 0; c < kDepth; ++c) total += float(values(c)) * float(weights(c));
      }
    }
  }
  out(k, q, p, n) = Element(total);
}

// A thread has kPixels neighbours in a row of the tile. The patch is what the whole tile reads, and
// a span is what one thread reads of a row. Both are whole vectors of four floats.
constexpr int kPixels = 4, kTileH = TILE_H, kTileW = kThreads * kPixels / kTileH;
constexpr int kPatchH = (kTileH - 1) * kStride + kR;
constexpr int kPatchW = round_up((kTileW - 1) * kStride + kS, 4);
using Span = Int<round_up((kPixels - 1) * kStride + kS, 4)>;
using Patch = Layout<Shape<Int<kPatchW>, Int<kPatchH>, Int<kDepth>>>;
using Taps = Layout<Shape<Int<kFilters>, Int<kS>, Int<kR>, Int<kDepth>>>;

struct Staged {
  alignas(16) float taps[cosize_v<Taps>];
  alignas(16) float patch[cosize_v<Patch>];
};

// (PIXEL, S) -> place in a row of the input. Neighbouring pixels' windows overlap.
using Windows = Layout<Shape<Int<kPixels>, Int<kS>>, Stride<Int<kStride>, _1>>;

// Add what one row of one channel gives to a thread's (FILTER, PIXEL) outputs.
template <class Acc, class Row, class RowOfTaps>
__device__ void slide(Acc& acc, const Row& row, const RowOfTaps& sTaps) {
  Tensor windows = make_tensor(row.data(), Windows{});
  CUTE_UNROLL
  for (int s = 0; s < kS; ++s) {
    Tensor weights = in_registers(sTaps(_, s));
    CUTE_UNROLL
    for (int pixel = 0; pixel < kPixels; ++pixel) {
      for (int f = 0; f < kFilters; ++f) acc(f, pixel) += windows(pixel, s) * weights(f);
    }
  }
}

// Step 2's tiles: across an image, down it, and the images.
template <class Out>
__host__ __device__ auto tile_counts(const Out& out) {
  return make_shape(ceil_div(size<2>(out), Int<kTileW>{}), ceil_div(size<3>(out), Int<kTileH>{}),
                    size<4>(out));
}

// Step 2: a block keeps its tile's inputs in shared memory, a few channels at a time.
template <class X, class Weight, class Out>
__global__ void __launch_bounds__(kThreads, 2) halo(X x, Weight weight, Out out) {
  extern __shared__ Staged staged[];
  Tensor sW = make_tensor(make_smem_ptr(staged->taps), Taps{});
  Tensor sX = make_tensor(make_smem_ptr(staged->patch), Patch{});

  const int thread = threadIdx.x, group = blockIdx.y;
  const auto [across, down, n] = idx2crd(int(blockIdx.x), tile_counts(out));
  const auto [left, top] = corner(across * kTileW, down * kTileH);
  const int column = thread % (kTileW / kPixels) * kPixels, line = thread / (kTileW / kPixels);
  const int q = across * kTileW + column, p = down * kTileH + line;
  Tensor tXsX = make_tensor(&sX(column * kStride, line * kStride, 0),  // the part that it reads
                            Shape<Span, Int<kR>, Int<kDepth>>{}, stride(sX));
  Tensor acc = make_tensor<float>(Shape<Int<kFilters>, Int<kPixels>>{});
  clear(acc);

  CUTE_NO_UNROLL
  for (int vector = 0; vector < size<1>(x); ++vector) {
    CUTE_UNROLL
    for (int lap = 0; lap < kPatchW * kPatchH; lap += kThreads) {
      const int h = (lap + thread) / kPatchW, w = (lap + thread) % kPatchW;
      if (h < kPatchH) {
        Tensor values = load_pixel(x, vector, left + w, top + h, n);
        for (int c = 0; c < kDepth; ++c) sX(w, h, c) = values(c);
      }
    }
    CUTE_NO_UNROLL
    for (int i = thread; i < size(sW); i += kThreads) {
      const auto [f, s, r, c] = idx2crd(i, shape(sW));
      sW(i) = weight(c, vector, s, r, group * kFilters + f);
    }
    __syncthreads();  // do not read the patch before every thread has filled its part
    if (q < size<2>(out) && p < size<3>(out)) {
      CUTE_NO_UNROLL
      for (int c = 0; c < kDepth; ++c) {
        CUTE_UNROLL
        for (int r = 0; r < kR; ++r) slide(acc, in_registers(tXsX(_, r, c)), sW(_, _, r, c));
      }
    }
    __syncthreads();  // nor overwrite it while a thread is still reading
  }

  Tensor rounded = make_fragment_like<Element>(acc);
  copy(acc, rounded);
  CUTE_UNROLL
  for (int pixel = 0; pixel < kPixels; ++pixel) {
    if (q + pixel < size<2>(out) && p < size<3>(out)) {
      copy_aligned(rounded(_, pixel), out(_, group, q + pixel, p, n));
    }
  }
}

// Step 3: a thread copies one vector of each tap of a window.
// `columns` is (VECTOR, which vector, S, R, Q, P, N).
template <class X, class Columns>
__global__ void __launch_bounds__(kThreads) im2col(X x, Columns columns) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const auto work = select<1, 4, 5, 6>(shape(columns));
  if (index >= size(work)) return;
  const auto [vector, q, p, n] = idx2crd(index, work);
  const auto [left, top] = corner(q, p);
  CUTE_UNROLL
  for (int r = 0; r < kR; ++r) {
    Tensor taps = make_tensor<Element>(Shape<Int<kDepth>, Int<kS>>{});
    CUTE_UNROLL
    for (int s = 0; s < kS; ++s) copy(load_pixel(x, vector, left + s, top + r, n), taps(_, s));
    copy_aligned(taps, columns(_, vector, _, r, q, p, n));
  }
}

// Steps 3 and 4 share the rest: a GEMM of one producer warp and two consumer warpgroups.
constexpr int kTileM = 128, kTileN = TILE_N, kTileK = 64;
using TileA = Shape<Int<kTileM>, Int<kTileK>>;
using TileB = Shape<Int<kTileN>, Int<kTileK>>;
using TileD = Shape<Int<kTileM>, Int<kTileN>>;
using Mma = decltype(make_tiled_mma(
    GMMA::ss_op_selector<Element, Element, float, Shape<_64, Int<kTileN>, _16>>(),
    Layout<Shape<_2, _1, _1>>{}));

template <class Tile>
using Smem = decltype(tile_to_shape(GMMA::Layout_K_SW128_Atom<Element>{}, Tile{}));

template <class Tile>
__device__ auto swizzled(Element* start, Tile) {
  return make_tensor(make_smem_ptr(start), Smem<Tile>{});
}

struct alignas(1024) Shared {  // the swizzle repeats every 1024 bytes of address
  Element buffers[STAGES * (kTileM + kTileN) * kTileK];
  uint64_t full[STAGES];
  uint64_t empty[STAGES];
};

// A TMA atom, and the shape of the matrix that it loads or stores.
template <class Tma>
struct Tiles {
  Tma tma;
  Shape<int, int> bounds;

  // The tiles in global and in shared memory, each as one mode that TMA copies whole.
  template <class InShared, class Tiler, class At>
  __device__ auto partition(InShared s, Tiler tiler, At at) const {
    Tensor g = local_tile(tma.get_tma_tensor(bounds), tiler, at);
    return tma_partition(tma, group_modes<0, 2>(s), group_modes<0, 2>(g));
  }
};

template <class A, class B, class D>
__global__ void __launch_bounds__(256 + 32)
gemm(__grid_constant__ const A a, __grid_constant__ const B b, __grid_constant__ const D d) {
  extern __shared__ Shared shared[];
  Shared& smem = shared[0];
  Tensor sA = swizzled(smem.buffers, append(TileA{}, Int<STAGES>{}));
  Tensor sB = swizzled(smem.buffers + size(sA), append(TileB{}, Int<STAGES>{}));
  Tensor sD = swizzled(smem.buffers, TileD{});  // the output passes through the idle stages
  // The shuffle tells the compiler that a whole warp has the same value.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int tile_m = blockIdx.x, tile_n = blockIdx.y, steps = get<1>(b.bounds) / kTileK;

  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; ++stage) {
      initialize_barrier(smem.full[stage], 1);
      initialize_barrier(smem.empty[stage], 8);  // reading warps
    }
    cutlass::arch::fence_barrier_init();  // TMA must not count bytes on an uninitialised barrier
  }
  __syncthreads();  // nor may a thread use one

  if (warp == 8) {
    if (!elect_one_sync()) return;
    // A's second mode may be (C, S, R), of which a tile takes only channels.
    using TilerA = conditional_t<STEP == 4, Shape<Int<kTileM>, Shape<Int<kTileK>>>, TileA>;
    auto [tAgA, tAsA] = a.partition(sA, TilerA{}, make_coord(tile_m, _));
    auto [tBgB, tBsB] = b.partition(sB, TileB{}, make_coord(tile_n, _));
    CUTE_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      const int stage = step % STAGES;
      // Do not overwrite a stage that a consumer is still reading.
      wait_barrier(smem.empty[stage], (step / STAGES + 1) % 2);
      set_barrier_transaction_bytes(smem.full[stage], sizeof(smem.buffers) / STAGES);  // and arrive
      copy(a.tma.with(smem.full[stage]), tAgA(_, step), tAsA(_, stage));
      copy(b.tma.with(smem.full[stage]), tBgB(_, step), tBsB(_, stage));
    }
    return;
  }

  auto group_mma = Mma{}.get_slice(warp / 4 * 128);
  Tensor tCrA = group_mma.partition_fragment_A(sA);  // (1, 1, MMA_K, STAGE)
  Tensor tCrB = group_mma.partition_fragment_B(sB);  // descriptors, not values
  Tensor acc = partition_fragment_C(Mma{}, TileD{});
  clear(acc);
  warpgroup_fence_operand(acc);  // the compiler must not move the clearing among the wgmmas
  CUTE_NO_UNROLL
  for (int step = 0; step < steps; ++step) {
    const int stage = step % STAGES;
    wait_barrier(smem.full[stage], step / STAGES % 2);  // do not read a stage before it lands
    warpgroup_arrive();  // wgmma must not overtake ordinary writes to acc
    cute::gemm(Mma{}, tCrA(_, _, _, stage), tCrB(_, _, _, stage), acc);
    warpgroup_commit_batch();
    warpgroup_wait<1>();  // do not release a stage that a wgmma is still reading
    if (step > 0 && threadIdx.x % 32 == 0) arrive_barrier(smem.empty[(step - 1) % STAGES]);
  }
  warpgroup_wait<0>();           // do not read acc while a wgmma is writing it
  warpgroup_fence_operand(acc);  // nor may the compiler move such a read above the wait

  Tensor tCrD = make_fragment_like<Element>(acc);
  copy(acc, tCrD);
  auto r2s = make_tiled_copy_C(Copy_Atom<SM90_U32x4_STSM_N, Element>{}, Mma{});
  auto thread_r2s = r2s.get_slice(threadIdx.x);
  const auto sync_consumers = [] { cutlass::arch::NamedBarrier::sync(256, 0); };
  sync_consumers();  // do not overwrite a stage that the other warpgroup is still reading
  copy(r2s, thread_r2s.retile_S(tCrD), thread_r2s.partition_D(sD));
  tma_store_fence();  // TMA must not read what sD held before this thread's writes
  sync_consumers();   // nor before any other thread's
  if (warp == 0 && elect_one_sync()) {
    auto [tDgD, tDsD] = d.partition(sD, TileD{}, make_coord(tile_m, tile_n));
    copy(d.tma, tDsD, tDgD);
    tma_store_arrive();
    tma_store_wait<0>();  // the block must not give up its shared memory while TMA reads it
  }
}

template <class Op, class Tile, class T>
auto make_tiles(Op op, Tile tile, T* data, int rows, int columns) {
  Tensor matrix = make_tensor(make_gmem_ptr(data), make_shape(rows, columns), LayoutRight{});
  auto tma = make_tma_atom(op, matrix, Smem<Tile>{}, tile);
  return Tiles<decltype(tma)>{tma, shape(matrix)};
}

// Step 4: the tiles of the im2col matrix, which TMA gathers from x as it loads them.
template <class X>
auto make_im2col_tiles(const X& x, int rows, int columns) {
  Tensor pixels = group_modes<0, 3>(make_tensor(x.data(), select<1, 2, 3, 0>(x.layout())));
  const auto padding = make_tuple(PAD_W, PAD_H);
  const auto lower = make_tuple(-PAD_W, -PAD_H);
  const auto upper = make_tuple(PAD_W - (kS - 1), PAD_H - (kR - 1));
  const auto first_tap = make_tuple(0, 0), dilation = make_tuple(1, 1);
  auto tma = make_im2col_tma_copy(SM90_TMA_LOAD_IM2COL{}, pixels, Smem<TileA>{}, TileA{}, lower,
                                  upper, padding, padding, make_tuple(kStride, kStride), first_tap,
                                  dilation);
  return Tiles<decltype(tma)>{tma, {rows, columns}};
}

template <int kLength, class T>
auto vectors(const T& tensor) {
  return flat_divide(tensor, Shape<Int<kLength>>{});
}

// The tensors of conv_case.py, the stream, the case's extents and the SMs.
struct Problem {
  const Element *x, *weight;
  Element *columns, *out;
  cudaStream_t stream;
  int n, h, w, c, k;
  int sm_count;
};

void launch(Problem p) {
  const auto run = [&](auto kernel, dim3 grid, int threads, int bytes, auto... arguments) {
    lab::check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
    kernel<<<grid, threads, bytes, p.stream>>>(arguments...);
  };
  const int out_h = (p.h + 2 * PAD_H - kR) / kStride + 1;
  const int out_w = (p.w + 2 * PAD_W - kS) / kStride + 1;
  Tensor x = make_tensor(make_gmem_ptr(p.x), make_shape(p.c, p.w, p.h, p.n));
  Tensor weight = make_tensor(make_gmem_ptr(p.weight), make_shape(p.c, Int<kS>{}, Int<kR>{}, p.k));
  Tensor out = make_tensor(make_gmem_ptr(p.out), make_shape(p.k, out_w, out_h, p.n));
#if STEP <= 3
  Tensor mX = vectors<kDepth>(x);
  Tensor mW = vectors<kDepth>(weight);
#endif
#if STEP == 1
  run(direct<decltype(mX), decltype(mW), decltype(out)>, ceil_div(size(out), int{kThreads}),
      kThreads, 0, mX, mW, out);
#elif STEP == 2
  Tensor mOut = vectors<kFilters>(out);
  const dim3 grid(size(tile_counts(mOut)), size<1>(mOut));
  run(halo<decltype(mX), decltype(mW), decltype(mOut)>, grid, kThreads, sizeof(Staged), mX, mW,
      mOut);
#else
  const int m = size(out) / p.k, n = p.k, k = size(weight) / p.k;
#if STEP == 3
  Tensor windows = make_tensor(make_gmem_ptr(p.columns),
                               tuple_cat(take<0, 4>(shape(mW)), take<1, 4>(shape(out))));
  run(im2col<decltype(mX), decltype(windows)>, ceil_div(m * size<1>(mX), int{kThreads}), kThreads,
      0, mX, windows);
  auto a = make_tiles(SM90_TMA_LOAD{}, TileA{}, p.columns, m, k);
#else
  auto a = make_im2col_tiles(x, m, k);
#endif
  auto b = make_tiles(SM90_TMA_LOAD{}, TileB{}, p.weight, n, k);
  auto d = make_tiles(SM90_TMA_STORE{}, TileD{}, p.out, m, n);
  const dim3 grid(ceil_div(m, Int<kTileM>{}), ceil_div(n, Int<kTileN>{}));
  run(::gemm<decltype(a), decltype(b), decltype(d)>, grid, 256 + 32, sizeof(Shared), a, b, d);
#endif
}
LAB_EXPORT(launch)
