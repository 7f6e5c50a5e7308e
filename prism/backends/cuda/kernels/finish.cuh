// The tail that every fused op shares: scale, bias, activation, gate, residual, and the stores.
#include "common.cuh"

struct Finish {
  const float* scale;
  const float* bias;
  const float* gate;
  const float* residual;
  float* result;
  Group* int8;
  int width, scale_lanes, bias_lanes, activation;
};

DEVICE float activate(float x, int function) {
  float factor = x, argument = x;
  switch (function) {
    case RELU: return x < 0 ? 0 : x;
    case TANH: return squash(x);
    case SOFTPLUS: return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
    case CLIPPED_PLUS_ONE: return (x < -7 ? -7 : x > 7 ? 7 : x) + 1;
    case SILU: break;
    case SIGMOID: factor = 1; break;
    case GELU: argument = 1.5957691216f * (x + 0.044715f * x * x * x); break;
    case CLIPPED_SWISH: factor = x > 7 ? 7 : x, argument = 1.702f * factor; break;
  }
  return factor * sigmoid(argument);
}

// Neighbouring values of a row, which one thread holds.
template <int N> struct alignas(4 * N) Run {
  float values[N];

  // Calls `change(own value, the others' values...)` for each.
  template <class Change, class... Others>
  DEVICE void each(Change change, const Others&... others) {
    UNROLL for (int i = 0; i < N; i++) change(values[i], others.values[i]...);
  }
};

template <int N> DEVICE bool is_whole(const float* row, int column, int width) {
  return column + N <= width && reinterpret_cast<unsigned long long>(row + column) % (4 * N) == 0;
}

template <int N> DEVICE Run<N> load(const float* row, int column, int width) {
  if (N > 1 && is_whole<N>(row, column, width))
    return *reinterpret_cast<const Run<N>*>(row + column);
  Run<N> x;
  UNROLL for (int i = 0; i < N; i++) x.values[i] = column + i < width ? row[column + i] : 0;
  return x;
}

template <int N> DEVICE void store(float* row, int column, int width, const Run<N>& x) {
  if (N > 1 && is_whole<N>(row, column, width)) *reinterpret_cast<Run<N>*>(row + column) = x;
  else
    UNROLL for (int i = 0; i < N; i++)
      if (column + i < width) row[column + i] = x.values[i];
}

// Neighbouring lanes hold the 32 values of a group.
template <int N> DEVICE void quantise(Group* row, int column, int width, Run<N> x) {
  constexpr int LANES = 32 / N;
  unsigned highest = 0, codes = 0;
  x.each([&](float y) { highest = Largest()(highest, magnitude_bits(y)); });
  const float peak = __uint_as_float(fold_warp<LANES>(highest, Largest()));
  const float factor = __fdividef(127.0f, fmaxf(peak, 1e-30f));
  UNROLL for (int i = 0; i < N; i++)
    codes |= (__float2int_rn(x.values[i] * factor) & 255u) << 8 * i;
  const int half_sum = fold_warp<LANES / 2>(__dp4a(int(codes), 0x01010101, 0), Sum());
  const int other = __shfl_xor_sync(ALL_LANES, half_sum, LANES / 2);
  if (column >= width) return;
  Group& group = row[column / 32];
  if (N == 4) group.quads[column % 32 / 4] = codes;
  else reinterpret_cast<unsigned char*>(group.quads)[column % 32] = codes;
  if (column % 32 == 0) {
    group.scale = peak * (1.0f / 127), group.sum = half_sum + other;
    group.half_sums[0] = half_sum, group.half_sums[1] = other;
  }
}

// Finishes 1 or 4 values of a row, as far as it goes. `partner` is a second gate, and `lane` picks
// the row of the scale and the bias. For an int8 result, the whole warp must call this together.
template <int N>
DEVICE void finish(const Finish& f, Run<N> x, Run<N> partner, int row, int lane, int column) {
  const auto at = [&](const float* rows, int number) {
    return load<N>(rows + 1LL * number * f.width, column, f.width);
  };
  const auto times = [](float& y, float other) { y *= other; };
  const auto plus = [](float& y, float other) { y += other; };
  if (f.scale) x.each(times, at(f.scale, f.scale_lanes > 1 ? lane % f.scale_lanes : 0));
  if (f.bias) x.each(plus, at(f.bias, f.bias_lanes > 1 ? lane % f.bias_lanes : 0));
  if (f.activation) x.each([&](float& y) { y = activate(y, f.activation); });
  x.each(times, partner);
  if (f.gate) x.each(times, at(f.gate, row));
  if (f.residual) x.each(plus, at(f.residual, row));
  if (f.result) store(f.result + 1LL * row * f.width, column, f.width, x);
  if (f.int8) quantise(f.int8 + 1LL * row * (f.width / 32), column, f.width, x);
}

DEVICE void finish_one(const Finish& f, float x, int row, int column) {
  finish<1>(f, {x}, {1}, row, row, column);
}
