// What the kernels use of CUDA, for a host compiler. It includes nothing, so that builds are quick.
#pragma once

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __shared__ static  // One block runs at a time.

struct dim3 { unsigned x, y, z; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(8) float2 { float x, y; };
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

// These are in threads.cpp.
struct Offer { alignas(8) unsigned words[6]; };
const Offer* exchange(unsigned mask, const void* offer, int nbytes);  // gives every lane's
int __syncthreads_count(int predicate);
void* shared_memory();
float half_to_float(unsigned short bits);
unsigned short float_to_half(float x);
void multiply_tiles(float (&c)[4], unsigned, unsigned, unsigned, unsigned, unsigned, unsigned);
unsigned __ballot_sync(unsigned mask, int predicate);
unsigned __byte_perm(unsigned low, unsigned high, unsigned selector);
int __dp4a(int a, int b, int c);
void sincospif(float x, float* sine, float* cosine);

extern "C" float expf(float), log1pf(float), fabsf(float), fmaxf(float, float), sqrtf(float);
extern "C" float rintf(float);
extern "C" double rint(double);

template <class To, class From> To bits_as(const From& x) {
  To y;
  __builtin_memcpy(&y, &x, sizeof y);
  return y;
}

template <class T> T __shfl_sync(unsigned mask, T x, int lane) {
  return bits_as<T>(exchange(mask, &x, sizeof x)[lane % 32]);
}

template <class T> T __shfl_xor_sync(unsigned mask, T x, int distance) {
  return __shfl_sync(mask, x, threadIdx.x ^ distance);
}

template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcs(const T* address) { return *address; }
inline void __syncwarp() { exchange(~0u, "", 0); }
inline void __syncthreads() { __syncthreads_count(0); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline float __expf(float x) { return expf(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline int __float2int_rn(float x) { return x == x ? int(rintf(x)) : 0; }
inline float __uint_as_float(unsigned x) { return bits_as<float>(x); }
inline unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline float2 make_float2(float x, float y) { return {x, y}; }

// As in a real launch, arguments come as pointers to their bytes.
template <class... Parameters> struct Entry {
  static constexpr int sizes[] = {sizeof(Parameters)..., 0};
  void (*kernel)(Parameters...);

  template <class T> static T next(void**& arguments) {
    T x;
    __builtin_memcpy(&x, *arguments++, sizeof x);
    return x;
  }

  struct Call {  // Braces make the order of evaluation left to right.
    Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };

  void operator()(void** arguments) const { Call{kernel, next<Parameters>(arguments)...}; }
};

template <class... Parameters> Entry<Parameters...> entry(void (*kernel)(Parameters...)) {
  return {kernel};
}

#define EXPORT(name, threads)                                              \
  extern "C" void run_##name(void** arguments) { entry(name)(arguments); } \
  extern "C" const int* sizes_##name() { return entry(name).sizes; }       \
  extern "C" int threads_##name() { return threads; }
