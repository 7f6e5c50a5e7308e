// From panels to plain rows: halves or floats for cuBLAS, or the floats that a lookup names.
#include "decoding.cuh"
#include "panels.cuh"

struct Unpack {
  const unsigned* panels;
  const int* ids;
  float* floats;
  uint4* halves;  // in place of floats; each row is padded to whole chunks
  int chunks, width;
};

struct StoredChunk {
  const unsigned* start;
  unsigned row;
  DEVICE unsigned operator[](unsigned word) const {
    return __ldg(start + word_place(row, word, WORDS));
  }
};

DEVICE void decode_eight(const StoredChunk& words, unsigned first, float (&x)[8]) {
  if constexpr (KIND == FLOATS) {
    UNROLL for (int i = 0; i < 8; i++) x[i] = Codes::value(words, first + i);
  } else {
    const float scale = scale_at(words, first);
    const float minimum = HAS_MINIMUM ? minimum_at(words, first) : 0;
    const int quads[] = {quad_at(words, first / 4), quad_at(words, first / 4 + 1)};
    UNROLL for (int i = 0; i < 8; i++)
      x[i] = scale * (static_cast<signed char>(quads[i / 4] >> i % 4 * 8) - BIAS) - minimum;
  }
}

// A block takes one chunk of 32 rows. Eight threads share a row, and so store 128 bytes together.
KERNEL(256) unpack(const Unpack op, int rows) {
  const int row = blockIdx.y * 32 + threadIdx.x / 8, chunk = blockIdx.x;
  if (row >= rows) return;
  const unsigned source = op.ids ? op.ids[row] : row;
  const StoredChunk words{op.panels + chunk_start(source / 32, chunk, op.chunks, WORDS), source};
  float x[CHUNK / 64][8];
  UNROLL for (int i = 0; i < CHUNK / 64; i++)
    decode_eight(words, 64 * i + threadIdx.x % 8 * 8, x[i]);
  UNROLL for (int i = 0; i < CHUNK / 64; i++) {
    const int column = chunk * CHUNK + 64 * i + threadIdx.x % 8 * 8;
    const float(&y)[8] = x[i];
    if (op.halves)
      op.halves[(1LL * row * op.chunks * CHUNK + column) / 8] = make_uint4(
          two_halves(y[0], y[1]), two_halves(y[2], y[3]), two_halves(y[4], y[5]),
          two_halves(y[6], y[7]));
    else
      UNROLL for (int j = 0; j < 8; j++)
        if (column + j < op.width) op.floats[1LL * row * op.width + column + j] = y[j];
  }
}
