// A whole Llama-shaped forward pass in one call. Python between the kernels runs with cold caches,
// which costs a fifth of a target's pass and several times a draft's.
#include <algorithm>

#include "kernels.h"

namespace draftwire {

struct DecoderLayer {
  Matrix qkv, attention_out, gate_up, down;
  Attention attention;
  const float *attention_norm, *mlp_norm;
  const float *query_norm, *key_norm;  // [head_dim], or both null
};

struct Decoder {
  const DecoderLayer* layers;
  const float* final_norm;
  const float* rope_frequencies;  // [head_dim / 2]
  Matrix head;
  int32_t layer_count, width;
  float epsilon, rope_scale;
};

namespace {

void rotate(float* head, const float* cosines, const float* sines, int half) {
  for (int i = 0; i < half; ++i) {
    const float first = head[i], second = head[i + half];
    head[i] = first * cosines[i] - second * sines[i];
    head[i + half] = second * cosines[i] + first * sines[i];
  }
}

// Normalises and rotates one row's query and key heads, which lie side by side.
void position_heads(const Decoder& decoder, const DecoderLayer& layer, const float* angles, float* heads) {
  const Attention& shape = layer.attention;
  for (int h = 0; h < shape.heads + shape.kv_heads; ++h) {
    float* head = heads + h * shape.head_dim;
    if (layer.query_norm)
      rms_norm(head, h < shape.heads ? layer.query_norm : layer.key_norm, shape.head_dim, decoder.epsilon, head);
    rotate(head, angles, angles + shape.head_dim / 2, shape.head_dim / 2);
  }
}

void keep_rows(float* rows, int64_t width, const int32_t* kept, int count) {
  for (int i = 0; i < count; ++i) std::memmove(rows + i * width, rows + kept[i] * width, width * sizeof(float));
}

}  // namespace

// hidden[rows, width] holds the embeddings and is overwritten; logits is [logits_rows, vocabulary].
// logits_indices lists the rows that get logits, in ascending order.
DW_EXPORT void dw_decode(const Decoder* decoder, const Batch* batch, float* hidden, const int32_t* logits_indices,
                         int logits_rows, float* logits, int threads) {
  const DecoderLayer& first = decoder->layers[0];
  const int64_t rows = batch->rows, width = decoder->width, qkv_width = first.qkv.outputs;
  const int head_dim = first.attention.head_dim;
  static thread_local Scratch scratch[4];
  float* normed = scratch[0].get<float>(rows * width);
  float* qkv = scratch[1].get<float>(rows * qkv_width);
  float* inner = scratch[2].get<float>(rows * std::max(first.down.inputs, first.attention_out.inputs));
  float* angles = scratch[3].get<float>(rows * head_dim);  // a row's cosines, then its sines

#pragma omp parallel num_threads(threads)
  {
    int live_rows = rows;
    const auto normalise = [&](const float* weight) {
#pragma omp for
      for (int row = 0; row < live_rows; ++row)
        rms_norm(hidden + row * width, weight, width, decoder->epsilon, normed + row * width);
    };
#pragma omp for nowait
    for (int row = 0; row < rows; ++row) {
      for (int i = 0; i < head_dim / 2; ++i) {
        const float angle = batch->positions[row] * decoder->rope_frequencies[i];
        angles[row * head_dim + i] = __builtin_cosf(angle) * decoder->rope_scale;
        angles[row * head_dim + head_dim / 2 + i] = __builtin_sinf(angle) * decoder->rope_scale;
      }
    }
    for (int index = 0; index < decoder->layer_count; ++index) {
      const DecoderLayer& layer = decoder->layers[index];
      const Attention& shape = layer.attention;
      normalise(layer.attention_norm);
      multiply(layer.qkv, normed, rows, qkv, false);
#pragma omp for
      for (int row = 0; row < rows; ++row)
        position_heads(*decoder, layer, angles + row * head_dim, qkv + row * qkv_width);
      const auto heads_from = [&](int head) { return Strided{qkv + head * head_dim, qkv_width, head_dim}; };
      attend(shape, *batch, heads_from(0), heads_from(shape.heads), heads_from(shape.heads + shape.kv_heads),
             inner);
      // After the last attention every row is cached, so only the rows that get logits go on.
      if (index + 1 == decoder->layer_count && logits_rows < rows) {
        live_rows = logits_rows;
#pragma omp single
        {
          keep_rows(hidden, width, logits_indices, logits_rows);
          keep_rows(inner, layer.attention_out.inputs, logits_indices, logits_rows);
        }
      }
      multiply(layer.attention_out, inner, live_rows, hidden, true);
      normalise(layer.mlp_norm);
      multiply(layer.gate_up, normed, live_rows, inner, false);
      multiply(layer.down, inner, live_rows, hidden, true);
    }
    normalise(decoder->final_norm);
    multiply(decoder->head, normed, logits_rows, logits, false);
  }
}

}  // namespace draftwire
