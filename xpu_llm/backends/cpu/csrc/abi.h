// The C interface of the kernel library; ../abi.py reads its structures: keep to one member a line.
//
// Every field is 8 bytes wide, so neither side has padding to get wrong. What changes between
// steps (row counts, positions, block tables) is read through pointers, so a call can be replayed.
// Activations are float32, one row per token.
#pragma once

#include <cstdint>

#define XL_EXPORT extern "C" __attribute__((visibility("default")))

namespace xl {

class Pool;

enum class Encoding : int64_t {
    kFloat32, kFloat16, kBFloat16, kInteger, kTable, kFloat8E4M3, kFloat8E5M2, kMxfp4, kRotated, kShorts,
    // With super-blocks.
    kQ2_K, kQ3_K, kQ4_K, kQ5_K, kQ6_K, kIQ1_S, kIQ1_M, kIQ2_XXS, kIQ2_XS, kIQ2_S, kIQ3_XXS, kIQ3_S, kIQ4_XS, kIQ4_NL, kNvfp4,
};

enum class Activation : int64_t { kSilu, kGeluTanh, kSigmoid, kRelu, kIdentity, kGelu };

// Rows that may lie within wider ones.
struct Rows {
    float* operator[](int64_t row) const { return data + row * stride; }

    float* data;
    int64_t stride;
};

// A packed weight matrix; layout.h describes the bytes.
struct Matrix {
    const uint8_t* data;
    Encoding encoding;
    int64_t rows;
    int64_t columns;
    int64_t group_size;  // 0 for floats, which need nothing below
    int64_t bits;
    int64_t has_minimum;
    const float* levels;  // what each code is worth, before its group's scale
    const uint16_t* grid;  // of the formats that have one; see quant/super_blocks.py
    const float* column_scales;    // of a rotated format
    int64_t column_scales_stride;  // from one expert's to the next
};

// One layer's keys and values; cache.h describes the bytes.
struct Cache {
    void* data;
    Encoding encoding;
    int64_t planes;  // 1 if the keys serve as values
    int64_t heads;
    int64_t slots;
    int64_t head_dim;
};

struct EmbedArgs {
    const int32_t* count;
    const int32_t* token_ids;
    Matrix table;
    float* out;
    double scale;
    int64_t first;
};

struct GatherRowsArgs {
    const int32_t* count;
    const int32_t* indices;
    Rows x;
    int64_t width;
    int64_t accumulate;
    float* out;
};

struct PoolRowsArgs {
    const int32_t* count;
    const int32_t* starts;
    const int32_t* ends;
    Rows x;
    int64_t width;
    float* out;
};

struct GatherColumnsArgs {
    const int32_t* count;
    const int32_t* indices;
    const float* x;
    int64_t width;
    float* out;
};

struct NormArgs {
    const int32_t* count;
    Rows x;
    const float* weight;
    int64_t width;
    int64_t stretches;  // of that width in a row
    double epsilon;
    int64_t accumulate;
    Rows out;
};

struct LayerNormArgs {
    const int32_t* count;
    Rows x;
    const float* weight;
    const float* bias;  // may be null
    int64_t width;
    double epsilon;
    Rows out;
};

struct LinearArgs {
    const int32_t* count;
    const float* x;
    Matrix weight;
    const float* bias;  // may be null
    int64_t accumulate;
    uint8_t* scratch;
    float* out;
    int64_t out_stride;
};

struct AddLowRankArgs {
    const int32_t* count;
    const int32_t* adapters;
    Rows x;
    const int32_t* ranks;
    const void* down;  // [adapter][most_rank][columns]
    const void* up;    // [adapter][most_rank][rows]
    Encoding encoding;
    int64_t most_rank;
    int64_t columns;
    int64_t rows;
    uint8_t* scratch;
    Rows out;
};

struct ActivateArgs {
    const int32_t* count;
    Rows x;
    Activation activation;
    int64_t width;
    Rows out;
};

struct ClampArgs {
    const int32_t* count;
    Rows x;
    const float* bounds;
    int64_t width;
    Rows out;
};

struct GatedActivationArgs {
    const int32_t* count;
    Rows gate;
    int64_t has_one_gate;  // for a whole row
    Rows up;
    Activation activation;
    int64_t width;
    float* out;
};

struct SoftCapArgs {
    const int32_t* count;
    float* logits;
    int64_t width;
    double cap;
};

struct ScaleArgs {
    const int32_t* count;
    const float* x;
    const float* weight;
    int64_t has_one_weight;  // for a whole row
    int64_t width;
    float* out;
};

struct MultiplyHeadsArgs {
    const int32_t* count;
    const float* x;
    int64_t x_width;  // of one head, as are the next two
    int64_t out_width;
    int64_t rows;
    Matrix weight;
    int64_t heads;
    int64_t capacity;
    uint8_t* scratch;
    Rows out;
};

struct RouteArgs {
    const int32_t* count;
    const float* x;
    int64_t experts;
    int64_t active;
    int64_t uses_softmax;
    double logit_scale;
    int64_t groups;
    int64_t kept_groups;
    int64_t renormalizes;
    double epsilon;
    double factor;
    const float* offsets;  // these two may be null
    const float* scales;
    float* out;
};

struct ExpertsArgs {
    const int32_t* count;
    const float* x;
    Rows scores;
    int64_t experts;
    int64_t first_held;
    int64_t held;
    int64_t active;
    int64_t renormalizes;
    int64_t has_weights;  // in place of scores
    int64_t weighs_inputs;
    int64_t is_gated;
    Activation activation;
    double limit;  // with a clamped SwiGLU, and otherwise 0
    double alpha;
    const float* gate_up_bias;  // both or neither
    const float* down_bias;
    Matrix gate_up;  // the held experts' rows, each one's in whole panels
    Matrix down;
    int64_t capacity;  // the most tokens
    uint8_t* scratch;
    float* out;
};

// Blocks are negative where there is none.
struct StateBatch {
    const int32_t* sequence_count;
    const int32_t* query_starts;
    const int32_t* sources;
    const int32_t* targets;
    const int32_t* snapshots;
};

struct ConvolveArgs {
    StateBatch batch;
    Rows x;
    Matrix taps;
    const float* bias;  // may be null
    Activation activation;
    float* tails;
    float* out;
};

struct DeltaRuleArgs {
    StateBatch batch;
    int64_t key_heads;
    int64_t value_heads;
    int64_t key_dim;
    int64_t value_dim;
    const float* qkv;
    const float* rates;
    const float* decay;
    float* states;
    float* out;
};

struct SelectiveScanArgs {
    StateBatch batch;
    int64_t groups;
    int64_t heads;
    int64_t state_dim;
    int64_t head_dim;
    const float* x;
    Rows steps;
    const float* decay;
    float* states;
    float* out;
};

struct RopeStoreArgs {
    const int32_t* count;
    const int32_t* positions;
    const int32_t* slots;
    Rows cos_sin;
    int64_t query_heads;
    int64_t rope_start;
    int64_t rope_width;
    int64_t is_interleaved;
    int64_t scales_queries;
    int64_t stores;
    Rows qkv;
    Cache cache;
};

struct AttentionArgs {
    const int32_t* sequence_count;
    const int32_t* query_starts;
    const int32_t* positions;
    const int32_t* spans;  // may be null
    const int32_t* block_tables;
    int64_t blocks_per_table;
    int64_t block_size;
    int64_t query_heads;
    int64_t window;  // 0: the whole context
    int64_t is_chunked;
    double scale;
    double cap;  // 0: none
    const float* sinks;  // may be null
    Rows qkv;
    Cache cache;
    uint8_t* scratch;
    float* out;
};

struct CopyBlocksArgs {
    const int32_t* count;
    const int32_t* source_blocks;
    const int32_t* target_blocks;
    int64_t block_size;
    Cache source;
    Cache target;
};

struct SampleArgs {
    const int32_t* count;
    const float* logits;
    int64_t vocabulary;
    const float* temperature;
    const float* top_n_sigma;
    const int32_t* top_k;
    const float* top_p;
    const float* min_p;
    const float* repetition_penalty;
    const float* presence_penalty;
    const float* frequency_penalty;
    const float* uniform;
    const int32_t* history;
    int64_t history_capacity;
    const int32_t* history_length;
    const int32_t* prompt_length;
    const int32_t* given_token;
    const int32_t* bias_count;
    const int32_t* bias_tokens;
    const float* bias_values;
    int64_t bias_capacity;
    const int32_t* has_mask;
    const uint32_t* mask;
    uint8_t* scratch;
    int32_t* tokens;
};

struct LogProbabilitiesArgs {
    const int32_t* count;
    const float* logits;
    int64_t vocabulary;
    const int32_t* tokens;
    const int32_t* top_logprobs;
    int64_t max_logprobs;
    float* chosen;
    int32_t* top_tokens;
    float* top_values;
};

struct QuantizeArgs {
    const void* weights;
    Encoding encoding;
    int64_t groups;
    int64_t group_size;
    int64_t bits;
    uint8_t* out;
};

struct FeedbackGainsArgs {
    const float* directions;  // [column][direction], after the transform
    int64_t columns;
    int64_t direction_count;  // a multiple of 8, up to 64
    float* out;
};

struct RoundRotatedArgs {
    const void* weights;
    Encoding encoding;
    int64_t rows;
    int64_t columns;
    int64_t group_size;
    int64_t bits;
    double step;  // the scale for weights of unit size
    const float* column_scales;
    int64_t direction_count;
    const float* directions;
    const float* gains;
    uint8_t* out;
};

using Op = void(Pool*, const void* args);

struct Call {
    Op* op;
    const void* args;
};

}  // namespace xl
