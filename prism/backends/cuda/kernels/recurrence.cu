// Ops whose state has a fixed size. blockIdx.y is a piece, and a span's first piece does all of it.
#include "finish.cuh"

struct Convolve {
  Finish finish;
  const float* x;
  const float* weights;
  long long state;  // where the last `taps - 1` rows lie in the recurrent page
  int taps;
};

// A block takes 32 channels, and its warps share out the tokens.
KERNEL(512) convolve(const Convolve op, const Piece* pieces) {
  const Piece piece = pieces[blockIdx.y];
  if (piece.position != piece.start) return;
  const int channels = op.finish.width, channel = blockIdx.x * 32 + lane_number();
  const int count = piece.end - piece.start, kept = op.taps - 1;
  float* state = reinterpret_cast<float*>(piece.recurrent + op.state) + channel;
  const auto at = [&](int token) {
    if (token >= 0) return op.x[(piece.row + token) * channels + channel];
    return piece.start ? state[(kept + token) * channels] : 0;
  };
  for (int token = warp_number(); token < count && channel < channels; token += warp_count()) {
    float x = 0;
    for (int tap = 0; tap < op.taps; tap++)
      x += op.weights[tap * channels + channel] * at(token - kept + tap);
    finish_one(op.finish, x, piece.row + token, channel);
  }
  __syncthreads();
  if (warp_number() == 0 && channel < channels)
    for (int row = 0; row < kept; row++) state[row * channels] = at(count - kept + row);
}

struct Recur {
  Finish finish;
  const float* query;
  const float* key;
  const float* value;
  const float* decay;
  const float* rate;
  long long state;  // where [head, value, KEY_WIDTH] lies in the recurrent page
  int heads, key_heads, key_width, delta, tiled;
};

// A warp keeps one column of a head's state in its registers, and takes it through the span.
KERNEL(128) recur(const Recur op, const Piece* pieces) {
  constexpr int OWN = KEY_WIDTH / 32;
  const Piece piece = pieces[blockIdx.y];
  const int width = op.finish.width, head = warp_in_grid() / width, column = warp_in_grid() % width;
  if (piece.position != piece.start || head >= op.heads) return;
  const int key_head = op.tiled ? head % op.key_heads : head / (op.heads / op.key_heads);
  const int lane = lane_number(), end = piece.row + piece.end - piece.start;
  float* stored = reinterpret_cast<float*>(piece.recurrent + op.state) + warp_in_grid() * KEY_WIDTH;
  float state[OWN];
  UNROLL for (int i = 0; i < OWN; i++) state[i] = piece.start ? stored[32 * i + lane] : 0;

  // Each lane fetches and finishes one of 32 tokens, which keeps that off the chain between them.
  for (int first = piece.row; first < end; first += 32) {
    const int own = min(first + lane, end - 1) * op.heads + head;
    const float fades = expf(op.decay[own]), rates = op.rate[own];
    const float values = op.value[1LL * own * width + column];
    float result = 0;
    for (int t = 0; t < min(32, end - first); t++) {
      const long long start = (1LL * (first + t) * op.key_heads + key_head) * op.key_width;
      const float fade = __shfl_sync(ALL_LANES, fades, t);
      float key[OWN], query[OWN], held = 0, answer = 0;
      UNROLL for (int i = 0; i < OWN; i++) {
        const int at = 32 * i + lane;
        key[i] = at < op.key_width ? op.key[start + at] : 0;
        query[i] = at < op.key_width ? op.query[start + at] : 0;
        state[i] *= fade, held += key[i] * state[i];
      }
      float change = __shfl_sync(ALL_LANES, values, t);
      if (op.delta) change -= fold_warp(held, Sum());
      change *= __shfl_sync(ALL_LANES, rates, t);
      UNROLL for (int i = 0; i < OWN; i++)
        state[i] += key[i] * change, answer += query[i] * state[i];
      answer = fold_warp(answer, Sum());
      if (lane == t) result = answer;
    }
    if (first + lane < end) finish_one(op.finish, result, own, column);
  }
  UNROLL for (int i = 0; i < OWN; i++) stored[32 * i + lane] = state[i];
}
