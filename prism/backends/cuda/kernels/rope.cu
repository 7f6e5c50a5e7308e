// A rope on its own. One that feeds attention is part of that.
#include "rope.cuh"

struct Turn {
  Rope rope;
  const float* x;
  float* result;
  int heads, width;
};

// A warp for each head. blockIdx.y is a token of the piece blockIdx.z.
KERNEL(128) turn(const Turn op, const Piece* pieces) {
  const Piece& piece = pieces[blockIdx.z];
  if (blockIdx.y >= piece.count || warp_in_grid() >= op.heads) return;
  const long long first = ((piece.row + blockIdx.y) * op.heads + warp_in_grid()) * op.width;
  turn_head(op.rope, piece.position + blockIdx.y, op.x + first, op.width,
            [&](int at, float x) { op.result[first + at] = x; });
}
