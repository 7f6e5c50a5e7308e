// Decodes any type, from the constants that layouts.py puts in "layout".
#include "fields.cuh"
#include "layout"

constexpr unsigned EACH_BYTE = 0x01010101;
constexpr bool HAS_MINIMUM = BlockMinimum::width || GroupMinimum::width;

// `index` counts weights, and is a multiple of GROUP.
template <class Words> DEVICE float scale_at(const Words& words, unsigned index) {
  return BlockScale::value(words, index / BLOCK) * GroupScale::value(words, index / GROUP);
}

template <class Words> DEVICE float minimum_at(const Words& words, unsigned index) {
  return BlockMinimum::value(words, index / BLOCK) * GroupMinimum::value(words, index / GROUP);
}

// Four neighbouring codes are the same bits of four bytes. Five bits are a plane of 4 and one of 1.
template <class Words> DEVICE unsigned quad_of_planes(const Words& words, unsigned quad) {
  unsigned codes = 0, done = 0;
  UNROLL for (unsigned width = 8; width; width /= 2) {
    if (!(Codes::width & width)) continue;
    const unsigned word = words[done * CHUNK / 32 + quad * width / 8];
    codes |= (word >> quad * width % 8 & ((1 << width) - 1) * EACH_BYTE) << done;
    done += width;
  }
  return codes * STEP;
}

template <class Words> DEVICE unsigned quad_of_table(const Words& words, unsigned quad) {
  const unsigned nibbles = bits_at<16>(words, 16 * quad), within = nibbles & 0x7777;
  const unsigned low = __byte_perm(ENTRIES[0], ENTRIES[1], within);
  const unsigned high = __byte_perm(ENTRIES[2], ENTRIES[3], within);
  return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
}

template <class Words> DEVICE unsigned quad_of_codebook(const Words& words, unsigned quad) {
  const unsigned entry = Codes::raw(words, quad / ENTRY_QUADS);
  const unsigned codes = ENTRIES[entry * ENTRY_QUADS + quad % ENTRY_QUADS];
  if (Nudges::width) return codes - 2 * EACH_BYTE * Nudges::raw(words, quad / 2);
  unsigned signs = Signs::raw(words, quad / 2);
  if (Signs::width == 7) signs |= __popc(signs) << 7;
  // No level is 0, so negating a byte never carries into the next.
  const unsigned negative = (signs >> quad % 2 * 4 & 15) * 0x00204081 & EACH_BYTE;
  return (codes ^ negative * 255) + negative;
}

// Four signed bytes, each a code plus BIAS.
template <class Words> DEVICE int quad_at(const Words& words, unsigned quad) {
  if constexpr (KIND == TABLE) return quad_of_table(words, quad);
  else if constexpr (KIND == CODEBOOK) return quad_of_codebook(words, quad);
  else return quad_of_planes(words, quad);
}
