// The batch as native code sees it. records.py and native.py mirror these records, field for field.
#pragma once

#include <stdint.h>

#if defined(__HIPCC__) || defined(__CUDACC__)
#define DW_FUNCTION __device__ inline __attribute__((always_inline))
#define DW_UNROLL _Pragma("unroll")
#else
#define DW_FUNCTION inline
#define DW_UNROLL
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
  int32_t stops_masked_before;  // stop ids are masked before this position
  int32_t top_k;                // 0 for none
  int32_t wants_logprobs;
  uint32_t seed_low, seed_high, choice;
  float temperature;  // 0 for greedy, and then there is no filter
  float top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty;
};

struct Row {
  int32_t request;
  int32_t parent;    // a row of the batch; -1 for a request's first
  int32_t token;     // the guess that this row follows
  int32_t position;  // of the token that this row chooses
  int32_t mask;      // an offset into `masks`; -1 for none
};

// A token that a request treats specially. With penalties on, every guess has an entry.
struct Entry {
  enum Flags : int32_t { kInPrompt = 1, kStop = 2, kBanned = 4 };
  int32_t token, flags, output_count;
  float bias;
};

struct Problem {
  enum Features : int32_t { kSampling = 1, kTopK = 2, kTopP = 4 };  // set if any request uses them
  const void* logits;  // [logit_rows, row_stride], of which the first `vocabulary` count
  const Request* requests;
  const Row* rows;
  const Entry* entries;
  const int32_t* selection;  // for ranking, each row of logits' index in `rows`; else null
  const uint8_t* masks;      // a bit for each token, set if it is allowed
  int64_t row_stride;
  int32_t data_type, vocabulary, request_count, logit_rows, features;
  int32_t top_count;  // how many best tokens a row reports; -1 if no row reports any logprob
};

}  // namespace draftwire
