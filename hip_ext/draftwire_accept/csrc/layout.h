// The batch as native code sees it. packing.py writes these records, field for field.
#pragma once

#include <stdint.h>

#if defined(__HIPCC__)
#define DW_FUNCTION __device__ inline
#else
#define DW_FUNCTION inline
#endif
#define DW_EXPORT extern "C" __attribute__((visibility("default")))

namespace draftwire {

enum DataType : int32_t { kFloat32, kBfloat16, kFloat16 };

// A row's choice is a token id, or one of these.
enum Failure : int32_t { kNotFinite = -1, kAllMasked = -2 };

// A request's rows are consecutive: the last committed token's, then one for each guess.
struct Request {
  int32_t first_row, rows;
  int32_t first_entry, entries;
  int32_t stops_masked_before;  // a position
  int32_t top_k;                // 0 for none
  uint32_t seed_low, seed_high, choice;
  float temperature;  // 0 for greedy
  float top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty;
};

struct Row {
  int32_t request;
  int32_t parent;    // a row of the batch; -1 for a request's first
  int32_t token;     // the guess that this row follows
  int32_t position;  // of the token that this row chooses
};

// A token that a request treats specially. With penalties on, every guess has an entry.
struct Entry {
  enum Flags : int32_t { kInPrompt = 1, kStop = 2, kBanned = 4 };
  int32_t token, flags, output_count;
  float bias;
};

struct Problem {
  const void* logits;  // [row_count, row_stride], of which the first `vocabulary` count
  const Request* requests;
  const Row* rows;
  const Entry* entries;
  int64_t row_stride;
  int32_t data_type, vocabulary, request_count, row_count;
};

}  // namespace draftwire
