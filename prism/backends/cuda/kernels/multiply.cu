// TOKENS rows of input by packed weights. A block takes one panel, its warps share out the chunks,
// and each lane has its own row of weights. So the 32 results in a warp are one int8 group.
#include "decoding.cuh"
#include "finish.cuh"
#include "panels.cuh"

struct Matrix {
  Finish finish;
  const unsigned* weight;
  const unsigned* partner;
  int panels;  // of each expert, if there are several
};

// An RMS norm that makes the input, for one token. Each warp quantises its own chunks, and
// the norm's factor goes on the products. That saves a launch.
struct Norm {
  const float* x;
  const float* gains;
  int width;
  float eps;
};

struct Multiply {
  Matrix matrices[3];  // all with the same input
  Norm norm;
  const unsigned* x;  // unless there is a norm
  const int* choices;  // each row's expert
  const int* order;    // the rows of each tile, if they do not just follow each other
  int x_words, rows_per_x, chunks;
};

// What a warp keeps in shared memory, for each token.
union alignas(16) Input {
  unsigned words[INPUT_WORDS];
  Group groups[INPUT_WORDS / 12];
  float floats[INPUT_WORDS];
};

DEVICE void load_chunk(const unsigned* start, unsigned (&words)[WORDS]) {
  // Each weight is read once, so it should be the first to leave the cache.
  UNROLL for (int word = 0; word + 4 <= WORDS; word += 4) {
    const uint4 cell =
        __ldcs(reinterpret_cast<const uint4*>(start + word_place(lane_number(), word, WORDS)));
    words[word] = cell.x, words[word + 1] = cell.y, words[word + 2] = cell.z;
    words[word + 3] = cell.w;
  }
  UNROLL for (int word = WORDS / 4 * 4; word < WORDS; word++)
    words[word] = __ldcs(start + word_place(lane_number(), word, WORDS));
}

DEVICE void copy_chunk(const Multiply& op, int row, int chunk, Input& input) {
  UNROLL for (int first = 0; first < INPUT_WORDS; first += 32) {
    const int word = first + lane_number(), at = chunk * INPUT_WORDS + word;
    input.words[word] = at < op.x_words ? __ldg(op.x + 1LL * row * op.x_words + at) : 0;
  }
}

// Gives this lane's part of the sum of squares.
DEVICE float quantise_chunk(const Norm& norm, int chunk, Input& input) {
  Run<4> x[2], gains[2];
  UNROLL for (int half = 0; half < 2; half++) {
    const int column = chunk * CHUNK + 128 * half + 4 * lane_number();
    x[half] = column < norm.width ? *reinterpret_cast<const Run<4>*>(norm.x + column) : Run<4>{};
    gains[half] = *reinterpret_cast<const Run<4>*>(norm.gains + min(column, norm.width - 4));
  }
  float squares = 0;
  UNROLL for (int half = 0; half < 2; half++) {
    x[half].each([&](float& y, float gain) { squares += y * y, y *= gain; }, gains[half]);
    quantise(input.groups, 128 * half + 4 * lane_number(), CHUNK, x[half]);
  }
  return squares;
}

DEVICE void add_products(const unsigned (&words)[WORDS], const Input* inputs,
                         float (&totals)[TOKENS]) {
  if constexpr (KIND == FLOATS) {
    UNROLL for (int i = 0; i < CHUNK; i++) {
      const float weight = Codes::value(words, i);
      UNROLL for (int t = 0; t < TOKENS; t++) totals[t] += weight * inputs[t].floats[i];
    }
  } else {
    UNROLL for (int first = 0; first < CHUNK; first += GROUP) {
      int quads[GROUP / 4];
      UNROLL for (int i = 0; i < GROUP / 4; i++) quads[i] = quad_at(words, first / 4 + i);
      const float scale = scale_at(words, first), minimum = minimum_at(words, first);
      UNROLL for (int t = 0; t < TOKENS; t++) {
        const Group& x = inputs[t].groups[first / 32];
        const int sum = GROUP == 32 ? x.sum : x.half_sums[first / 16 % 2];
        int dot = 0;
        UNROLL for (int i = 0; i < GROUP / 4; i++)
          dot = __dp4a(quads[i], x.quads[first % 32 / 4 + i], dot);
        dot -= BIAS * sum;
        totals[t] += x.scale * (HAS_MINIMUM ? scale * dot - minimum * sum : scale * dot);
      }
    }
  }
}

// blockIdx.x is a tile of rows, so that blocks which want the same panel run together.
KERNEL(32 * WARPS) multiply(const Multiply op, int row_count) {
  const auto row_at = [&](int t) {
    const int place = blockIdx.x * TOKENS + t;
    return TOKENS > 1 && op.order ? op.order[place] : place < row_count ? place : -1;
  };
  const int first_row = row_at(0), lane = lane_number(), warp = warp_number();
  if (first_row < 0) return;
  const int expert = op.choices ? op.choices[first_row] : 0;
  int which = 0, panel = blockIdx.y;
  while (panel >= op.matrices[which].panels) panel -= op.matrices[which++].panels;
  const Matrix& matrix = op.matrices[which];

  // With a partner, the odd warps work on that.
  const int sides = matrix.partner ? 2 : 1;
  const unsigned* weight = warp % sides ? matrix.partner : matrix.weight;
  const int stored_panel = expert * matrix.panels + panel;
  int x_rows[TOKENS];
  UNROLL for (int t = 0; t < TOKENS; t++) x_rows[t] = max(row_at(t), 0) / op.rows_per_x;

  Input* all_inputs = static_cast<Input*>(shared_memory());
  Input* inputs = all_inputs + warp * TOKENS;
  const bool normalises = TOKENS == 1 && KIND != FLOATS && op.norm.x;
  float totals[TOKENS] = {}, squares = 0;
  for (int chunk = warp / sides; chunk < op.chunks; chunk += warp_count() / sides) {
    unsigned words[WORDS];
    load_chunk(weight + chunk_start(stored_panel, chunk, op.chunks, WORDS), words);
    if (normalises) squares += quantise_chunk(op.norm, chunk, inputs[0]);
    else UNROLL for (int t = 0; t < TOKENS; t++) copy_chunk(op, x_rows[t], chunk, inputs[t]);
    __syncwarp();
    add_products(words, inputs, totals);
    __syncwarp();
  }

  UNROLL for (int t = 0; t < TOKENS; t++) inputs[t].floats[lane] = totals[t];
  if (normalises) inputs[0].floats[32 + lane] = squares;
  __syncthreads();
  for (int t = warp; t < TOKENS; t += warp_count()) {
    const int row = row_at(t);
    if (row < 0) return;
    float x = 0, partner = matrix.partner ? 0 : 1, all_squares = 0;
    for (int other = 0; other < warp_count(); other += sides) {
      x += all_inputs[other * TOKENS + t].floats[lane];
      if (matrix.partner) partner += all_inputs[(other + 1) * TOKENS + t].floats[lane];
      if (normalises) all_squares += all_inputs[other].floats[32 + lane];
    }
    if (normalises) {
      const float factor = rsqrtf(fold_warp(all_squares, Sum()) / op.norm.width + op.norm.eps);
      x *= factor, partner *= matrix.partner ? factor : 1;
    }
    finish<1>(matrix.finish, {x}, {partner}, row, op.choices ? expert : row, panel * 32 + lane);
  }
}
