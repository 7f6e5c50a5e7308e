// Runs a grid on the host, each thread as a coroutine.
//
// The order is as unfair as CUDA allows. A lane runs until it must wait for its warp, and a warp
// until it must wait for its block. Every other launch goes backwards. So a missing barrier shows.
#undef _FORTIFY_SOURCE  // It forbids jumps between stacks.
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstring>

#include "shim.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

enum State { READY, AT_WARP, AT_BLOCK, DONE };

struct Thread {
  jmp_buf place;
  State state;
  bool born;
  int exchanges;
  char stack[32 << 10];
};

constexpr int SHARED_BYTES = 48 << 10, GUARD = 1024;
Thread threads[1024];
Offer offers[32][2][32];  // Two sets take turns, so that an exchange needs only one wait.
alignas(16) unsigned char shared[SHARED_BYTES + GUARD];
jmp_buf scheduler;
void (*kernel)(void**);
void** arguments;
const char* failure;
int votes, counted;
bool backwards;

void pause(State state) {
  Thread& self = threads[threadIdx.x];
  self.state = state;
  if (!_setjmp(self.place)) _longjmp(scheduler, 1);
}

void live() {
  while (true) kernel(arguments), pause(DONE);
}

void resume(int index) {
  Thread& thread = threads[index];
  threadIdx = {unsigned(index), 0, 0};
  if (_setjmp(scheduler)) return;
  if (thread.born) _longjmp(thread.place, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = thread.stack, context.uc_stack.ss_size = sizeof thread.stack;
  makecontext(&context, live, 0);
  thread.born = true;
  setcontext(&context);
}

int nth(int i, int count) { return backwards ? count - 1 - i : i; }

// Whether the warp has stopped at a barrier, rather than ended.
bool run_warp(int warp) {
  while (!failure) {
    int counts[4] = {};
    for (int i = 0; i < 32; i++) {
      const int index = 32 * warp + nth(i, 32);
      if (threads[index].state != DONE) resume(index);
      counts[threads[index].state]++;
    }
    if (!counts[AT_WARP]) return counts[AT_BLOCK];
    if (counts[AT_WARP] < 32) failure = "only some lanes reached a step of the whole warp";
  }
  return false;
}

void run_block(int shared_bytes) {
  memset(shared, 0xff, shared_bytes + GUARD);
  for (unsigned i = 0; i < blockDim.x; i++) threads[i].state = READY, threads[i].exchanges = 0;
  for (bool waiting = true; waiting; counted = votes) {
    waiting = false, votes = 0;
    for (unsigned i = 0; i < blockDim.x / 32; i++) waiting |= run_warp(nth(i, blockDim.x / 32));
  }
  for (int i = 0; i < GUARD; i++)
    if (shared[shared_bytes + i] != 0xff) failure = "a write lies beyond the shared memory";
}

}  // namespace

// Gives what went wrong, if anything.
extern "C" const char* launch(void (*function)(void**), void** values, unsigned x, unsigned y,
                              unsigned z, unsigned block, int shared_bytes) {
  if (shared_bytes > SHARED_BYTES) return "too much shared memory";
  kernel = function, arguments = values, failure = nullptr, backwards = !backwards;
  gridDim = {x, y, z}, blockDim = {block, 1, 1};
  for (unsigned i = 0; i < x * y * z && !failure; i++) {
    const unsigned number = nth(i, x * y * z);
    blockIdx = {number % x, number / x % y, number / x / y};
    run_block(shared_bytes);
  }
  if (failure)
    for (Thread& thread : threads) thread.born = false;
  return failure;
}

const Offer* exchange(unsigned mask, const void* offer, int nbytes) {
  if (mask != ~0u) failure = "only whole warps are emulated";
  Offer* all = offers[threadIdx.x / 32][threads[threadIdx.x].exchanges++ % 2];
  memcpy(all + threadIdx.x % 32, offer, nbytes);
  pause(AT_WARP);
  return all;
}

int __syncthreads_count(int predicate) {
  votes += predicate != 0;
  pause(AT_BLOCK);
  return counted;
}

unsigned __ballot_sync(unsigned mask, int predicate) {
  const Offer* all = exchange(mask, &predicate, sizeof predicate);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; lane++) bits |= unsigned(all[lane].words[0] != 0) << lane;
  return bits;
}

void* shared_memory() { return shared; }

float half_to_float(unsigned short bits) {
  const unsigned sign = (bits & 0x8000) << 16, rest = (bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return bits_as<float>(sign | 0x7f800000 | rest);
  const float size = bits & 0x7c00 ? bits_as<float>(rest + (112 << 23)) : (bits & 1023) * 0x1p-24f;
  return sign ? -size : size;
}

unsigned short float_to_half(float x) {
  const unsigned sign = bits_as<unsigned>(x) >> 16 & 0x8000, bits = bits_as<unsigned>(fabsf(x));
  if (x != x) return 0x7fff;
  if (fabsf(x) >= 65520) return sign | 0x7c00;
  if (fabsf(x) < 0x1p-14f) return sign | unsigned(rintf(fabsf(x) * 0x1p24f));
  return sign | (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

// The strides, from (lane, value) to a column-major index, are CUTLASS's for SM80_16x8x16.
void multiply_tiles(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
                    unsigned b1) {
  static float a[16 * 16], b[8 * 16];
  const Offer own = {{a0, a1, a2, a3, b0, b1}};
  const Offer* all = exchange(~0u, &own, sizeof own);
  const int lane = threadIdx.x % 32;
  if (lane == nth(0, 32))  // the first to wake
    for (int other = 0; other < 32; other++)
      for (int v = 0; v < 12; v++) {
        const float x = half_to_float(all[other].words[v / 2] >> v % 2 * 16);
        if (v < 8) a[other % 4 * 32 + other / 4 + v % 2 * 16 + v / 2 % 2 * 8 + v / 4 * 128] = x;
        else b[other % 4 * 16 + other / 4 + v % 2 * 8 + v / 2 % 2 * 64] = x;
      }
  for (int v = 0; v < 4; v++) {
    const int index = lane % 4 * 32 + lane / 4 + v % 2 * 16 + v / 2 * 8;
    float sum = 0;
    for (int k = 0; k < 16; k++) sum += a[index % 16 + 16 * k] * b[index / 16 + 8 * k];
    c[v] += sum;
  }
}

unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = 1ULL * high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++)
    result |= unsigned(bytes >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}

int __dp4a(int a, int b, int c) {
  for (int i = 0; i < 32; i += 8) c += (signed char)(a >> i) * (signed char)(b >> i);
  return c;
}

void sincospif(float x, float* sine, float* cosine) {
  *sine = std::sin(M_PI * x), *cosine = std::cos(M_PI * x);
}
