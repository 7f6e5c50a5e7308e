// Finding the highest scores: of experts, and of tokens.
#include "common.cuh"

struct Route {
  const float* scores;
  int* choices;
  int experts, slots;
};

// A warp for each token. Each round finds the best that ranks below the last, so even NaN gives
// valid, distinct experts.
KERNEL(32) route(const Route op) {
  const float* scores = op.scores + 1LL * blockIdx.x * op.experts;
  unsigned long long last = ~0ULL;
  for (int slot = 0; slot < op.slots; slot++) {
    unsigned long long best = 0;
    for (int expert = lane_number(); expert < op.experts; expert += 32) {
      const unsigned long long key = 1ULL * rank_of(scores[expert]) << 32 | ~unsigned(expert + 1);
      if (key < last && key > best) best = key;
    }
    last = fold_warp(best, Largest());
    if (lane_number() == 0) op.choices[blockIdx.x * op.slots + slot] = ~unsigned(last) - 1;
  }
}

struct Sort {
  const int* choices;
  int* order;
};

// Lists the rows [token, slot] in tiles of TILE that share an expert, with -1 for an empty place.
// A warp for each expert. With a spare tile for each, none needs to know how the others fill
// theirs, and there are rows / TILE + experts in all.
KERNEL(32) sort(const Sort op, int rows) {
  const int expert = blockIdx.x, lane = lane_number();
  int before = 0, through = 0;
  for (int row = lane; row < rows; row += 32)
    before += op.choices[row] < expert, through += op.choices[row] <= expert;
  int place = (fold_warp(before, Sum()) / TILE + expert) * TILE;
  const int end = (fold_warp(through, Sum()) / TILE + expert + 1) * TILE;
  for (int first = 0; first < rows; first += 32) {
    const bool chosen = first + lane < rows && op.choices[first + lane] == expert;
    const unsigned all = __ballot_sync(ALL_LANES, chosen);
    if (chosen) op.order[place + __popc(all & ((1u << lane) - 1))] = first + lane;
    place += __popc(all);
  }
  if (place + lane < end) op.order[place + lane] = -1;
}

struct Weigh {
  const float* scores;
  const int* choices;
  float* result;
  int experts, slots, normalised;
  float eps, scale;
};

KERNEL(32) weigh(const Weigh op) {
  const float* scores = op.scores + 1LL * blockIdx.x * op.experts;
  const int first = blockIdx.x * op.slots, end = first + op.slots;
  float total = 0;
  for (int at = first + lane_number(); at < end; at += 32) total += scores[op.choices[at]];
  total = op.normalised ? fold_warp(total, Sum()) + op.eps : 1;
  for (int at = first + lane_number(); at < end; at += 32)
    op.result[at] = op.scale * scores[op.choices[at]] / total;
}

struct Shortlist {
  const float* x;
  float* result;  // in the host's memory, which is full of -inf
  int width;
};

// Sends the host a row's `best` highest values, and a few more. Each thread finds the peak of its
// share, and at least `best` values must reach the `best`th highest peak.
KERNEL(1024) shortlist(const Shortlist op, int best) {
  const float* __restrict__ x = op.x + 1LL * blockIdx.x * op.width;
  float* __restrict__ result = op.result + 1LL * blockIdx.x * op.width;
  unsigned peak = 0, floor = 0;
  _Pragma("unroll 16") for (int at = threadIdx.x; at < op.width; at += blockDim.x)
    peak = Largest()(peak, rank_of(x[at]));
  for (unsigned bit = 1u << 31; bit; bit /= 2)
    if (__syncthreads_count(peak >= (floor | bit)) >= best) floor |= bit;
  if (peak < floor) return;
  constexpr int TOGETHER = 16;
  for (int first = threadIdx.x; first < op.width; first += TOGETHER * blockDim.x) {
    float values[TOGETHER];
    UNROLL for (int i = 0; i < TOGETHER; i++)
      values[i] = x[min(int(first + i * blockDim.x), op.width - 1)];
    UNROLL for (int i = 0; i < TOGETHER; i++) {
      const int at = first + i * blockDim.x;
      if (at < op.width && rank_of(values[i]) >= floor) result[at] = values[i];
    }
  }
}
