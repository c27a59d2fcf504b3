// The gated delta net over trunks and trees, in float32. delta_net/metadata.py defines its tables.
//
// Every token takes the same steps from the same state, whether it is prefilled, decoded, guessed or
// replayed from its record. So the result is the same bits under any pattern of rejection.
#include <algorithm>
#include <cmath>

#include "kernels.h"

namespace draftwire {

struct DeltaNet {
  float* states;             // [states, value_heads, key_dim, value_dim]
  float* inputs;             // [line_count, channels]
  float* record_keys;        // [records, key_heads, key_dim]
  float* record_updates;     // [records, value_heads, value_dim]
  float* record_log_decays;  // [records, value_heads]
  const float* qkv;          // [rows, channels]
  const float* conv_weight;  // [conv_width, channels]
  const float* log_decays;   // [rows, value_heads]
  const float* rates;        // [rows, value_heads]
  const int32_t *rows, *sequences, *lists;
  int32_t row_count, sequence_count, sequence_fields, first_record_line, line_count;
  int32_t key_heads, value_heads, key_dim, value_dim, conv_width;
  float epsilon;

  int64_t channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  float* cached_line(int line) const { return inputs + line * channels(); }
  const float* line(int line) const {
    return line < line_count ? cached_line(line) : qkv + (line - line_count) * channels();
  }
};

namespace {

constexpr int kWrites = 3;
// A tile of this many columns of a state stays in the first-level cache while its tokens go by.
constexpr int kTileColumns = 32;
constexpr int kTileVectors = kTileColumns / kLanes;

struct Sequence {
  int32_t first_row, source, path_start, path_len, nodes_start, cached_nodes, node_count;
  int32_t destinations[kWrites], write_steps[kWrites];
  // The lines of the written states' histories follow.
};

struct Node {
  int32_t record, parent;
};

const int32_t* fields_of(const DeltaNet& net, int sequence) {
  return net.sequences + int64_t{sequence} * net.sequence_fields;
}

void scale_to_length(float* head, int width, float length, float epsilon) {
  Floats squares = {};
  for (int i = 0; i < width; i += kLanes) {
    const Floats value = load_first(head + i, width - i);
    squares = multiply_add(value, value, squares);
  }
  const float scale = length / std::sqrt(lane_sum(squares) + epsilon);
  for (int i = 0; i < width; ++i) head[i] *= scale;
}

// Computes one row's queries, keys and values. A guess's record gets all but its updates.
void convolve(const DeltaNet& net, int64_t row, float* mixed) {
  const int32_t* lines = net.rows + row * (net.conv_width + 1);
  const int channels = net.channels(), key_channels = net.key_heads * net.key_dim;
  for (int i = 0; i < channels; i += kLanes) {
    Floats sum = {};
    for (int tap = 0; tap < net.conv_width; ++tap) {
      if (lines[tap] < 0) continue;
      const Floats weight = load_first(net.conv_weight + tap * channels + i, channels - i);
      sum = multiply_add(weight, load_first(net.line(lines[tap]) + i, channels - i), sum);
    }
    store_first(mixed + i, sum / (1.0f + exponential(-sum)), channels - i);
  }
  for (int head = 0; head < 2 * net.key_heads; ++head) {
    const float length = head < net.key_heads ? 1 / std::sqrt(float(net.key_dim)) : 1.0f;
    scale_to_length(mixed + head * net.key_dim, net.key_dim, length, net.epsilon);
  }
  const int64_t record = lines[net.conv_width];
  if (record < 0) return;
  std::copy_n(net.qkv + row * channels, channels, net.cached_line(net.first_record_line + record));
  std::copy_n(mixed + key_channels, key_channels, net.record_keys + record * key_channels);
  std::copy_n(net.log_decays + row * net.value_heads, net.value_heads,
              net.record_log_decays + record * net.value_heads);
}

// The oldest line goes first, so a history may move up in place.
void keep_histories(const DeltaNet& net, const int32_t* fields) {
  const Sequence& sequence = *reinterpret_cast<const Sequence*>(fields);
  const int32_t* lines = fields + sizeof(Sequence) / sizeof(int32_t);
  const int history = net.conv_width - 1;
  for (int write = 0; write < kWrites; ++write) {
    for (int i = 0; i < history && sequence.destinations[write] >= 0; ++i) {
      float* destination = net.cached_line(sequence.destinations[write] * history + i);
      const int line = lines[write * history + i];
      if (line < 0) std::fill_n(destination, net.channels(), 0.0f);
      else std::memmove(destination, net.line(line), net.channels() * sizeof(float));
    }
  }
}

// Some columns of one head's state. Columns evolve independently, so tiles never wait for each other.
// A tile is [key_dim, kTileVectors]. Steps read one and write another, which may be the same.
struct Columns {
  const DeltaNet& net;
  const float* mixed;
  float* out;
  int head, first_column;

  int key_offset() const { return head / (net.value_heads / net.key_heads) * net.key_dim; }
  // Where these columns lie in an array of [rows or records, value_heads, value_dim].
  int64_t offset(int64_t row) const { return (row * net.value_heads + head) * net.value_dim + first_column; }

  void read(const float* source, Floats* vectors) const {
    DW_UNROLL
    for (int v = 0; v < kTileVectors; ++v)
      vectors[v] = load_first(source + v * kLanes, net.value_dim - first_column - v * kLanes);
  }
  void write(const Floats* vectors, float* target) const {
    DW_UNROLL
    for (int v = 0; v < kTileVectors; ++v)
      store_first(target + v * kLanes, vectors[v], net.value_dim - first_column - v * kLanes);
  }
  float* state_row(int64_t state, int k) const {
    return net.states + ((state * net.value_heads + head) * net.key_dim + k) * net.value_dim + first_column;
  }

  void replay(int64_t record, const Floats* from, Floats* to) const {
    const float* key = net.record_keys + record * net.key_heads * net.key_dim + key_offset();
    const float decay = std::exp(net.record_log_decays[record * net.value_heads + head]);
    Floats update[kTileVectors];
    read(net.record_updates + offset(record), update);
    for (int k = 0; k < net.key_dim; ++k) {
      DW_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        to[k * kTileVectors + v] = multiply_add(splat(key[k]), update[v], from[k * kTileVectors + v] * decay);
    }
  }

  // Applies the delta rule to a row, and writes its output and any record.
  void step(int64_t row, int64_t record, const Floats* from, Floats* to) const {
    const int key_channels = net.key_heads * net.key_dim;
    const float* channels = mixed + row * net.channels();
    const float *query = channels + key_offset(), *key = query + key_channels;
    const float decay = std::exp(net.log_decays[row * net.value_heads + head]);
    Floats recalled[kTileVectors] = {}, result[kTileVectors] = {}, update[kTileVectors];
    for (int k = 0; k < net.key_dim; ++k) {
      DW_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        recalled[v] = multiply_add(splat(key[k]), from[k * kTileVectors + v], recalled[v]);
    }
    read(channels + 2 * key_channels + offset(0), update);
    DW_UNROLL
    for (int v = 0; v < kTileVectors; ++v)
      update[v] = (update[v] - recalled[v] * decay) * net.rates[row * net.value_heads + head];
    for (int k = 0; k < net.key_dim; ++k) {
      DW_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const Floats state = multiply_add(splat(key[k]), update[v], from[k * kTileVectors + v] * decay);
        to[k * kTileVectors + v] = state;
        result[v] = multiply_add(splat(query[k]), state, result[v]);
      }
    }
    write(result, out + offset(row));
    if (record >= 0) write(update, net.record_updates + offset(record));
  }

  // Returns the state after `node`, which it rebuilds in `branch` from the state after the trunk.
  const Floats* state_after(const Node* nodes, int node, const Floats* trunk, Floats* branch) const {
    if (node < 0) return trunk;
    replay(nodes[node].record, state_after(nodes, nodes[node].parent, trunk, branch), branch);
    return branch;
  }

  void run(const Sequence& sequence) const {
    static thread_local Scratch scratch;
    Floats* trunk = scratch.get<Floats>(2 * net.key_dim * kTileVectors);
    Floats* branch = trunk + net.key_dim * kTileVectors;
    if (sequence.source < 0) std::fill(trunk, branch, Floats{});
    for (int k = 0; k < net.key_dim && sequence.source >= 0; ++k)
      read(state_row(sequence.source, k), trunk + k * kTileVectors);

    int steps = 0, row = sequence.first_row;
    for (int index = 0; index < kWrites; ++index) {
      for (; steps < sequence.write_steps[index]; ++steps) {
        if (steps < sequence.path_len) replay(net.lists[sequence.path_start + steps], trunk, trunk);
        else step(row++, -1, trunk, trunk);
      }
      for (int k = 0; k < net.key_dim && sequence.destinations[index] >= 0; ++k)
        write(trunk + k * kTileVectors, state_row(sequence.destinations[index], k));
    }

    const Node* nodes = reinterpret_cast<const Node*>(net.lists + sequence.nodes_start);
    for (int node = sequence.cached_nodes; node < sequence.node_count; ++node) {
      const int parent = nodes[node].parent;
      const bool goes_on = node > sequence.cached_nodes && parent == node - 1;
      step(row++, nodes[node].record, goes_on ? branch : state_after(nodes, parent, trunk, branch), branch);
    }
  }
};

}  // namespace

// Runs one layer, into out[rows, value_heads, value_dim].
DW_EXPORT void dw_delta_net(const DeltaNet* layer, float* out, int threads) {
  const DeltaNet& net = *layer;
  static thread_local Scratch scratch;
  float* mixed = scratch.get<float>(net.row_count * net.channels());
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (int row = 0; row < net.row_count; ++row) convolve(net, row, mixed + row * net.channels());
#pragma omp for nowait
    for (int s = 0; s < net.sequence_count; ++s) keep_histories(net, fields_of(net, s));
#pragma omp for collapse(2) schedule(dynamic)
    for (int s = 0; s < net.sequence_count; ++s) {
      for (int head = 0; head < net.value_heads; ++head) {
        for (int column = 0; column < net.value_dim; column += kTileColumns)
          Columns{net, mixed, out, head, column}.run(*reinterpret_cast<const Sequence*>(fields_of(net, s)));
      }
    }
  }
}

}  // namespace draftwire
