// Numbers in a chunk of packed weights. `words` is anything that gives its 32-bit words by index.
#include "common.cuh"

enum { UNSIGNED, SIGNED, F32, F16, BF16, E4M3, UE4M3, POWER };
enum { FLOATS, PLANES, TABLE, CODEBOOK };

template <int WIDTH, class Words> DEVICE unsigned bits_at(const Words& words, unsigned position) {
  const unsigned word = position / 32, shift = position % 32;
  unsigned bits = words[word] >> shift;
  if (shift + WIDTH > 32) bits |= words[word + 1] << (32 - shift);
  return bits & unsigned((1ULL << WIDTH) - 1);
}

// Values of WIDTH bits from bit START on, which stand for number * TIMES / OVER - ZERO.
template <int START, int WIDTH, int ENCODING, int TIMES, int OVER, int ZERO> struct Field {
  static constexpr int width = WIDTH;

  template <class Words> static DEVICE unsigned raw(const Words& words, unsigned index) {
    return bits_at<WIDTH>(words, START + index * WIDTH);
  }

  template <class Words> static DEVICE float value(const Words& words, unsigned index) {
    return number(raw(words, index)) * (float(TIMES) / OVER) - ZERO;
  }

  static DEVICE float number(unsigned bits) {
    switch (ENCODING) {
      case SIGNED: return int(bits) - int(bits >> (WIDTH - 1)) * int(1ULL << WIDTH);
      case F32: return __uint_as_float(bits);
      case F16: return half_to_float(bits);
      case BF16: return __uint_as_float(bits << 16);
      // As a half, these bits are exactly 256 times too small.
      case E4M3:
        if ((bits & 127) == 127) return half_to_float(0x7e00);
        return 256 * half_to_float((bits & 128) << 8 | (bits & 127) << 7);
      case UE4M3: return bits == 127 ? 0 : 256 * half_to_float((bits & 127) << 7);
      case POWER: return __uint_as_float(bits < 2 ? (bits + 1) << 21 : (bits - 1) << 23);
      default: return bits;
    }
  }
};

struct Absent {
  static constexpr int width = 0;
  template <class Words> static DEVICE unsigned raw(const Words&, unsigned) { return 0; }
  template <class Words> static DEVICE float value(const Words&, unsigned) { return 1; }
};
