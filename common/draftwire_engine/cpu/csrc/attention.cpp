// Paged attention in float32 that reads the cache in place, with tree masks, grouped heads,
// sliding windows, chunks, sinks, latents and soft-capping. The size of a value, and of a latent's
// key, must be a multiple of kLanes.
#include <algorithm>
#include <cmath>

#include "kernels.h"

namespace draftwire {
namespace {

constexpr int kMaxQueries = kRegisters == 32 ? 8 : 4;  // queries that share one read of the cache
constexpr int kBlockVectors = kBlockSlots / kLanes;

// One sequence's part of the cache, for one key-value head.
struct HeadCache {
  const Attention& layer;
  const AttentionVariant& variant;
  const int32_t* blocks;
  int head;
  int value_stride = variant.latent ? layer.head_dim : variant.value_dim;

  int64_t first_line(int block) const { return (int64_t{blocks[block]} * layer.kv_heads + head) * kBlockSlots; }
  float* keys(int block) const { return layer.keys + first_line(block) * layer.head_dim; }
  float* value(unsigned slot) const {
    return layer.values + (first_line(slot / kBlockSlots) + slot % kBlockSlots) * value_stride;
  }
};

// What a query sees: the trunk's slots [begin, end), then its path through the tree.
struct Query {
  const float* vector;
  float* out;
  float* weights;  // by slot
  int begin, end;
  int* path;  // slots, ascending
  int path_length;
  const float* sink;  // or null
  float total;
};

int first_visible(const HeadCache& cache, int position) {
  if (cache.layer.sliding_window) return std::max(0, position + 1 - cache.layer.sliding_window);
  return cache.variant.chunk_size ? position - position % cache.variant.chunk_size : 0;
}

void find_visible(const HeadCache& cache, const Batch& batch, const Batch::Sequence& sequence, int row,
                  Query& query) {
  const int slot = sequence.first_slot + row, position = batch.positions[sequence.first_row + row];
  const int oldest = first_visible(cache, position);
  query.end = std::min(slot + 1, sequence.trunk);
  query.begin = std::min(oldest, query.end);
  query.path_length = std::max(0, position + 1 - std::max(oldest, sequence.trunk));
  int node = slot - sequence.trunk;
  for (int i = query.path_length - 1; i >= 0; --i) {
    query.path[i] = sequence.trunk + node;
    node = batch.parents[sequence.first_node + node];
  }
}

template <int kQueries>
void score(const HeadCache& cache, Query* queries, int first_block, int end_block) {
  for (int block = first_block; block < end_block; ++block) {
    const float* keys = cache.keys(block);
    const float* next = cache.keys(std::min(block + 1, end_block - 1));
    Floats sums[kQueries][kBlockVectors] = {};
    for (int d = 0; d < cache.layer.head_dim; ++d) {
      __builtin_prefetch(next + d * kBlockSlots, 0, 2);
      DW_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) {
        const Floats key = load(keys + d * kBlockSlots + v * kLanes);
        DW_UNROLL
        for (int q = 0; q < kQueries; ++q)
          sums[q][v] = multiply_add(splat(queries[q].vector[d]), key, sums[q][v]);
      }
    }
    DW_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      DW_UNROLL
      for (int v = 0; v < kBlockVectors; ++v)
        store(queries[q].weights + block * kBlockSlots + v * kLanes, sums[q][v] * cache.layer.scale);
    }
  }
}

// A latent lies slot by slot. It is long, so one horizontal sum for each score costs little.
template <int kQueries>
void score_latents(const HeadCache& cache, Query* queries, int first_block, int end_block) {
  constexpr int kSlots = 2;  // slots that share one read of the queries
  const int head_dim = cache.layer.head_dim;
  for (int slot = first_block * kBlockSlots; slot < end_block * kBlockSlots; slot += kSlots) {
    const float* latents = cache.value(slot);
    Floats sums[kQueries][kSlots] = {};
    for (int d = 0; d < head_dim; d += kLanes) {
      DW_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        const Floats query = load(queries[q].vector + d);
        DW_UNROLL
        for (int s = 0; s < kSlots; ++s)
          sums[q][s] = multiply_add(query, load(latents + s * head_dim + d), sums[q][s]);
      }
    }
    DW_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      DW_UNROLL
      for (int s = 0; s < kSlots; ++s) queries[q].weights[slot + s] = lane_sum(sums[q][s]) * cache.layer.scale;
    }
  }
}

// Turns scores into unnormalised weights. The path's scores move up behind the trunk first, to
// where they would be had the path been committed, so that both cases round alike.
void softmax(const Attention& layer, Query& query) {
  for (int i = 0; i < query.path_length; ++i) query.weights[query.end + i] = query.weights[query.path[i]];
  float* weights = query.weights + query.begin;
  const int count = query.end + query.path_length - query.begin;
  if (layer.softcap)
    for (int i = 0; i < count; ++i) weights[i] = layer.softcap * std::tanh(weights[i] / layer.softcap);
  std::fill_n(weights + count, kLanes, -INFINITY);
  Floats largest = splat(query.sink ? *query.sink : -INFINITY), total = {};
  for (int i = 0; i < count; i += kLanes) largest = maximum(largest, load(weights + i));
  const float peak = lane_max(largest);
  for (int i = 0; i < count; i += kLanes) {
    const Floats weight = exponential(load(weights + i) - peak);
    store(weights + i, weight);
    total += weight;
  }
  query.total = lane_sum(total);
  if (query.sink) query.total += std::exp(*query.sink - peak);
}

// Adds the weighted values of slots slot_of(begin) to slot_of(end - 1) to each query's output.
template <int kQueries, class SlotOf>
void mix(const HeadCache& cache, const Query* queries, int begin, int end, SlotOf slot_of) {
  constexpr int kMaxVectors = 4 * kQueries + 5 <= kRegisters ? 4 : 2;
  const int value_dim = cache.variant.value_dim;
  for (int d = 0; d < value_dim && begin < end; d += kMaxVectors * kLanes) {
    with_constant<kMaxVectors>((value_dim - d) / kLanes, [&](auto vectors) {
      constexpr int kVectors = vectors();
      Floats sums[kQueries][kVectors];
      DW_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        DW_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[q][v] = load(queries[q].out + d + v * kLanes);
      }
      for (int i = begin; i < end; ++i) {
        const float* value = cache.value(slot_of(i)) + d;
        const float* next = cache.value(slot_of(std::min(i + kBlockSlots, end - 1))) + d;
        DW_UNROLL
        for (int v = 0; v < kVectors * kLanes; v += kCacheLine / 4) __builtin_prefetch(next + v, 0, 2);
        DW_UNROLL
        for (int q = 0; q < kQueries; ++q) {
          const Floats weight = splat(queries[q].weights[i]);
          DW_UNROLL
          for (int v = 0; v < kVectors; ++v)
            sums[q][v] = multiply_add(weight, load(value + v * kLanes), sums[q][v]);
        }
      }
      DW_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        DW_UNROLL
        for (int v = 0; v < kVectors; ++v) store(queries[q].out + d + v * kLanes, sums[q][v]);
      }
    });
  }
}

// A hidden slot is never read as a value, not even with weight zero: it may hold NaN.
template <int kQueries>
void attend_tile(const HeadCache& cache, Query* queries, int end_slot) {
  const int value_dim = cache.variant.value_dim;
  int first = end_slot, shared_begin = 0, shared_end = end_slot;
  for (int q = 0; q < kQueries; ++q) {
    first = std::min(first, queries[q].begin);
    shared_begin = std::max(shared_begin, queries[q].begin);
    shared_end = std::min(shared_end, queries[q].end);
  }
  shared_end = std::max(shared_begin, shared_end);
  const int first_block = first / kBlockSlots, end_block = ceil_div(end_slot, kBlockSlots);
  if (cache.variant.latent)
    score_latents<kQueries>(cache, queries, first_block, end_block);
  else
    score<kQueries>(cache, queries, first_block, end_block);

  const auto in_trunk = [](int i) { return i; };
  for (Query* query = queries; query < queries + kQueries; ++query) {
    softmax(cache.layer, *query);
    std::fill_n(query->out, value_dim, 0.0f);
    mix<1>(cache, query, query->begin, std::min(shared_begin, query->end), in_trunk);
  }
  mix<kQueries>(cache, queries, shared_begin, shared_end, in_trunk);
  for (Query* query = queries; query < queries + kQueries; ++query) {
    mix<1>(cache, query, shared_end, query->end, in_trunk);
    mix<1>(cache, query, query->end, query->end + query->path_length,
           [query](int i) { return query->path[i - query->end]; });
    for (int d = 0; d < value_dim; d += kLanes) store(query->out + d, load(query->out + d) / query->total);
  }
}

void write_cache(const HeadCache& cache, const Batch::Sequence& sequence, Strided keys, Strided values) {
  for (int row = 0; row < sequence.rows; ++row) {
    const int slot = sequence.first_slot + row;
    const float* key = keys.at(sequence.first_row + row, cache.head);
    if (cache.variant.latent) {
      std::copy_n(key, cache.layer.head_dim, cache.value(slot));
      continue;
    }
    float* column = cache.keys(slot / kBlockSlots) + slot % kBlockSlots;
    for (int d = 0; d < cache.layer.head_dim; ++d) column[d * kBlockSlots] = key[d];
    std::copy_n(values.at(sequence.first_row + row, cache.head), cache.variant.value_dim, cache.value(slot));
  }
}

}  // namespace

void attend(const Attention& layer, const AttentionVariant& variant, const Batch& batch, Strided queries,
            Strided keys, Strided values, float* out) {
  if (!variant.read_only) {
#pragma omp for collapse(2) schedule(static, 1)
    for (int s = 0; s < batch.sequence_count; ++s)
      for (int head = 0; head < layer.kv_heads; ++head)
        write_cache({layer, variant, batch.blocks + batch.sequences[s].first_block, head}, batch.sequences[s],
                    keys, values);
  }

  static thread_local Scratch weight_scratch, path_scratch;
  const int group = layer.heads / layer.kv_heads;
  for (int s = 0; s < batch.sequence_count; ++s) {
    const Batch::Sequence& sequence = batch.sequences[s];
    const int slots = sequence.first_slot + sequence.rows, nodes = slots - sequence.trunk;
    const int stride = (ceil_div(slots, kBlockSlots) + 1) * kBlockSlots;
    float* weights = weight_scratch.get<float>(int64_t{kMaxQueries} * stride);
    int* paths = path_scratch.get<int>(kMaxQueries * nodes);
    const int query_count = sequence.rows * group, tiles = ceil_div(query_count, kMaxQueries);

#pragma omp for collapse(2) schedule(dynamic) nowait
    for (int kv_head = 0; kv_head < layer.kv_heads; ++kv_head) {
      for (int tile = 0; tile < tiles; ++tile) {
        const int first = tile * kMaxQueries, count = std::min(kMaxQueries, query_count - first);
        const HeadCache cache{layer, variant, batch.blocks + sequence.first_block, kv_head};
        Query tile_queries[kMaxQueries];
        for (int q = 0; q < count; ++q) {
          const int row = (first + q) / group, head = kv_head * group + (first + q) % group;
          Query& query = tile_queries[q];
          query.vector = queries.at(sequence.first_row + row, head);
          query.out = out + (int64_t{sequence.first_row + row} * layer.heads + head) * variant.value_dim;
          query.weights = weights + int64_t{q} * stride;
          query.path = paths + q * nodes;
          query.sink = variant.sinks ? variant.sinks + head : nullptr;
          find_visible(cache, batch, sequence, row, query);
        }
        const int end_slot = sequence.first_slot + (first + count - 1) / group + 1;
        with_constant<kMaxQueries>(
            count, [&](auto kQueries) { attend_tile<kQueries()>(cache, tile_queries, end_slot); });
      }
    }
  }
#pragma omp barrier
}

}  // namespace draftwire
