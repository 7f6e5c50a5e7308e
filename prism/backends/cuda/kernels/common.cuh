// A kernel's first argument is a struct, which Python fills in by reading its declaration here.
// A null pointer means that an operand is absent. Blocks are whole warps, along x.
#include "intrinsics.cuh"

#define DEVICE __device__ __forceinline__
// The most threads in a block. The compiler may share all of a processor's registers among them.
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)
#define UNROLL _Pragma("unroll")

constexpr unsigned ALL_LANES = 0xffffffff;

// Up to 16 neighbouring tokens of one sequence.
struct Piece {
  long long row, count, position;
  long long start, end;  // of the span that they are part of
  char* const* pages;
  char* const* window_pages;
  char* recurrent;
};

// The type INT8 of the fusion pass.
struct alignas(16) Group {
  int quads[8];
  float scale;
  int sum, half_sums[2];
};

DEVICE int lane_number() { return threadIdx.x % 32; }
DEVICE int warp_number() { return threadIdx.x / 32; }
DEVICE int warp_count() { return blockDim.x / 32; }
DEVICE int warp_in_grid() { return blockIdx.x * warp_count() + warp_number(); }
DEVICE float infinity() { return __uint_as_float(0x7f800000); }

DEVICE unsigned two_halves(float low, float high) {
  return float_to_half(low) | unsigned(float_to_half(high)) << 16;
}

// An integer in the same order as the floats. NaN is highest, and none is 0.
DEVICE unsigned rank_of(float x) {
  const unsigned bits = __float_as_uint(x + 0.0f);
  return x != x ? 0xffffffff : bits >> 31 ? ~bits : bits | 0x80000000;
}

// Magnitudes compare as integers, and then a NaN is not lost.
DEVICE unsigned magnitude_bits(float x) { return __float_as_uint(x) & 0x7fffffff; }

struct Sum {
  template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Largest {
  template <class T> DEVICE T operator()(T a, T b) const { return a > b ? a : b; }
};

// Each run of LANES lanes gets its own result.
template <int LANES = 32, class T, class Fold> DEVICE T fold_warp(T x, Fold fold) {
  UNROLL for (int distance = 1; distance < LANES; distance *= 2)
    x = fold(x, __shfl_xor_sync(ALL_LANES, x, distance));
  return x;
}

template <class T, class Fold> DEVICE T fold_block(T x, Fold fold, T neutral) {
  __shared__ T of_warps[32];
  x = fold_warp(x, fold);
  if (lane_number() == 0) of_warps[warp_number()] = x;
  __syncthreads();
  x = lane_number() < warp_count() ? of_warps[lane_number()] : neutral;
  __syncthreads();
  return fold_warp(x, fold);
}

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + expf(-x)); }
DEVICE float squash(float x) { return 2.0f * sigmoid(2.0f * x) - 1.0f; }  // tanh
