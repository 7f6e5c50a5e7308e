#include "common.cuh"

struct Rope {
  const double* turns;  // of each pair, from one position to the next
  int pairs, interleaved, period;
  float magnitude, growth;
};

// A warp calls `put(dimension, value)` for all of one head. With no pairs, it is only copied.
template <class Put>
DEVICE void turn_head(const Rope& rope, int position, const float* x, int width, Put put) {
  for (int pair = lane_number(); pair < rope.pairs; pair += 32) {
    // Far positions need doubles, until the whole turns are taken off.
    const double turns = position * rope.turns[pair];
    float sine, cosine, magnitude = rope.magnitude;
    sincospif(2 * float(turns - rint(turns)), &sine, &cosine);
    if (rope.growth) magnitude *= 1 + rope.growth * log1pf(position / rope.period);
    const int first = rope.interleaved ? 2 * pair : pair;
    const int second = first + (rope.interleaved ? 1 : rope.pairs);
    const float a = x[first], b = x[second];
    put(first, magnitude * (a * cosine - b * sine));
    put(second, magnitude * (b * cosine + a * sine));
  }
  for (int at = 2 * rope.pairs + lane_number(); at < width; at += 32) put(at, x[at]);
}
