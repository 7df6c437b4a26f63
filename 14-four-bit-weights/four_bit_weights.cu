// out = X W^T for a few rows of X, where W has 4-bit codes and a scale for each 128 of a row.
#include <cuda_bf16.h>
#include <cutlass/arch/barrier.h>

#include "lab.cuh"

using namespace cute;
using Element = bfloat16_t;

constexpr int kRows = 64, kGroup = 128;  // a slab of W has one wgmma's rows, and one group of each
constexpr int kZero = 8;                 // the code of the weight 0
using TileW = Shape<Int<kRows>, Int<kGroup>>;
using TileX = Shape<Int<TOKENS>, Int<kGroup>>;

// The kernel computes out^T = W X^T, so that W is operand A and the tokens are wgmma's N.
using Atom = Shape<Int<kRows>, Int<TOKENS>, _16>;
using Mma = decltype(make_tiled_mma(
    conditional_return<(STEP >= 3)>(GMMA::rs_op_selector<Element, Element, float, Atom>(),
                                    GMMA::ss_op_selector<Element, Element, float, Atom>())));

template <class Tile>
using Smem = decltype(tile_to_shape(GMMA::Layout_K_SW128_Atom<Element>{}, Tile{}));

// four_bit_case.py decides the order of the codes.
struct alignas(16) Slab {
  uint32_t codes[kRows * kGroup / 8];
  uint32_t scales[kRows / 2];  // word i has the scales of the two rows of threads 4i to 4i + 3
};
struct Wide {  // the same weights in bf16
  Element values[kRows * kGroup];
};
using Stored = conditional_t<STEP == 1, Wide, Slab>;

struct alignas(1024) Shared {  // the swizzle repeats every 1024 bytes of address
#if STEP == 2
  Wide unpacked[CONSUMERS];
#endif
  Element x[STAGES][TOKENS * kGroup];
  Stored w[STAGES][CONSUMERS];
  uint64_t full[STAGES];
  uint64_t empty[STAGES];
};

template <class Tile>
__device__ auto swizzled(Element* tile) {
  return make_tensor(make_smem_ptr(tile), Smem<Tile>{});
}

// The tiles of a bf16 matrix, for TMA, which loads zeros past the last row.
template <class Tma, class Tile>
struct Tiles {
  Tma tma;
  Shape<int, int> bounds;

  __device__ void load(Element* buffer, uint64_t& full, int tile, int group) const {
    Tensor g = local_tile(tma.get_tma_tensor(bounds), Tile{}, make_coord(tile, group));
    auto [tXgX, tXsX] =
        tma_partition(tma, group_modes<0, 2>(swizzled<Tile>(buffer)), group_modes<0, 2>(g));
    copy(tma.with(full), tXgX, tXsX);
  }
};

// From here on, a pair is two bf16 numbers in one register.
__device__ nv_bfloat162 as_pair(uint32_t bits) { return reinterpret_cast<nv_bfloat162&>(bits); }
__device__ uint32_t as_bits(nv_bfloat162 pair) { return reinterpret_cast<uint32_t&>(pair); }

// The scale of the first (half = 0) or the second row in a word of scales, twice.
__device__ uint32_t spread(uint32_t scales, int half) {
  return __byte_perm(scales, 0, half ? 0x3232 : 0x1010);
}

// The plain conversion: the pair of weights whose codes are the low byte of `codes`.
__device__ uint32_t convert(uint32_t codes, uint32_t scale) {
  const float first = int(codes & 15) - kZero, second = int(codes >> 4 & 15) - kZero;
  return as_bits(__hmul2(__floats2bfloat162_rn(first, second), as_pair(scale)));
}

// The bit trick: the pair of weights whose codes are the low nibbles of the halves of `codes`.
__device__ uint32_t splice(uint32_t codes, uint32_t scale) {
  constexpr uint32_t kMask = 0x000F000F, kMagic = 0x43004300;  // 128, whose last bit is worth 1
  constexpr uint32_t kBias = kMagic | kZero * 0x00010001;      // 136
  uint32_t biased;  // (codes & kMask) | kMagic, which is 128 + code
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(biased) : "r"(codes), "n"(kMask), "n"(kMagic));
  return as_bits(__hmul2(__hsub2(as_pair(biased), as_pair(kBias)), as_pair(scale)));
}

// Step 2: a warpgroup writes a slab out in bf16. A thread turns a word into 16 bytes, eight times.
__device__ void unpack_to_shared(const Slab& slab, Wide& wide, int thread) {
  Tensor sW = as_position_independent_swizzle_tensor(swizzled<TileW>(wide.values));
  CUTE_UNROLL
  for (int i = 0; i < 8; ++i) {
    const int row = thread / 16 + 8 * i;
    const uint32_t word = slab.codes[thread + 128 * i];
    const uint32_t scale = spread(slab.scales[thread / 16 + i / 2 * 8], i % 2);
    Tensor pairs = make_tensor<uint32_t>(_4{});
    for (int j = 0; j < 4; ++j) pairs(j) = convert(word >> 8 * j, scale);
    copy_aligned(recast<Element>(pairs), local_tile(sW(row, _), Shape<_8>{}, thread % 16));
  }
}

// Step 3: a thread picks the bytes of its own fragment out of the rows.
template <class Pairs>
__device__ void unpack_rows(const Slab& slab, Pairs& pairs, int thread) {
  Tensor tCcW = Mma{}.get_slice(thread).partition_A(make_identity_tensor(TileW{}));
  const auto bytes = reinterpret_cast<const uint8_t*>(slab.codes);
  const uint32_t scales = slab.scales[thread / 4];
  CUTE_UNROLL
  for (int i = 0; i < 32; ++i) {
    const auto [row, column] = tCcW(2 * i);
    pairs(i) = convert(bytes[row * (kGroup / 2) + column / 2], spread(scales, i % 2));
  }
}

// Steps 4 and 5: a thread's codes are two vectors of four words, and a word is one wgmma's.
template <class Pairs>
__device__ void unpack_vectors(const Slab& slab, Pairs& pairs, int thread) {
  const auto vectors = reinterpret_cast<const uint4*>(slab.codes);
  const uint4 low = vectors[thread], high = vectors[128 + thread];
  const uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  const uint32_t scales = slab.scales[thread / 4];
  CUTE_UNROLL
  for (int i = 0; i < 32; ++i) {
    const uint32_t word = words[i / 4], scale = spread(scales, i % 2);
    pairs(i) = STEP == 4 ? convert(word >> i % 4 * 8, scale) : splice(word >> i % 4 * 4, scale);
  }
}

// acc += a b^T, as one group of wgmmas that has finished on return.
template <class A, class B, class Acc>
__device__ void multiply(const A& a, const B& b, Acc& acc) {
  warpgroup_fence_operand(acc);  // the compiler must not move a write to acc among the wgmmas
  warpgroup_arrive();            // wgmma must not overtake ordinary writes to acc, or to a
  gemm(Mma{}, a, b, acc);
  warpgroup_commit_batch();
  warpgroup_wait<0>();           // do not touch acc, or the operands, while a wgmma uses them
  warpgroup_fence_operand(acc);  // nor may the compiler move such an access above the wait
}

// One thread fills each stage with a tile of X and a slab for each consumer.
template <class TilesX, class Weights>
__device__ void produce(Shared& smem, const TilesX& x, const Weights& w, unsigned groups) {
  CUTE_NO_UNROLL
  for (unsigned group = 0; group < groups; ++group) {
    const int stage = group % STAGES;
    // Do not overwrite a stage that a consumer is still reading.
    wait_barrier(smem.empty[stage], (group / STAGES + 1) % 2);
    uint64_t& full = smem.full[stage];
    set_barrier_transaction_bytes(full, sizeof(smem.x[0]) + sizeof(smem.w[0]));  // and arrive
    for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      const int band = blockIdx.x * CONSUMERS + consumer;
      auto* slab = &smem.w[stage][consumer];
      if constexpr (STEP == 1) {
        w.load(reinterpret_cast<Element*>(slab), full, band, group);
      } else {  // a slab is contiguous, so its copy needs no tensor map
        SM90_BULK_COPY_G2S::copy(w + band * groups + group, &full, slab, sizeof(Slab));
      }
    }
    x.load(smem.x[stage], full, blockIdx.y, group);
  }
}

// One warpgroup takes a band of 64 rows of W through all its groups.
__device__ void consume(Shared& smem, Element* out, int m, int n, unsigned groups, int consumer) {
  const int thread = threadIdx.x % 128;
  auto group_mma = Mma{}.get_slice(0);
  Tensor tCrC = partition_fragment_C(Mma{}, select<0, 1>(Atom{}));
  clear(tCrC);

  CUTE_NO_UNROLL
  for (unsigned group = 0; group < groups; ++group) {
    const int stage = group % STAGES;
    auto& slab = smem.w[stage][consumer];
    Tensor tCrX = group_mma.partition_fragment_B(swizzled<TileX>(smem.x[stage]));  // descriptors
    wait_barrier(smem.full[stage], group / STAGES % 2);  // do not read a stage before it lands
#if STEP == 1
    Tensor tCrW = group_mma.partition_fragment_A(swizzled<TileW>(slab.values));
#elif STEP == 2
    const auto sync_warpgroup = [&] { cutlass::arch::NamedBarrier::sync(128, consumer); };
    Wide& wide = smem.unpacked[consumer];
    sync_warpgroup();  // do not overwrite what another warp's wgmma is still reading
    unpack_to_shared(slab, wide, thread);
    tma_store_fence();  // wgmma, like TMA, must not read what was there before these writes
    sync_warpgroup();   // nor before any other thread's
    Tensor tCrW = group_mma.partition_fragment_A(swizzled<TileW>(wide.values));
#else
    Tensor tCrW = make_tensor<Element>(partition_shape_A(Mma{}, TileW{}));  // ((2, 2, 2), 1, 8)
    Tensor pairs = recast<uint32_t>(tCrW);
    STEP == 3 ? unpack_rows(slab, pairs, thread) : unpack_vectors(slab, pairs, thread);
    warpgroup_fence_operand(pairs);  // the compiler must not move these writes among the wgmmas
#endif
    multiply(tCrW, tCrX, tCrC);
    __syncwarp();  // do not release a stage whose codes another lane is still reading
    if (thread % 32 == 0) arrive_barrier(smem.empty[stage]);
  }

  // The accumulator is a tile of out^T.
  Tensor tCcC = Mma{}.get_slice(thread).partition_C(make_identity_tensor(select<0, 1>(Atom{})));
  CUTE_UNROLL
  for (int i = 0; i < size(tCrC); ++i) {
    const int row = (blockIdx.x * CONSUMERS + consumer) * kRows + get<0>(tCcC(i));
    const int token = blockIdx.y * TOKENS + get<1>(tCcC(i));
    if (token < m && row < n) out[token * n + row] = Element(tCrC(i));
  }
}

template <class TilesX, class Weights>
__global__ void __launch_bounds__(128 * CONSUMERS + 32)
layer(__grid_constant__ const TilesX x, __grid_constant__ const Weights w, Element* out, int n) {
  extern __shared__ __align__(1024) char shared[];
  auto& smem = *reinterpret_cast<Shared*>(shared);
  // The shuffle tells the compiler that a whole warp has the same value.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int m = get<0>(x.bounds), groups = get<1>(x.bounds) / kGroup;

  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; ++stage) {
      initialize_barrier(smem.full[stage], 1);
      initialize_barrier(smem.empty[stage], 4 * CONSUMERS);  // reading warps
    }
    cutlass::arch::fence_barrier_init();  // TMA must not count bytes on an uninitialised barrier
  }
  __syncthreads();  // nor may a thread use one

  if (warp < 4 * CONSUMERS) {
    consume(smem, out, m, n, groups, warp / 4);
  } else if (elect_one_sync()) {
    produce(smem, x, w, groups);
  }
}

// The tensors of four_bit_case.py, the stream, the case's extents and the SMs.
struct Problem {
  const Element* x;
  const void* w;
  Element* out;
  cudaStream_t stream;
  int m, n, k;
  int sm_count;
};

template <class Tile>
auto make_tiles(const void* data, int rows, int k) {
  Tensor matrix = make_tensor(make_gmem_ptr(static_cast<const Element*>(data)),
                              make_shape(rows, k), LayoutRight{});
  auto tma = make_tma_atom(SM90_TMA_LOAD{}, matrix, Smem<Tile>{}, Tile{});
  return Tiles<decltype(tma), Tile>{tma, shape(matrix)};
}

void launch(Problem p) {
  auto x = make_tiles<TileX>(p.x, p.m, p.k);
#if STEP == 1
  auto w = make_tiles<TileW>(p.w, p.n, p.k);
#else
  auto w = static_cast<const Slab*>(p.w);
#endif
  const auto kernel = layer<decltype(x), decltype(w)>;
  const dim3 grid(ceil_div(p.n, kRows * CONSUMERS), ceil_div(p.m, TOKENS));
  lab::check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
  kernel<<<grid, 128 * CONSUMERS + 32, sizeof(Shared), p.stream>>>(x, w, p.out, p.n);
}
LAB_EXPORT(launch)
