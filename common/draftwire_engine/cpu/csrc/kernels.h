// The kernels' data layouts, mirrored in library.py, and the steps that they are built from.
//
// A step is called by every thread of an OpenMP team, shares its work among them, and ends in a
// barrier. No result depends on the number of rows or threads, so a token's logits are the same
// bits alone, in a batch and inside a window.
#pragma once

#include "support.h"

namespace draftwire {

constexpr int kPanelColumns = 2 * kLanes;
constexpr int kInputGroup = 32;  // inputs are padded to this, and quantised in groups of it
constexpr int kBlockSlots = 16;  // tokens in a cache block

enum Format : int32_t { kFloat32, kBfloat16, kFloat16, kInt8 };

// Weights in panels of kPanelColumns outputs, each panel contiguous (see matrix.py).
struct Matrix {
  const char* panels;
  const float* scales;  // [padded outputs], int8 only
  const float* bias;    // [padded outputs] or null
  int32_t format, inputs, outputs;
  int32_t gated;  // a panel is kLanes gate and kLanes up columns, and yields silu(gate) * up
};

// A ragged batch. A sequence's slots hold a linear trunk, then a tree of guesses (see batch.py).
struct Batch {
  struct Sequence {
    int32_t first_row, rows, first_slot, trunk, first_block, first_node;
  };
  const Sequence* sequences;
  const int32_t* blocks;     // the block tables, end to end
  const int32_t* parents;    // the trees, end to end
  const int32_t* positions;  // [rows]
  int32_t sequence_count, rows;
};

struct Strided {  // [rows, heads, head_dim], with contiguous heads
  const float* data;
  int64_t row_stride, head_stride;
  const float* at(int row, int head) const { return data + row * row_stride + head * head_stride; }
};

struct Attention {
  float* keys;    // [blocks, kv_heads, head_dim, kBlockSlots]
  float* values;  // [blocks, kv_heads, kBlockSlots, head_dim]
  int32_t heads, kv_heads, head_dim;
  int32_t sliding_window;  // 0 for none
  float scale, softcap;    // softcap is 0 for none
};

// What some families' attention has, and the fused decoder's never does.
struct AttentionVariant {
  const float* sinks;  // [heads] or null: a score that joins the softmax with no value
  int32_t value_dim;   // the size of a value and of an output, where head_dim is a key's
  int32_t chunk_size;  // 0 for none; otherwise a query sees only its own chunk of positions
  int32_t latent;      // keys are stored as values are, and a value is the start of its key
  int32_t read_only;   // an earlier layer has written this cache
};

// y[rows, outputs] = x[rows, inputs] * matrix, or += with `accumulate`.
void multiply(const Matrix& matrix, const float* x, int rows, float* y, bool accumulate);

// Caches the batch's keys and values, then attends into out[rows, heads, value_dim].
void attend(const Attention& layer, const AttentionVariant& variant, const Batch& batch,
            Strided queries, Strided keys, Strided values, float* out);

inline void attend(const Attention& layer, const Batch& batch, Strided queries, Strided keys,
                   Strided values, float* out) {
  attend(layer, {nullptr, layer.head_dim, 0, false, false}, batch, queries, keys, values, out);
}

// Normalises one row, on the calling thread alone.
void rms_norm(const float* x, const float* weight, int width, float epsilon, float* y);

}  // namespace draftwire
