// From a file's rows to panels. One kernel serves every type, since a table says what goes where.
#include "panels.cuh"

struct Pack {
  const unsigned char* raw;
  // [32, words]: for each bit of a chunk, its place in the raw chunk, or -1. For a digit in base 3,
  // the upper half is the factor that brings it to the top of its byte.
  const int* sources;
  unsigned* panels;
  int rows, row_bytes, chunk_bytes, chunks, words;
};

// blockIdx.x is a row. Rows beyond the last, and the end of a partial chunk, become zeros.
KERNEL(256) pack(const Pack op) {
  const int row = blockIdx.x;
  for (int item = threadIdx.x; item < op.chunks * op.words; item += blockDim.x) {
    const int chunk = item / op.words, word = item % op.words;
    unsigned packed = 0;
    for (int bit = 0; bit < 32 && row < op.rows; bit++) {
      const int source = op.sources[bit * op.words + word], factor = source >> 16;
      const int offset = chunk * op.chunk_bytes + (source & 0xffff) / 8;
      if (source < 0 || offset >= op.row_bytes) continue;
      unsigned byte = op.raw[1LL * row * op.row_bytes + offset];
      if (factor) byte = (byte * factor & 255) * 3 >> 8;
      packed |= (byte >> source % 8 & 1) << bit;
    }
    const long long start = chunk_start(row / 32, chunk, op.chunks, op.words);
    op.panels[start + word_place(row, word, op.words)] = packed;
  }
}
