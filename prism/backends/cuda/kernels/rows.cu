// Ops on rows of activations. blockIdx.x is the row.
#include "finish.cuh"

using Four = Run<4>;

// Finishes this block's share of a row. `read(column, partner)` gives the values from there on.
template <class Read> DEVICE void finish_row(const Finish& f, Read read) {
  const int share = 4 * blockDim.x;
  for (int first = blockIdx.y * share; first < f.width; first += gridDim.y * share) {
    const int column = first + 4 * threadIdx.x;
    Four partner = {1, 1, 1, 1};
    const Four x = read(column, partner);
    finish(f, x, partner, blockIdx.x, blockIdx.x, column);
  }
}

template <class T, class Fold, class Read, class Term>
DEVICE T fold_row(int width, Fold fold, T neutral, Read read, Term term) {
  T total = neutral;
  _Pragma("unroll 1") for (int column = 4 * threadIdx.x; column < width; column += 4 * blockDim.x) {
    const Four x = read(column);
    UNROLL for (int i = 0; i < 4; i++)
      total = fold(total, column + i < width ? term(x.values[i]) : neutral);
  }
  return fold_block(total, fold, neutral);
}

struct Normalise {
  Finish finish;
  const float* x;
  const float* addend;
  float* sum;
  int kind;
  float eps;
};

// One block for each row. It reads the row again for each pass, from the cache.
KERNEL(1024) normalise(const Normalise op) {
  const int width = op.finish.width;
  const long long first = 1LL * blockIdx.x * width;
  const auto read = [&](int column) {
    Four x = load<4>(op.x + first, column, width);
    if (op.addend)
      x.each([](float& y, float other) { y += other; }, load<4>(op.addend + first, column, width));
    return x;
  };
  const auto itself = [](float x) { return x; };
  const bool soft = op.kind == SOFTMAX;
  float centre = 0;
  if (op.kind == LAYER) centre = fold_row(width, Sum(), 0.0f, read, itself) / width;
  if (soft) centre = fold_row(width, Largest(), -infinity(), read, itself);
  const float total = fold_row(width, Sum(), 0.0f, read, [&](float x) {
    return soft ? expf(x - centre) : (x - centre) * (x - centre);
  });
  const float factor = soft ? 1 / total : rsqrtf(total / width + op.eps);
  finish_row(op.finish, [&](int column, Four&) {
    Four x = read(column);
    if (op.sum) store(op.sum + first, column, width, x);
    x.each([&](float& y) { y = (soft ? expf(y - centre) : y - centre) * factor; });
    return x;
  });
}

struct Pass {
  Finish finish;
  const float* x;
  const int* picks;   // for each token of the result, which one of x
  const int* starts;  // where each of a token's rows starts, if they do not just follow each other
  int rows_per_token, x_stride;
};

KERNEL(1024) pass(const Pass op) {
  const int token = blockIdx.x / op.rows_per_token, row = blockIdx.x % op.rows_per_token;
  const float* source = op.x + 1LL * (op.picks ? op.picks[token] : token) * op.x_stride;
  const int width = op.finish.width;
  source += op.starts ? op.starts[row] : row * width;
  finish_row(op.finish, [&](int column, Four&) { return load<4>(source, column, width); });
}

struct Mix {
  Finish finish;
  const float* x;
  const float* shares;
  int slots;
};

KERNEL(1024) mix(const Mix op) {
  const long long first = 1LL * blockIdx.x * op.slots;
  finish_row(op.finish, [&](int column, Four&) {
    Four x = {};
    for (long long row = first; row < first + op.slots; row++)
      x.each([&](float& y, float part) { y += op.shares[row] * part; },
             load<4>(op.x + row * op.finish.width, column, op.finish.width));
    return x;
  });
}

struct Narrow {
  const float* x;
  const Group* groups;  // in place of x
  uint2* halves;
  float* factors;
  int width, stride;
};

// Halves for cuBLAS. Each row is scaled to fit, since activations can pass 65504.
KERNEL(1024) narrow(const Narrow op) {
  const long long first = 1LL * blockIdx.x * op.width;
  const auto read = [&](int column) {
    if (op.x) return load<4>(op.x + first, column, op.width);
    const Group& group = op.groups[(first + column) / 32];
    const int quad = group.quads[column % 32 / 4];
    Four x;
    UNROLL for (int i = 0; i < 4; i++)
      x.values[i] = group.scale * static_cast<signed char>(quad >> 8 * i);
    return x;
  };
  const auto magnitude = [](float x) { return magnitude_bits(x); };
  const float peak = __uint_as_float(fold_row(op.width, Largest(), 0u, read, magnitude));
  const float factor = 16384 / fmaxf(peak, 1e-30f);
  if (threadIdx.x == 0) op.factors[blockIdx.x] = peak / 16384;
  for (int column = 4 * threadIdx.x; column < op.width; column += 4 * blockDim.x) {
    Four x = read(column);
    x.each([&](float& y) { y *= factor; });
    op.halves[(1LL * blockIdx.x * op.stride + column) / 4] =
        make_uint2(two_halves(x.values[0], x.values[1]), two_halves(x.values[2], x.values[3]));
  }
}

struct Settle {
  Finish finish;
  const float* product;
  const float* partner;
  const float* factors;
  int stride;
};

// The epilogue of a product that cuBLAS made.
KERNEL(1024) settle(const Settle op) {
  const long long first = 1LL * blockIdx.x * op.stride;
  const float factor = op.factors ? op.factors[blockIdx.x] : 1;
  const auto scale = [&](float& y) { y *= factor; };
  finish_row(op.finish, [&](int column, Four& partner) {
    Four x = load<4>(op.product + first, column, op.finish.width);
    if (op.partner) {
      partner = load<4>(op.partner + first, column, op.finish.width);
      partner.each(scale);
    }
    x.each(scale);
    return x;
  });
}

struct Hadamard {
  Finish finish;
  const float* x;
  const float* signs;
  int run, share;  // a block's share of the row is whole runs and whole groups
  float scale;
};

KERNEL(1024) hadamard(const Hadamard op) {
  float* values = static_cast<float*>(shared_memory());
  const int first = blockIdx.y * op.share, count = min(op.share, op.finish.width - first);
  const float* x = op.x + 1LL * blockIdx.x * op.finish.width + first;
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    values[i] = x[i] * (op.signs ? op.signs[first + i] : 1);
  __syncthreads();
  for (int distance = 1; distance < op.run; distance *= 2) {
    for (int pair = threadIdx.x; pair < count / 2; pair += blockDim.x) {
      const int low = 2 * pair - (pair & (distance - 1));
      const float a = values[low], b = values[low + distance];
      values[low] = a + b, values[low + distance] = a - b;
    }
    __syncthreads();
  }
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    finish_one(op.finish, values[i] * op.scale, blockIdx.x, first + i);
}
