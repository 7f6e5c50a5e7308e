// A panel is 32 rows, a chunk after another. In a chunk, the rows take turns to give 16 bytes, and
// then 4 bytes if that many are left. So a warp's loads are whole, and each lane gets its own row.
#include "common.cuh"

DEVICE long long chunk_start(int panel, int chunk, int chunks, int words) {
  return (1LL * panel * chunks + chunk) * words * 32;
}

DEVICE unsigned word_place(unsigned row, unsigned word, unsigned words) {
  return word < words / 4 * 4 ? word / 4 * 128 + row % 32 * 4 + word % 4 : word * 32 + row % 32;
}
