// Paged attention on tensor cores, for prompts and decodes alike.
//
// A page holds tiles of 32 positions in halves, for each head. They are stored as the lanes want
// them for `multiply_tiles`, so that 16-byte loads go straight to registers:
//   keys    [KEY_WIDTH / 32][position][32 dimensions]
//   values  [VALUE_WIDTH][32 positions, in the order of `value_place`]
// Both widths are padded. Pages start as zeros, since a masked value is still multiplied by 0.
#include "finish.cuh"
#include "rope.cuh"

constexpr int TILE_HALVES = 32 * (KEY_WIDTH + VALUE_WIDTH);
constexpr float LOWEST = -1e30f;  // finite, so that two of them can be subtracted

struct Heads {
  long long start;  // of the layer, in a page
  int query_heads, kv_heads, key_width, value_width, window;
};

DEVICE unsigned short* tile_at(const Heads& heads, const Piece& piece, int head, int tile) {
  char* page = (heads.window ? piece.window_pages : piece.pages)[tile / (PAGE / 32)];
  const int number = head * (PAGE / 32) + tile % (PAGE / 32);
  return reinterpret_cast<unsigned short*>(page + heads.start) + number * TILE_HALVES;
}

DEVICE int key_place(int slot, int at) { return (at / 32 * 32 + slot) * 32 + at % 32; }

// A lane has scores for two neighbours in each eight positions.
DEVICE int value_place(int slot) { return slot % 8 / 2 * 8 + slot / 8 * 2 + slot % 2; }

struct Remember {
  Heads heads;
  Rope query_rope, key_rope;
  const float* query;
  const float* key;
  const float* value;
  unsigned short* queries;  // [token, head, KEY_WIDTH]
};

// A warp for each head of the queries, then of any keys and values. blockIdx.y is a token of the
// piece blockIdx.z.
KERNEL(128) remember(const Remember op, const Piece* pieces) {
  const Piece piece = pieces[blockIdx.z];
  const Heads& heads = op.heads;
  if (blockIdx.y >= piece.count) return;
  const int position = piece.position + blockIdx.y, slot = position % 32;
  const int other = warp_in_grid() - heads.query_heads;
  if (other < 0) {
    const long long row = (piece.row + blockIdx.y) * heads.query_heads + warp_in_grid();
    unsigned short* query = op.queries + row * KEY_WIDTH;
    turn_head(op.query_rope, position, op.query + row * heads.key_width, heads.key_width,
              [&](int at, float x) { query[at] = float_to_half(x); });
    if (heads.key_width + lane_number() < KEY_WIDTH) query[heads.key_width + lane_number()] = 0;
  } else if (op.key && other < 2 * heads.kv_heads) {
    const long long row = (piece.row + blockIdx.y) * heads.kv_heads + other / 2;
    unsigned short* tile = tile_at(heads, piece, other / 2, position / 32);
    if (other % 2)
      for (int at = lane_number(); at < heads.value_width; at += 32)
        tile[32 * (KEY_WIDTH + at) + value_place(slot)] =
            float_to_half(op.value[row * heads.value_width + at]);
    else
      turn_head(op.key_rope, position, op.key + row * heads.key_width, heads.key_width,
                [&](int at, float x) { tile[key_place(slot, at)] = float_to_half(x); });
  }
}

// Of one query, over one split of its keys.
struct alignas(16) Summary {
  float peak, total;
  int splits;  // that were used
};

struct Attend {
  Heads heads;
  const uint4* queries;
  Summary* summaries;  // [token, head, split]
  float* sums;         // [token, head, split, VALUE_WIDTH]
  int causal;
  float scale, softcap;
};

// A lane brings 8 of the 32 depths. Any order of depths will do, since both sides agree on it.
DEVICE void multiply_32_deep(float (&c)[4], uint4 upper, uint4 lower, uint4 b) {
  multiply_tiles(c, upper.x, lower.x, upper.y, lower.y, b.x, b.y);
  multiply_tiles(c, upper.z, lower.z, upper.w, lower.w, b.z, b.w);
}

// Each warp works alone: on 16 queries [token, head] that share their keys, one split of those
// keys, and one strip of the values. Neighbours read the same keys, and meet in the cache.
// blockIdx.y is the head of the keys, and blockIdx.z the strip.
KERNEL(128) attend(const Attend op, const Piece* pieces, int piece_count, int bands, int splits) {
  const int band = warp_in_grid() % bands, split = warp_in_grid() / bands / piece_count;
  if (split >= splits) return;
  const Piece piece = pieces[warp_in_grid() / bands % piece_count];
  const Heads& heads = op.heads;
  const int group = heads.query_heads / heads.kv_heads, query_count = piece.count * group;
  const int oldest = heads.window ? max(int(piece.position) + 1 - heads.window, 0) : 0;
  const int end = op.causal ? piece.position + piece.count : piece.end;
  const int tiles = (end + 31) / 32 - oldest / 32, share = (tiles + splits - 1) / splits;
  if (16 * band >= query_count || split * share >= tiles) return;

  // A lane has a part of two queries. One that does not exist repeats the last.
  const int lane = lane_number(), quarter = lane % 4;
  int rows[2], from[2], until[2];
  UNROLL for (int q = 0; q < 2; q++) {
    const int query = min(16 * band + 8 * q + lane / 4, query_count - 1);
    const int next = piece.position + query / group + 1;
    rows[q] = (piece.row + query / group) * heads.query_heads + blockIdx.y * group + query % group;
    from[q] = heads.window ? next - heads.window : 0, until[q] = op.causal ? next : end;
  }
  const uint4* upper = op.queries + 1LL * rows[0] * (KEY_WIDTH / 8) + quarter;
  const uint4* lower = op.queries + 1LL * rows[1] * (KEY_WIDTH / 8) + quarter;

  float peaks[] = {LOWEST, LOWEST}, totals[] = {0, 0}, sums[STRIP / 8][4] = {};
  for (int i = split * share; i < min((split + 1) * share, tiles); i++) {
    const int tile = oldest / 32 + i;
    const uint4* keys = reinterpret_cast<uint4*>(tile_at(heads, piece, blockIdx.y, tile)) + lane;
    uint4 values[STRIP / 8];
    UNROLL for (int n = 0; n < STRIP / 8; n++)
      values[n] = __ldg(keys + 4 * (KEY_WIDTH + blockIdx.z * STRIP + 8 * n));

    float scores[4][4] = {};
    _Pragma("unroll 4") for (int depth = 0; depth < KEY_WIDTH / 32; depth++) {
      const uint4 a = __ldg(upper + 4 * depth), b = __ldg(lower + 4 * depth);
      UNROLL for (int n = 0; n < 4; n++)
        multiply_32_deep(scores[n], a, b, __ldg(keys + 128 * depth + 32 * n));
    }

    uint4 weights[2];
    UNROLL for (int q = 0; q < 2; q++) {
      float x[8], peak = peaks[q];
      UNROLL for (int j = 0; j < 8; j++) {
        const int position = 32 * tile + j / 2 * 8 + 2 * quarter + j % 2;
        x[j] = op.scale * scores[j / 2][2 * q + j % 2];
        if (op.softcap) x[j] = op.softcap * squash(__fdividef(x[j], op.softcap));
        if (position < from[q] || position >= until[q]) x[j] = -infinity();
        peak = fmaxf(peak, x[j]);
      }
      peak = fold_warp<4>(peak, Largest());
      const float fade = __expf(peaks[q] - peak);
      peaks[q] = peak, totals[q] *= fade;
      UNROLL for (int n = 0; n < STRIP / 8; n++) sums[n][2 * q] *= fade, sums[n][2 * q + 1] *= fade;
      UNROLL for (int j = 0; j < 8; j++) totals[q] += x[j] = __expf(x[j] - peak);
      weights[q] = make_uint4(two_halves(x[0], x[1]), two_halves(x[2], x[3]),
                              two_halves(x[4], x[5]), two_halves(x[6], x[7]));
    }
    UNROLL for (int n = 0; n < STRIP / 8; n++)
      multiply_32_deep(sums[n], weights[0], weights[1], values[n]);
  }

  UNROLL for (int q = 0; q < 2; q++) totals[q] = fold_warp<4>(totals[q], Sum());
  UNROLL for (int q = 0; q < 2; q++) {
    if (16 * band + 8 * q + lane / 4 >= query_count) return;
    const long long place = 1LL * rows[q] * splits + split;
    if (quarter == 0 && blockIdx.z == 0)
      op.summaries[place] = {peaks[q], totals[q], (tiles + share - 1) / share};
    float2* pairs = reinterpret_cast<float2*>(op.sums + place * VALUE_WIDTH + blockIdx.z * STRIP);
    UNROLL for (int n = 0; n < STRIP / 8; n++)
      pairs[4 * n + quarter] = make_float2(sums[n][2 * q], sums[n][2 * q + 1]);
  }
}

struct Merge {
  Finish finish;
  const Summary* summaries;
  const float* sums;
  const float* sinks;
  int query_heads, value_width;
};

// A thread for each value of the result. blockIdx.x is the token.
KERNEL(128) merge(const Merge op, int splits) {
  const int column = blockIdx.y * blockDim.x + threadIdx.x, head = column / op.value_width;
  if (head >= op.query_heads) return;
  const long long first = (1LL * blockIdx.x * op.query_heads + head) * splits;
  const float* sums = op.sums + first * VALUE_WIDTH + column % op.value_width;
  float peak = op.sinks ? op.sinks[head] : LOWEST, total = op.sinks ? 1 : 0, sum = 0;
  constexpr int TOGETHER = 8;
  const int used = op.summaries[first].splits;
  for (int start = 0; start < used; start += TOGETHER) {
    Summary parts[TOGETHER];
    float part_sums[TOGETHER];
    UNROLL for (int i = 0; i < TOGETHER; i++) {
      const int split = min(start + i, used - 1);
      parts[i] = op.summaries[first + split], part_sums[i] = sums[split * VALUE_WIDTH];
    }
    UNROLL for (int i = 0; i < TOGETHER; i++) {
      const float higher = fmaxf(peak, parts[i].peak), fade = __expf(peak - higher);
      const float weight = (start + i < used) * __expf(parts[i].peak - higher);
      peak = higher, total = total * fade + parts[i].total * weight;
      sum = sum * fade + part_sums[i] * weight;
    }
  }
  finish_one(op.finish, sum / total, blockIdx.x, column);
}
