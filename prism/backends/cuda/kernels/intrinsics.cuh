// All that is written in PTX. The tests' emulator has its own versions of these.
#ifdef __CUDACC__

__device__ inline float half_to_float(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

__device__ inline unsigned short float_to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

// The warp adds a[16 x 16] b[16 x 8] to c[16 x 8]. Lane 4g + t holds:
//   a0, a1   rows g and g + 8, at depths 2t and 2t + 1     a2, a3   the same, 8 deeper
//   b0       column g, at depths 2t and 2t + 1             b1       the same, 8 deeper
//   c0, c1   row g, columns 2t and 2t + 1                  c2, c3   the same of row g + 8
__device__ inline void multiply_tiles(
    float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int deeper = 0; deeper < 2; deeper++)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
                 " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(deeper ? a2 : a0), "r"(deeper ? a3 : a1), "r"(deeper ? b1 : b0));
#endif
}

// The shared memory whose size the launch gave.
__device__ inline void* shared_memory() {
  extern __shared__ uint4 memory[];
  return memory;
}

#endif
