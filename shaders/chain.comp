#version 450
// Generated from templates/kernels/chain.jinja by `python -m gpusample.codegen`. Do not edit.
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_EXT_control_flow_attributes : require

layout(constant_id = 0) const uint WORKGROUP_SIZE = 256u;
layout(constant_id = 1) const uint CAPACITY = 1024u;
layout(constant_id = 2) const uint COUNTS_LOOPS = 0u;
layout(local_size_x_id = 0) in;

layout(binding = 0) readonly buffer logits_as_uint { uint logits[]; };
layout(binding = 0) readonly buffer logits_as_uvec4 { uvec4 logits_quads[]; };
layout(binding = 1) readonly buffer unconditional_as_uint { uint unconditional[]; };
layout(binding = 2) readonly buffer mask_as_uint { uint mask[]; };
layout(binding = 3) readonly buffer tokens_as_uint { uint tokens[]; };
layout(binding = 4) readonly buffer draft_probs_as_uint { uint draft_probs[]; };
layout(binding = 5) readonly buffer blocks_as_uint { uint blocks[]; };
layout(binding = 6) buffer state_as_uint { uint state[]; };
layout(binding = 6) buffer state_as_uvec2 { uvec2 state_pairs[]; };
layout(binding = 6) buffer state_as_uvec4 { uvec4 state_quads[]; };
layout(binding = 7) buffer scratch_as_uint { uint scratch[]; };
layout(binding = 7) buffer scratch_as_uvec2 { uvec2 scratch_pairs[]; };
layout(binding = 7) buffer scratch_as_uvec4 { uvec4 scratch_quads[]; };
layout(binding = 8) buffer results_as_uint { uint results[]; };
layout(binding = 9) buffer to_the_host { uint loops_were_cut, always_one, next_is_demanded; };
layout(push_constant) uniform Scalars { uint vocab, vocab_start, positions, options, blocks_at, logits_at, logits_stride, unconditional_at, unconditional_stride, mask_at, mask_stride, tokens_at, tokens_stride, draft_probs_at, draft_probs_stride, turn, first_row, status_at, token_counts_at, chunks, chunk_shift, most_singles, scratch_stride, nans_at, matches_at, parts_at, gathered_at, most_gathered, parts, splits_done; };

#define DEVICE
#define INOUT(type) inout type
#define UNROLL [[unroll]]
#define ROLLED [[dont_unroll]]
#define MOST_SUBGROUPS (WORKGROUP_SIZE / 4u)

// Threads are numbered by subgroup and lane, since Vulkan does not tie those to local ids. The width
// is derived because gl_SubgroupSize may be only an upper bound. A wider subgroup counts as several.
#define MOST_LANES 32u
uint native_width() { return WORKGROUP_SIZE >> findMSB(gl_NumSubgroups); }
uint thread_id() { return gl_SubgroupID * native_width() + gl_SubgroupInvocationID; }
uint subgroup_width() { return min(native_width(), MOST_LANES); }
uint subgroup_count() { return max(gl_NumSubgroups, WORKGROUP_SIZE / MOST_LANES); }
uint lane_id() { return mix(gl_SubgroupInvocationID, gl_SubgroupInvocationID % MOST_LANES, native_width() > MOST_LANES); }
uint subgroup_id() { return mix(gl_SubgroupID, thread_id() / MOST_LANES, native_width() > MOST_LANES); }
bool in_first_subgroup() { return subgroup_id() == 0u; }
uint group_x() { return gl_WorkGroupID.x; }
uint group_y() { return gl_WorkGroupID.y; }
uint group_z() { return gl_WorkGroupID.z; }
uint groups_x() { return gl_NumWorkGroups.x; }

void buffer_barrier() {
    groupMemoryBarrier();
    barrier();
}

// Dispatches are a pipeline barrier apart, and results are in host memory already.
void refresh_cache() {}
void await_previous() {}
void release_next() {}
void demand_next() { next_is_demanded = 1u; }
#define write_if_bound(buffer, at, value)

// What cuda.jinja needs for speed, and explains.
uint unforeseen_zero() { return 0u; }
uint either(bool first, uint a, uint b) { return mix(b, a, first); }
uint either_if_any(uint bits, uint a, uint b) { return mix(b, a, bits != 0u); }
#define read_in_place(word) (word)
#define streamed(quad) (quad)

#define half_at(buffer, at) (buffer[(at) >> 1] >> ((at) & 1u) * 16u & 0xffffu)
#define byte_at(buffer, at) (buffer[(at) >> 2] >> ((at) & 3u) * 8u & 0xffu)
#define word_if(wanted, buffer, at, offset) mix(0u, buffer[mix(0u, (at) + (offset), wanted)], wanted)

uint bit_length(uint value) { return uint(findMSB(value) + 1); }
uint bit_count(uint value) { return uint(bitCount(value)); }
uint lowest_bit(uint value) { return uint(findLSB(value)); }

// By hand, since unpackHalf2x16 may flush subnormals and lose NaN.
uint widen_half(uint bits) {
    uint magnitude = bits & 0x7fffu;
    uint wide = (magnitude << 13) + mix(0x38000000u, 0x70000000u, magnitude >= 0x7c00u);
    uint subnormal = floatBitsToUint(float(magnitude) * uintBitsToFloat(0x33800000u));
    return mix(wide, subnormal, magnitude < 0x400u) | (bits & 0x8000u) << 16;
}

// Rounded once each, never fused.
float add(float a, float b) { precise float result = a + b; return result; }
float sub(float a, float b) { precise float result = a - b; return result; }
float mul(float a, float b) { precise float result = a * b; return result; }

// These differ between devices, so they serve for bounds only.
float rough_exp2(float power) { return exp2(power); }
float rough_log2(float value) { return log2(value); }

// A wide is a 64-bit integer in a uvec2, low word first.
uvec2 wide_add(uvec2 a, uvec2 b) {
    uint carry;
    uint low = uaddCarry(a.x, b.x, carry);
    return uvec2(low, a.y + b.y + carry);
}
uvec2 wide_sub(uvec2 a, uvec2 b) { return uvec2(a.x - b.x, a.y - b.y - uint(a.x < b.x)); }
uvec2 wide_product(uint a, uint b) {
    uvec2 product;
    umulExtended(a, b, product.y, product.x);
    return product;
}
bool wide_less(uvec2 a, uvec2 b) {
    bool high = a.y < b.y, tied = a.y == b.y, low = a.x < b.x;  // on plain variables, || and && make no branches
    return high || (tied && low);
}

// Collectives of a whole subgroup. They are shuffles because NVIDIA's driver miscompiles subgroup arithmetic,
// and have no loop or branch because it would test for convergence at each. Beyond its subgroup, a lane finds 0.
uint lanes_max(uint value) {
    uint width = subgroup_width();
    value = max(value, mix(0u, subgroupShuffleXor(value, 1u), 1u < width));
    value = max(value, mix(0u, subgroupShuffleXor(value, 2u), 2u < width));
    value = max(value, mix(0u, subgroupShuffleXor(value, 4u), 4u < width));
    value = max(value, mix(0u, subgroupShuffleXor(value, 8u), 8u < width));
    value = max(value, mix(0u, subgroupShuffleXor(value, 16u), 16u < width));
    return value;
}
uint lanes_sum(uint value) {
    uint width = subgroup_width();
    value = value + mix(0u, subgroupShuffleXor(value, 1u), 1u < width);
    value = value + mix(0u, subgroupShuffleXor(value, 2u), 2u < width);
    value = value + mix(0u, subgroupShuffleXor(value, 4u), 4u < width);
    value = value + mix(0u, subgroupShuffleXor(value, 8u), 8u < width);
    value = value + mix(0u, subgroupShuffleXor(value, 16u), 16u < width);
    return value;
}
float lanes_sum(float value) {
    uint width = subgroup_width();
    value = value + mix(0.0f, subgroupShuffleXor(value, 1u), 1u < width);
    value = value + mix(0.0f, subgroupShuffleXor(value, 2u), 2u < width);
    value = value + mix(0.0f, subgroupShuffleXor(value, 4u), 4u < width);
    value = value + mix(0.0f, subgroupShuffleXor(value, 8u), 8u < width);
    value = value + mix(0.0f, subgroupShuffleXor(value, 16u), 16u < width);
    return value;
}
uint lanes_running_sum(uint value) {
    uint lane = lane_id();
    value = value + mix(0u, subgroupShuffle(value, gl_SubgroupInvocationID - 1u), 1u <= lane);
    value = value + mix(0u, subgroupShuffle(value, gl_SubgroupInvocationID - 2u), 2u <= lane);
    value = value + mix(0u, subgroupShuffle(value, gl_SubgroupInvocationID - 4u), 4u <= lane);
    value = value + mix(0u, subgroupShuffle(value, gl_SubgroupInvocationID - 8u), 8u <= lane);
    value = value + mix(0u, subgroupShuffle(value, gl_SubgroupInvocationID - 16u), 16u <= lane);
    return value;
}

#define PACK 8u
#define HUGE 1.0e+30f
#define LARGEST_SCORE 9.9999994e+29f
#define LARGEST_FLOAT 3.4028235e+38f
#define LOG2_E 1.442695e+00f
#define LN_2 6.931472e-01f
#define SIGN 0x80000000u
#define ALL_BITS 0xffffffffu
#define INFINITY_BITS 0x7f800000u
#define MINUS_INFINITY_BITS 0xff800000u
#define SMALLEST_BITS 0x00800000u
#define WIDE_ZERO uvec2(0u, 0u)
#define WIDE_MOST uvec2(ALL_BITS, ALL_BITS)
#define LOWEST_KEY 1u
#define INFINITE_KEY (floatBitsToUint(HUGE) | SIGN)
#define ORDER_OF_ZEROS (SIGN - SMALLEST_BITS)  // the subnormals begin here
#define STREAM_DRAW 0u
#define STREAM_XTC 1u
#define STREAM_ACCEPT 2u
#define STREAM_RESIDUAL 3u
#define LEAST_NOISE -3.9f
#define MOST_NOISE 45.2f
#define OPTION_FLOAT16 1u
#define OPTION_BFLOAT16 2u
#define OPTION_MASK_WORDS 4u
#define OPTION_MASK_BYTES 8u
#define OPTION_WIDE_TOKENS 16u
#define OPTION_DRAFT_PROBS 32u
#define OPTION_PACK_MAXIMA 128u
#define OPTION_PUBLISH 256u
#define OPTION_APPEND 512u
#define OPTION_TOTAL 1024u
#define OPTION_SUMMARY 2048u
#define OPTION_TWO_SHORTCUTS 16384u
#define OPTION_BESIDE 32768u
#define OPTION_SPLIT_FOLLOWS 65536u
#define OPTION_TREE 4194304u
#define OPTION_DEPTHS 33554432u
#define SUMMARY_DEFERRED 0u
#define SUMMARY_ASKS 1u
#define SUMMARY_SPLIT_STEPS 2u
#define SUMMARY_TOKEN 3u
#define SUMMARY_STATUS 4u
#define SUMMARY_PASSED 5u
#define SUMMARY_HOLDS_STOPS 6u
#define SUMMARY_WINNER_KEY 7u
#define SUMMARY_BEST 8u
#define SUMMARY_SCALE 9u
#define SUMMARY_TOTAL 10u
#define SUMMARY_FIRST_ID 11u
#define SUMMARY_FIRST_KEY 12u
#define SUMMARY_LAST_ID 13u
#define SUMMARY_LAST_KEY 14u
#define SUMMARY_INVERSE_TOTAL 15u
#define SUMMARY_TARGET 16u
#define SUMMARY_OFFSET 17u
#define SUMMARY_RUNNING_FIRST 18u
#define SUMMARY_RUNNING_SECOND 19u
#define SUMMARY_DEPTH 20u
#define SUMMARY_PARENT 21u
#define FLAG_LIVE 1u
#define FLAG_GUIDED 2u
#define FLAG_ROUNDED 4u
#define FLAG_COMPOUNDS 8u
#define FLAG_REPETITION_SEES_PROMPT 16u
#define FLAG_FREQUENCY_SEES_PROMPT 32u
#define FLAG_SEARCHES 64u
#define FLAG_RACES 128u
#define FLAG_PROCESSED_LOGPROBS 8192u
#define FLAG_MIROSTAT 32768u
#define FLAG_ADAPTIVE_P 65536u
#define STATUS_OK 0u
#define STATUS_EMPTY 1u
#define STATUS_NAN 2u
#define STATUS_STOP 4u
#define STATUS_FULL 8u
#define MAXIMA_AT 32u
#define PREPARE_WORKGROUP 128u
#define MAX_DRAFT 64u
#define SHARED_WORDS 96u
#define STEPS_AT 76u
#define FIELD_LENGTH 0u
#define FIELD_STOPPED 1u
#define FIELD_COUNTED 3u
#define row_prompt_length record[4u]
#define row_capacity record[5u]
#define row_seed_low read_in_place(record[6u])
#define row_seed_high read_in_place(record[7u])
#define row_counted_list_at record[8u]
#define row_counted_bitmap_at record[9u]
#define row_counts_at record[10u]
#define row_count_bits record[11u]
#define row_running_at record[12u]
#define row_stops_at record[13u]
#define row_allowed_at record[17u]
#define row_protected_at record[18u]
#define row_programs_at record[21u]
#define row_contexts_at record[24u]
#define row_history_at record[26u]
#define row_flags record[27u]
#define row_stop_count record[32u]
#define row_min_keep read_in_place(record[35u])
#define row_scale uintBitsToFloat(read_in_place(record[36u]))
#define row_temperature uintBitsToFloat(read_in_place(record[37u]))
#define row_dynatemp_low uintBitsToFloat(read_in_place(record[38u]))
#define row_dynatemp_span uintBitsToFloat(read_in_place(record[39u]))
#define row_dynatemp_exponent uintBitsToFloat(read_in_place(record[40u]))
#define row_top_h read_in_place(record[41u])
#define row_sigmas uintBitsToFloat(read_in_place(record[42u]))
#define row_top_k read_in_place(record[43u])
#define row_top_p read_in_place(record[44u])
#define row_log_min_p uintBitsToFloat(read_in_place(record[45u]))
#define row_typical_p read_in_place(record[46u])
#define row_epsilon uintBitsToFloat(read_in_place(record[47u]))
#define row_eta uintBitsToFloat(read_in_place(record[48u]))
#define row_sqrt_eta uintBitsToFloat(read_in_place(record[49u]))
#define row_xtc_probability uintBitsToFloat(read_in_place(record[50u]))
#define row_xtc_threshold uintBitsToFloat(read_in_place(record[51u]))
#define row_guidance uintBitsToFloat(read_in_place(record[52u]))
#define row_repetition uintBitsToFloat(read_in_place(record[53u]))
#define row_inverse_repetition uintBitsToFloat(read_in_place(record[54u]))
#define row_log2_repetition uintBitsToFloat(read_in_place(record[55u]))
#define row_frequency uintBitsToFloat(read_in_place(record[56u]))
#define row_presence uintBitsToFloat(read_in_place(record[57u]))
#define row_penalty_window read_in_place(record[58u])
#define row_dry_multiplier uintBitsToFloat(read_in_place(record[59u]))
#define row_log2_dry_base uintBitsToFloat(read_in_place(record[60u]))
#define row_dry_allowed read_in_place(record[61u])
#define row_min_tokens read_in_place(record[64u])
#define row_running_first uintBitsToFloat(read_in_place(record[70u]))
#define row_running_second uintBitsToFloat(read_in_place(record[71u]))
#define row_running_goal uintBitsToFloat(read_in_place(record[72u]))
#define row_running_rate uintBitsToFloat(read_in_place(record[73u]))
#define NO_TOKEN ALL_BITS
#define HASH_MULTIPLIER 2654435761u
#define NO_ENTRY uvec4(0u, 0u, 0u, 0u)
#define MATCHES_HEAD 4u
#define MATCH_BITS 10u
#define MATCH_BAN ((1u << MATCH_BITS) - 1u)
#define PACKS 1u
#define HELD (PACKS * PACK)
#define BIAS_BY_CONTEXT 2139095040u
#define BEFORE_POSITION 2147483648u
#define SHARPNESS 1.0e+01f
#define INVERSE_WIDTH 3.3333333e+00f
#define CHUNKS_AT_ONCE 12u
#define LOT_SPAN (CHUNKS_AT_ONCE * WORKGROUP_SIZE)
#define NO_BOUND ALL_BITS
#define RANKS_EACH 4u  // CAPACITY is at most this many workgroups
#define FEW_CANDIDATES 256u
#define COMPARED_AT_ONCE 8u
#define ASK_COUNT 256u
#define ASK_MASS 512u
#define ASK_DEPTH 1024u
#define ASK_SPREAD 2048u
#define ASK_ENDS 4096u
#define ASK_NEAR 8192u
#define ASK_PROPOSED 16384u
#define ASK_CUT 32768u
#define ASK_WIDEN 65536u
#define ASK_PROTECTED 131072u
#define FUNCTION_BITS 255u
#define ENDS_STAGE 16777216u
#define DRAWS 33554432u
#define SPREAD_BITS 20u
#define NO_CUT 0u
#define BY_RANK 1u
#define BY_SCORE 2u
#define BY_NEARNESS 3u
#define OPERATION_COUNT 0u
#define OPERATION_BEST_SCORE 1u
#define OPERATION_BEST_P 2u
#define OPERATION_ENTROPY 3u
#define OPERATION_MEAN_SCORE 4u
#define OPERATION_STD_SCORE 5u
#define OPERATION_CONSTANT 7u
#define OPERATION_EXP 8u
#define OPERATION_LOG 9u
#define OPERATION_SQRT 10u
#define OPERATION_ADD 11u
#define OPERATION_SUBTRACT 12u
#define OPERATION_MULTIPLY 13u
#define OPERATION_DIVIDE 14u
#define OPERATION_MINIMUM 15u
#define OPERATION_MAXIMUM 16u
#define OPERATION_LESS 17u
#define OPERATION_LESS_EQUAL 18u
#define OPERATION_WHERE 20u
#define OUTCOME_WITH_P_AT_LEAST 0u
#define OUTCOME_WITH_SCORE_AT_LEAST 1u
#define OUTCOME_FIRST 2u
#define OUTCOME_WITH_MASS 3u
#define MAX_PROGRAM 64u
#define LEAST_DIVISOR 1.0e-37f
#define LEAST_SQUARE 1.0e-30f
#define MOST_KEPT 4.194304e+06f
#define JUST_BELOW 9.999995e-01f
#define NAN_BITS 0x7fc00000u
#define DRAFT_PASSED INFINITE_KEY  // above every other value
#define FIRST_GUESS (CAPACITY / 48u)  // of the tokens that a cut by mass takes; the fourth still fits
#define GUESS_GROWTH 3u
#define SPARE_CHUNKS 8u  // a guess that leaves out only a few chunks is a noisy one
#define PART_WORDS 12u
#define LONG_PASS 2048u
#define MOST_SPLITS 4u
#define NO_SPLIT ALL_BITS
#define POSTPONED 2u  // as SUMMARY_DEFERRED
#define GATHERING 1u  // a place that no step has: it marks the pass that gathered ranks
#define GATHERED_AT_ONCE 4u

shared uvec2 partials[2u * MOST_SUBGROUPS];
shared uint record[SHARED_WORDS];
shared uint histogram[2u * WORKGROUP_SIZE];  // all zeros between uses
shared uvec4 crossing_point;
shared uint chunk_list[CAPACITY];
shared uint claims[2];  // of chunk_list, and of candidates
shared uvec2 candidates[CAPACITY + COMPARED_AT_ONCE];
shared uint leading_values[2u * MOST_SUBGROUPS];

DEVICE uvec2 either_wide(bool first, uvec2 a, uvec2 b) { return uvec2(either(first, a.x, b.x), either(first, a.y, b.y)); }

DEVICE uvec2 wide_max(uvec2 a, uvec2 b) { return wide_less(a, b) ? b : a; }

DEVICE uvec2 wide_min(uvec2 a, uvec2 b) { return wide_less(a, b) ? a : b; }

DEVICE uvec2 wide_not(uvec2 a) { return uvec2(~a.x, ~a.y); }

DEVICE bool wide_equal(uvec2 a, uvec2 b) { return a.x == b.x && a.y == b.y; }

DEVICE uvec2 wide_times(uvec2 a, uint factor) { return wide_add(wide_product(a.x, factor), uvec2(0u, a.y * factor)); }

DEVICE uint wide_bit_length(uvec2 a) { return a.y != 0u ? 32u + bit_length(a.y) : bit_length(a.x); }

// Shifts are below 64.
DEVICE uvec2 wide_shifted(uint value, uint left) {
    return left >= 32u ? uvec2(0u, value << (left & 31u)) : uvec2(value << left, value >> 1 >> (31u - left));
}

DEVICE uint wide_bits_from(uvec2 a, uint bit) {
    return bit >= 32u ? a.y >> (bit & 31u) : a.x >> bit | a.y << 1 << (31u - bit);
}

// Computing both sides costs less than a branch.
DEVICE float either_float(bool first, float a, float b) {
    return uintBitsToFloat(either(first, floatBitsToUint(a), floatBitsToUint(b)));
}

DEVICE bool is_nan(uint bits) { return bits << 1 > INFINITY_BITS << 1; }

DEVICE bool is_finite(float score) { return abs(score) < HUGE; }

// A logit as a score: NaN is -HUGE, nothing lies beyond HUGE, and subnormals are +0.
DEVICE float sanitize(uint bits) {
    uint magnitude = min(bits & ~SIGN, floatBitsToUint(HUGE));
    return is_nan(bits) ? -HUGE : uintBitsToFloat(magnitude < SMALLEST_BITS ? 0u : magnitude | (bits & SIGN));
}

// A computed value, finite, and +0 wherever a device might have flushed it.
DEVICE float limited(float value, float limit) {
    uint bits = floatBitsToUint(value);
    uint magnitude = min(bits & ~SIGN, floatBitsToUint(limit));
    return uintBitsToFloat(magnitude <= SMALLEST_BITS ? 0u : magnitude | (bits & SIGN));
}

DEVICE float saturate(float value) { return limited(value, LARGEST_SCORE); }

DEVICE float bounded(float value) { return limited(value, LARGEST_FLOAT); }

DEVICE float moderate_exp2(float power) {  // from -125 to 125
    float shifted = add(power, 12582912.0f);  // its low bits are the nearest integer
    float x = sub(power, sub(shifted, 12582912.0f));
    float total = 1.5461448e-04f;
    total = add(mul(total, x), 1.3390867e-03f);
    total = add(mul(total, x), 9.618057e-03f);
    total = add(mul(total, x), 5.550357e-02f);
    total = add(mul(total, x), 2.402265e-01f);
    total = add(mul(total, x), 6.931472e-01f);
    total = add(mul(total, x), 1.0e+00f);

    return uintBitsToFloat(floatBitsToUint(total) + (floatBitsToUint(shifted) << 23));
}

DEVICE float exact_exp2(float power) { return moderate_exp2(min(max(power, -125.0f), 125.0f)); }

DEVICE float exact_exp(float z) { return either_float(z < -86.0f, 0.0f, exact_exp2(mul(z, LOG2_E))); }

// ln(2^exponent * (1 + x))
DEVICE float log_of_split(float exponent, float x) {
    float total = 9.0042025e-02f;
    total = add(mul(total, x), -1.4257795e-01f);
    total = add(mul(total, x), 1.480646e-01f);
    total = add(mul(total, x), -1.6575047e-01f);
    total = add(mul(total, x), 1.9973105e-01f);
    total = add(mul(total, x), -2.500161e-01f);
    total = add(mul(total, x), 3.333366e-01f);
    total = add(mul(total, x), -4.9999994e-01f);
    total = add(mul(total, x), 1.0e+00f);

    return add(mul(exponent, LN_2), mul(x, total));
}

DEVICE int exponent_of(float value) { return int(floatBitsToUint(value) - 0x3f3504f3u) >> 23; }

DEVICE float fraction_of(float value) {
    return sub(uintBitsToFloat(floatBitsToUint(value) - (uint(exponent_of(value)) << 23)), 1.0f);
}

DEVICE float exact_log(float value) {
    return either_float(value > 0.0f, log_of_split(float(exponent_of(value)), fraction_of(value)), -HUGE);
}

DEVICE float reciprocal(float value) {
    float guess = uintBitsToFloat(0x7ef311c7u - floatBitsToUint(value));
    UNROLL for (uint i = 0u; i < 4u; i++) guess = add(guess, mul(guess, sub(1.0f, mul(value, guess))));
    return guess;
}

DEVICE float exact_sqrt(float value) {
    float guess = uintBitsToFloat(0x5f3759dfu - (floatBitsToUint(value) >> 1));
    UNROLL for (uint i = 0u; i < 3u; i++)
        guess = add(guess, mul(mul(0.5f, guess), sub(1.0f, mul(mul(value, guess), guess))));
    return mul(value, guess);
}

// A value from 0 to 2^14 as an integer mass, whose sums do not depend on their order.
DEVICE uvec2 to_fixed(float value) {
    uint bits = floatBitsToUint(value) & ~SIGN;
    uint mantissa = (bits & 0x7fffffu) | SMALLEST_BITS;
    int shift = int(bits >> 23) - 110;
    if (shift >= 0) return wide_shifted(mantissa, uint(shift) & 31u);
    return uvec2(((mantissa >> min(uint(-shift - 1), 31u)) + 1u) >> 1, 0u);
}

DEVICE float to_float(uvec2 wide) {
    float low = add(mul(float(wide_bits_from(wide, 24u) & 0xffffffu), 16777216.0f), float(wide.x & 0xffffffu));
    return add(mul(float(wide.y >> 16), 2.8147498e+14f), low);
}

DEVICE float from_fixed(uvec2 mass) { return mul(to_float(mass), 9.094947e-13f); }

DEVICE uint ordered(float value) {
    uint bits = floatBitsToUint(value);
    return bits ^ (uint(int(bits) >> 31) | SIGN);
}

DEVICE float score_of(uint key) { return uintBitsToFloat(key ^ (uint(int(~key) >> 31) | SIGN)); }

DEVICE uint order_of(uint bits) { return ordered(uintBitsToFloat(bits)); }

DEVICE bool counts_as_zero(uint order) { return order - ORDER_OF_ZEROS < 2u * SMALLEST_BITS; }

// The least order whose key is at least this one.
DEVICE uint least_order(uint key) {
    if (counts_as_zero(key)) return key > SIGN ? SIGN + SMALLEST_BITS : ORDER_OF_ZEROS;
    return key > INFINITE_KEY ? (INFINITY_BITS | SIGN) + 1u : max(key, ordered(-LARGEST_SCORE));
}

// key_of, for an order that is known to lie in such a range.
DEVICE uint key_of_order(uint order) { return counts_as_zero(order) ? SIGN : min(order, INFINITE_KEY); }

// A rank is the wide (~column, key): the larger one comes first.
DEVICE uvec2 rank_of(uint key, uint column) { return uvec2(~column, key); }

// The ranks from `first` down to `last`.
struct Span { uvec2 first; uvec2 last; };

DEVICE Span span_of(uvec2 first, uvec2 last) {
    Span span;
    span.first = first;
    span.last = last;
    return span;
}

DEVICE Span no_ranks() { return span_of(WIDE_ZERO, WIDE_MOST); }

DEVICE bool holds(Span span, uvec2 rank) {
    bool behind = wide_less(rank, span.last), ahead = wide_less(span.first, rank);
    return !(behind || ahead);
}

// The last rank that has this key.
DEVICE uvec2 down_to(uint key) { return uvec2(0u, key); }

DEVICE uvec2 just_ahead_of(uvec2 rank) { return wide_add(rank, uvec2(1u, 0u)); }

DEVICE uvec4 philox_round(uvec4 counter, uvec2 key, uint turn) {
    uvec2 left = wide_product(counter.x, 3528531795u);
    uvec2 right = wide_product(counter.z, 3449720151u);
    key = uvec2(key.x + turn * 2654435769u, key.y + turn * 3144134277u);
    return uvec4(right.y ^ counter.y ^ key.x, right.x, left.y ^ counter.w ^ key.y, left.x);
}

// Spelled out, since a Vulkan driver may ignore UNROLL where no array depends on it.
DEVICE uvec4 philox(uvec4 counter, uvec2 key) {
    counter = philox_round(counter, key, 0u);
    counter = philox_round(counter, key, 1u);
    counter = philox_round(counter, key, 2u);
    counter = philox_round(counter, key, 3u);
    counter = philox_round(counter, key, 4u);
    counter = philox_round(counter, key, 5u);
    counter = philox_round(counter, key, 6u);
    counter = philox_round(counter, key, 7u);
    counter = philox_round(counter, key, 8u);
    counter = philox_round(counter, key, 9u);
    return counter;
}

// The same for an index that is not a constant.
DEVICE uint pick_word(uvec4 quad, uint i) {
    return either_if_any(i & 2u, either_if_any(i & 1u, quad.w, quad.z), either_if_any(i & 1u, quad.y, quad.x));
}

DEVICE float to_uniform(uvec2 bits) {
    return min(mul(add(to_float(bits), 0.5f), 5.421011e-20f), 9.9999994e-01f);
}

DEVICE float gumbel(uvec2 bits) {
    float u = to_uniform(bits), rest = to_uniform(wide_not(bits));
    bool small = u < 2.9e-01f;
    float exponent = either_float(small, 0.0f, float(exponent_of(rest)));
    return -exact_log(-log_of_split(exponent, either_float(small, -u, fraction_of(rest))));
}

// The noise is at most -ln(u), so at most LN_2 * (32 - noise_depth(the high word)).
DEVICE float noise_depth(uint word) { return rough_log2(float(word) + 1.1641532e-10f); }

struct Dice { uvec2 seed; uint position; uint stream; };

DEVICE uvec4 roll(Dice dice, uint quad, uint word) {
    return philox(uvec4(quad, word, dice.position, dice.stream), dice.seed);
}

DEVICE uint high_word_of(Dice dice, uint token) { return pick_word(roll(dice, token >> 2, 0u), token); }

DEVICE uvec2 noise_bits(Dice dice, uint token) { return uvec2(pick_word(roll(dice, token >> 2, 1u), token), high_word_of(dice, token)); }

uint partials_at = 0u;

DEVICE uvec2 from_limbs(uint low, uint middle, uint high) {
    return wide_add(uvec2(low, high), uvec2(middle << 16, middle >> 16));
}

DEVICE uvec2 subgroup_sum(uvec2 wide) {
    return from_limbs(lanes_sum(wide.x & 0xffffu), lanes_sum(wide.x >> 16), lanes_sum(wide.y));
}

DEVICE uvec2 subgroup_max(uvec2 wide) {
    uint high = lanes_max(wide.y);
    return uvec2(lanes_max(wide.y == high ? wide.x : 0u), high);
}

DEVICE uvec2 max_each(uvec2 a, uvec2 b) { return uvec2(max(a.x, b.x), max(a.y, b.y)); }

DEVICE uvec2 subgroup_max_each(uvec2 pair) { return uvec2(lanes_max(pair.x), lanes_max(pair.y)); }

// Pairs of floats travel as their bits. Their sums depend on the order, so they serve for bounds only.
DEVICE uvec2 floats(float a, float b) { return uvec2(floatBitsToUint(a), floatBitsToUint(b)); }

DEVICE uvec2 workgroup_sum(uvec2 value) {
    partials_at ^= MOST_SUBGROUPS;
    value = subgroup_sum(value);
    if (lane_id() == 0u) partials[partials_at + subgroup_id()] = value;
    barrier();
    value = lane_id() < subgroup_count() ? partials[partials_at + lane_id()] : WIDE_ZERO;
    if (subgroup_count() > subgroup_width()) {
        ROLLED for (uint i = lane_id() + subgroup_width(); i < subgroup_count(); i += subgroup_width())
            value = wide_add(value, partials[partials_at + i]);
    }
    return subgroup_sum(value);
}

DEVICE uvec2 workgroup_max(uvec2 value) {
    partials_at ^= MOST_SUBGROUPS;
    value = subgroup_max(value);
    if (lane_id() == 0u) partials[partials_at + subgroup_id()] = value;
    barrier();
    value = lane_id() < subgroup_count() ? partials[partials_at + lane_id()] : WIDE_ZERO;
    if (subgroup_count() > subgroup_width()) {
        ROLLED for (uint i = lane_id() + subgroup_width(); i < subgroup_count(); i += subgroup_width())
            value = wide_max(value, partials[partials_at + i]);
    }
    return subgroup_max(value);
}

DEVICE uvec2 workgroup_max_each(uvec2 value) {
    partials_at ^= MOST_SUBGROUPS;
    value = subgroup_max_each(value);
    if (lane_id() == 0u) partials[partials_at + subgroup_id()] = value;
    barrier();
    value = lane_id() < subgroup_count() ? partials[partials_at + lane_id()] : WIDE_ZERO;
    if (subgroup_count() > subgroup_width()) {
        ROLLED for (uint i = lane_id() + subgroup_width(); i < subgroup_count(); i += subgroup_width())
            value = max_each(value, partials[partials_at + i]);
    }
    return subgroup_max_each(value);
}

struct Scan { uvec2 ahead; uvec2 total; };

// The sum of the values of lower threads, and of all. With `light`, no value has more than 48 bits.
DEVICE Scan subgroup_scan(uvec2 value, bool light) {
    uvec2 through;
    Scan scan;
    if (light) {
        uint low = value.x & 0xffffffu, high = wide_bits_from(value, 24u);
        through = wide_add(uvec2(lanes_running_sum(low), 0u), wide_shifted(lanes_running_sum(high), 24u));
        scan.total = wide_add(uvec2(lanes_sum(low), 0u), wide_shifted(lanes_sum(high), 24u));
    } else {
        through = from_limbs(
            lanes_running_sum(value.x & 0xffffu), lanes_running_sum(value.x >> 16), lanes_running_sum(value.y));
        scan.total = subgroup_sum(value);
    }
    scan.ahead = wide_sub(through, value);
    return scan;
}

DEVICE Scan workgroup_scan(uvec2 value, bool light) {
    partials_at ^= MOST_SUBGROUPS;
    Scan scan = subgroup_scan(value, light);
    if (lane_id() == subgroup_width() - 1u) partials[partials_at + subgroup_id()] = wide_add(scan.ahead, value);
    barrier();
    uvec2 total = lane_id() < subgroup_count() ? partials[partials_at + lane_id()] : WIDE_ZERO;
    uvec2 earlier = lane_id() < subgroup_id() ? total : WIDE_ZERO;
    if (subgroup_count() > subgroup_width()) {
        ROLLED for (uint i = lane_id() + subgroup_width(); i < subgroup_count(); i += subgroup_width()) {
            total = wide_add(total, partials[partials_at + i]);
            if (i < subgroup_id()) earlier = wide_add(earlier, partials[partials_at + i]);
        }
    }
    scan.ahead = wide_add(subgroup_sum(earlier), scan.ahead);
    scan.total = subgroup_sum(total);
    return scan;
}

// A scan's `ahead`, at a third of the work where one word holds the sum.
DEVICE uint workgroup_count_ahead(uint count) {
    partials_at ^= MOST_SUBGROUPS;
    uint through = lanes_running_sum(count);
    if (lane_id() == subgroup_width() - 1u) partials[partials_at + subgroup_id()].x = through;
    barrier();
    uint earlier = lane_id() < subgroup_id() ? partials[partials_at + lane_id()].x : 0u;
    if (subgroup_count() > subgroup_width()) {
        ROLLED for (uint i = lane_id() + subgroup_width(); i < subgroup_id(); i += subgroup_width())
            earlier += partials[partials_at + i].x;
    }
    return lanes_sum(earlier) + through - count;
}

// Where the sequence begins in `state`; the words of it that kernels change, of which `stored` is the length of its history;
// and whether min_tokens bans its stop tokens.
struct Row { uint block; uint stored; uint stopped; uint rewound; uint counted; bool holds_stops; };

DEVICE bool has_option(uint bits) { return (options & bits) != 0u; }

DEVICE bool row_has(uint flags) { return (row_flags & flags) != 0u; }

DEVICE uint draft_index() { return turn + group_z(); }

DEVICE uint logit_row() { return group_y() * positions + draft_index(); }

DEVICE uint scratch_at() { return logit_row() * scratch_stride; }

DEVICE uint summary(uint field) { return scratch[scratch_at() + field]; }

DEVICE uint share_at(uint position) { return (group_y() * positions + position) * scratch_stride; }

DEVICE uint summary_at(uint position, uint field) { return scratch[share_at(position) + field]; }

// Entry i of the row's `tokens`, as a signed wide.
DEVICE uvec2 one_of_tokens(uint i) {
    uint at = tokens_at + group_y() * tokens_stride + i, wide = uint(has_option(OPTION_WIDE_TOKENS));
    uint low = tokens[at << wide], high = tokens[(at << wide) + wide];
    return uvec2(low, either_if_any(wide, high, uint(int(low) >> 31)));
}

DEVICE uint given_token(uint i) {
    uvec2 given = one_of_tokens(i);
    return either_if_any(given.y | given.x >> 31, NO_TOKEN, given.x);
}

// In a tree, the branch kernel has put each draw's path at the end of its share of the scratch.
DEVICE uint path_word(uint position, uint i) { return share_at(position + 1u) - MAX_DRAFT + i; }

DEVICE bool in_tree() { return PATHS != 0 && has_option(OPTION_TREE); }

DEVICE bool has_depths() { return PATHS != 0 && has_option(OPTION_DEPTHS); }

DEVICE uint draft_depth() { return in_tree() ? summary(SUMMARY_DEPTH) : has_depths() ? given_token(MAX_DRAFT) : draft_index(); }

DEVICE uint path_token(uint i) { return in_tree() ? scratch[path_word(draft_index(), i)] : given_token(i); }

// A quad for each chunk: the best key of each of its packs.
DEVICE uint pack_maxima_quad(uint chunk) { return (scratch_at() + MAXIMA_AT + chunks >> 2) + chunk; }

DEVICE Row row_at(uint block, uvec4 progress) {
    Row row;
    row.block = block;
    row.stored = progress.x;
    row.stopped = has_depths() ? 0u : progress.y;  // scoring goes on past a stop token
    row.rewound = progress.z;
    row.counted = progress.w;
    row.holds_stops = false;
    return row;
}

// Only the host writes these, so they need not await the previous kernel.
DEVICE uint find_block() { return blocks[blocks_at + group_y()]; }

DEVICE uint own_record_word(uint block) { return state[block + min(thread_id(), SHARED_WORDS - 1u)]; }

// Needs a barrier after it, before any use of the row_ names.
DEVICE void share_record(uint word) {
    if (thread_id() < SHARED_WORDS) record[thread_id()] = word;
}

// Only after await_previous.
DEVICE uvec4 progress_of(uint block) { return state_quads[(block >> 2) + unforeseen_zero()]; }

// With the drafts before this position counted in.
DEVICE uint history_length(Row row) { return row.stored + draft_depth(); }

DEVICE uint position_of(Row row) { return history_length(row) - row_prompt_length; }

DEVICE bool is_too_early_to_stop(Row row) { return RULES != 0 && position_of(row) < row_min_tokens; }

DEVICE Dice dice_of(Row row, uint stream) {
    Dice dice;
    dice.seed = uvec2(row_seed_low, row_seed_high);
    dice.position = position_of(row);
    dice.stream = stream;
    return dice;
}

DEVICE float coin(Row row, uint stream) { return to_uniform(noise_bits(dice_of(row, stream), 0u)); }

// Whether a sorted list in the block holds a token.
DEVICE bool is_listed(uint token, uint list, uint count) {
    bool listed = false;
    ROLLED for (uint low = 0u, high = count; low < high && !listed;) {
        uint middle = (low + high) >> 1, member = state[list + middle];
        listed = member == token;
        if (member < token) low = middle + 1u; else high = middle;
    }
    return listed;
}

DEVICE bool is_stop(Row row, uint token) { return is_listed(token, row.block + row_stops_at, row_stop_count); }

DEVICE uint history_word(Row row, uint place) { return row.block + row_history_at + place; }

DEVICE uint stored_token(Row row, uint place) { return state[history_word(row, place)]; }

// With the drafts before this position counted in.
DEVICE uint token_at(Row row, uint place) {
    return place < row.stored ? stored_token(row, place) : path_token(place - row.stored);
}

DEVICE uint home_slot(uint column, uint bits) { return column * HASH_MULTIPLIER >> (32u - bits); }

DEVICE uint next_slot(uint slot, uint bits) { return (slot + 1u) & ((1u << bits) - 1u); }

DEVICE uint entry_word(Row row, uint slot) { return row.block + row_counts_at + 4u * slot; }

// The entries are also listed, each as (column, slot).
DEVICE uint listed_word(Row row, uint i) { return row.block + row_counted_list_at + 2u * i; }

DEVICE uint counted_bitmap_word(Row row, uint column) { return row.block + row_counted_bitmap_at + (column >> 5); }

// (column + 1, count in the window, count among accepted tokens, bias). Unless `searching`, it is `entry` as given.
DEVICE uvec4 find_entry(Row row, uint column, uvec4 entry, bool searching) {
    ROLLED for (uint slot = home_slot(column, max(row_count_bits, 1u)); searching; slot = next_slot(slot, row_count_bits)) {
        entry = state_quads[entry_word(row, slot) >> 2];
        searching = entry.x != 0u && entry.x != column + 1u;
    }
    return entry;
}

DEVICE void list_entry(Row row, uint i, uint column, uint slot) {
    state[listed_word(row, i)] = column;
    state[listed_word(row, i) + 1u] = slot;
    atomicOr(state[counted_bitmap_word(row, column)], 1u << (column & 31u));
}

// `alone` says that no other thread is counting.
DEVICE void count_token(Row row, uint token, uint place, uint change, bool alone) {
    uint column = token - vocab_start;
    if (column >= vocab) return;
    uint slot = home_slot(column, row_count_bits) - 1u, owner = ALL_BITS;
    ROLLED while (owner != 0u && owner != column + 1u) {
        slot = next_slot(slot, row_count_bits);
        owner = alone ? state[entry_word(row, slot)] : atomicCompSwap(state[entry_word(row, slot)], 0u, column + 1u);
    }
    atomicAdd(state[entry_word(row, slot) + 1u], change);
    if (place >= row_prompt_length) atomicAdd(state[entry_word(row, slot) + 2u], change);
    if (owner != 0u) return;
    uint listed = row.counted;
    if (alone) {
        state[entry_word(row, slot)] = column + 1u;
        state[row.block + FIELD_COUNTED] = listed + 1u;
    } else {
        listed = atomicAdd(state[row.block + FIELD_COUNTED], 1u);
    }
    list_entry(row, listed, column, slot);
}

// The same for one new token, by one thread.
DEVICE void slide_window(Row row, uint token) {
    uint window = row_penalty_window, oldest = row.stored - window;
    if (window == 0u) return;
    uint leaving = row.stored >= window ? stored_token(row, oldest) : NO_TOKEN;
    count_token(row, token, row.stored, 1u, true);
    count_token(row, leaving, oldest, ALL_BITS, true);
}

DEVICE bool has_running_value() { return row_has(FLAG_MIROSTAT | FLAG_ADAPTIVE_P); }

// Each of such a row's positions has a launch of its own. Any other row takes the first, which alone spans all positions.
DEVICE bool is_in_turn() { return turn == either(has_running_value(), draft_index(), 0u); }

DEVICE uint running_pair(Row row, uint place) { return (row.block + row_running_at >> 1) + place; }

// After the first `length` tokens. Zeros stand for the value at the start.
DEVICE uvec2 noted_value(Row row, uint length) {
    uvec2 value = state_pairs[running_pair(row, max(length, 1u) - 1u)];
    return either_wide(length > row_prompt_length, value, WIDE_ZERO);
}

// In a tree, siblings have one place. So a draw leaves its value in its summary, and commit notes those that were walked.
DEVICE uvec2 summarised_value(uint position) {
    return uvec2(summary_at(position, SUMMARY_RUNNING_FIRST), summary_at(position, SUMMARY_RUNNING_SECOND));
}

// Ahead of this draw. A row without one gets any words.
DEVICE uvec2 value_before(Row row) {
    if (in_tree() && draft_depth() != 0u) return summarised_value(summary(SUMMARY_PARENT));
    return noted_value(row, either(has_running_value() && history_length(row) < row_capacity, history_length(row), 0u));
}

DEVICE uvec2 or_initial(uvec2 noted) { return either_wide(noted.y != 0u, noted, floats(row_running_first, row_running_second)); }

// By one thread. The drawn token has this z, among survivors of this total weight; or this p ahead of adaptive-p.
// The value lies past the history's end until the token is appended.
DEVICE void advance_value(Row row, uvec2 noted, float z, float total, float p) {
    uvec2 value = or_initial(noted);
    float first = uintBitsToFloat(value.x), rate = row_running_rate;
    if (row_has(FLAG_MIROSTAT)) {
        float surprise = saturate(mul(sub(exact_log(total), z), LOG2_E));
        value = floats(saturate(sub(first, saturate(mul(rate, saturate(sub(surprise, row_running_goal)))))), 1.0f);
    } else {
        value = floats(saturate(add(p, saturate(mul(rate, first)))), add(1.0f, saturate(mul(rate, uintBitsToFloat(value.y)))));
    }
    if (in_tree()) {
        scratch[scratch_at() + SUMMARY_RUNNING_FIRST] = value.x;
        scratch[scratch_at() + SUMMARY_RUNNING_SECOND] = value.y;
    } else {
        state_pairs[running_pair(row, history_length(row))] = value;
    }
}

DEVICE bool row_has_matches() { return row_has(FLAG_SEARCHES) || (draft_depth() != 0u && row_penalty_window != 0u); }

DEVICE uint matches_bitmap() { return scratch_at() + matches_at; }

DEVICE uint matches_bits_at() { return matches_bitmap() + ((vocab + 127u) >> 7 << 2); }

DEVICE uint matches_table() { return matches_bits_at() + MATCHES_HEAD; }

DEVICE uint match_of(uint column) {
    uint bits = scratch[matches_bits_at()], entry = ALL_BITS;
    ROLLED for (uint slot = home_slot(column, bits); entry != 0u && entry >> MATCH_BITS != column + 1u; slot = next_slot(slot, bits))
        entry = scratch[matches_table() + slot];
    return entry & MATCH_BAN;
}

DEVICE uint result_row() { return first_row + group_y(); }

DEVICE uint result_index(uint position) { return result_row() * positions + position; }

DEVICE void publish(uint at, uint value) {
    results[at] = value;
    write_if_bound(mirror, at, value);
}

DEVICE void publish_row(uint status, uint count) {
    publish(status_at + result_row(), status);
    publish(token_counts_at + result_row(), count);
}

struct Values { uint bits[HELD]; };

DEVICE uint column_at(uint pack, uint i) { return (pack + (i / PACK) * chunks) * PACK + i % PACK; }

// One of the first pack's values. Registers cannot be indexed by a variable.
DEVICE uint pick(Values values, uint index) {
    uint of_0 = either_if_any(index & 1u, values.bits[1], values.bits[0]);
    uint of_1 = either_if_any(index & 1u, values.bits[3], values.bits[2]);
    uint of_2 = either_if_any(index & 1u, values.bits[5], values.bits[4]);
    uint of_3 = either_if_any(index & 1u, values.bits[7], values.bits[6]);
    return pick_word(uvec4(of_0, of_1, of_2, of_3), index >> 1);
}

// A variant may be for one type of logits.
DEVICE bool has_any_type() { return ONLY_FLOAT32 + ONLY_FLOAT16 + ONLY_BFLOAT16 == 0; }

DEVICE bool has_halves() { return has_any_type() ? has_option(OPTION_FLOAT16 | OPTION_BFLOAT16) : ONLY_FLOAT32 == 0; }

DEVICE bool has_float16() { return has_any_type() ? has_option(OPTION_FLOAT16) : ONLY_FLOAT16 != 0; }

// Only prepare holds several packs, and it reads each once.
DEVICE uvec4 quad_of_logits(uint at) { return logits_quads[at]; }

// No branch lies between the loads, so all are in flight at once. A 16-bit element goes to the upper half, which for
// bfloat16 is its float32.
DEVICE Values load_logits(uint pack) {
    Values values;
    uint start = logits_at + logit_row() * logits_stride, whole_packs = vocab / PACK;
    bool aligned = (start & (has_halves() ? 7u : 3u)) == 0u && whole_packs != 0u;
    bool at_edge = pack + (PACKS - 1u) * chunks >= whole_packs;
    UNROLL for (uint i = 0u; i < HELD; i++) values.bits[i] = 0u;
    if (aligned && has_halves()) {
        UNROLL for (uint j = 0u; j < PACKS; j++) {
            uvec4 quad = quad_of_logits((start >> 3) + min(pack + j * chunks, whole_packs - 1u));
            values.bits[j * PACK + 0u] = quad.x << 16;
            values.bits[j * PACK + 1u] = quad.x & 0xffff0000u;
            values.bits[j * PACK + 2u] = quad.y << 16;
            values.bits[j * PACK + 3u] = quad.y & 0xffff0000u;
            values.bits[j * PACK + 4u] = quad.z << 16;
            values.bits[j * PACK + 5u] = quad.z & 0xffff0000u;
            values.bits[j * PACK + 6u] = quad.w << 16;
            values.bits[j * PACK + 7u] = quad.w & 0xffff0000u;
        }
    } else if (aligned) {
        UNROLL for (uint j = 0u; j < 2u * PACKS; j++) {
            uvec4 quad = quad_of_logits((start >> 2) + 2u * min(pack + (j >> 1) * chunks, whole_packs - 1u) + (j & 1u));
            values.bits[4u * j + 0u] = quad.x;
            values.bits[4u * j + 1u] = quad.y;
            values.bits[4u * j + 2u] = quad.z;
            values.bits[4u * j + 3u] = quad.w;
        }
    }
    if (!aligned || at_edge) {
        bool singly = !aligned || vocab % PACK != 0u;
        if (singly && has_halves()) {
            UNROLL for (uint i = 0u; i < HELD; i++) {
                uint at = start + min(column_at(pack, i), vocab - 1u);
                values.bits[i] = half_at(logits, at) << 16;
            }
        } else if (singly) {
            UNROLL for (uint i = 0u; i < HELD; i++) values.bits[i] = logits[start + min(column_at(pack, i), vocab - 1u)];
        }
        if (at_edge) {
            uint padding = has_float16() ? 0xfc000000u : MINUS_INFINITY_BITS;
            UNROLL for (uint i = 0u; i < HELD; i++) values.bits[i] = either(column_at(pack, i) < vocab, values.bits[i], padding);
        }
    }
    if (has_float16()) {
        UNROLL for (uint i = 0u; i < HELD; i++) values.bits[i] = widen_half(values.bits[i] >> 16);
    }
    return values;
}

DEVICE uint one_of_unconditional(uint column) {
    uint at = unconditional_at + logit_row() * unconditional_stride + column;
    uint bits = has_halves() ? half_at(unconditional, at) : unconditional[at];
    return either(has_float16(), widen_half(bits & 0xffffu), bits << 16u * uint(has_halves()));
}

DEVICE void ban_all_but(INOUT(Values) values, uint allowed) {
    UNROLL for (uint i = 0u; i < HELD; i++)
        values.bits[i] = either_if_any(allowed & 1u << i, values.bits[i], MINUS_INFINITY_BITS);
}

DEVICE uint mask_row() { return mask_at + logit_row() * mask_stride; }

// The words of each bitmap that cover the values held. They are loaded ahead of the logits, and used after.
struct Bitmaps { uint masked[PACKS]; uint allowed[PACKS]; uint counted[PACKS]; uint matched[PACKS]; };

// `chunks` is a multiple of four, so a thread's packs all have the same place within their words.
DEVICE uint bitmap_word(uint pack, uint j) { return min((pack >> 2) + j * (chunks >> 2), (vocab - 1u) >> 5); }

DEVICE Bitmaps load_bitmaps(Row row, uint pack) {
    Bitmaps bitmaps;
    UNROLL for (uint j = 0u; j < PACKS; j++) bitmaps.masked[j] = ALL_BITS;
    if (has_option(OPTION_MASK_WORDS)) {
        uint at = mask_row();
        UNROLL for (uint j = 0u; j < PACKS; j++) bitmaps.masked[j] = mask[at + bitmap_word(pack, j)];
    }
    UNROLL for (uint j = 0u; j < PACKS; j++) bitmaps.allowed[j] = ALL_BITS;
    if (row_allowed_at != 0u) {
        uint at = row.block + row_allowed_at;
        UNROLL for (uint j = 0u; j < PACKS; j++) bitmaps.allowed[j] = state[at + bitmap_word(pack, j)];
    }
    UNROLL for (uint j = 0u; j < PACKS; j++) bitmaps.counted[j] = 0u;
    if (row_counted_bitmap_at != 0u) {
        uint at = row.block + row_counted_bitmap_at;
        UNROLL for (uint j = 0u; j < PACKS; j++) bitmaps.counted[j] = state[at + bitmap_word(pack, j)];
    }
    UNROLL for (uint j = 0u; j < PACKS; j++) bitmaps.matched[j] = 0u;
    if (row_has_matches()) {
        uint at = matches_bitmap();
        UNROLL for (uint j = 0u; j < PACKS; j++) bitmaps.matched[j] = scratch[at + bitmap_word(pack, j)];
    }
    return bitmaps;
}

// `bits`, with those of the j-th pack added from its word.
DEVICE uint with_pack(uint bits, uint word, uint pack, uint j) { return bits | (word >> (pack & 3u) * PACK & 0xffu) << j * PACK; }

// One bit for each value held, from one bool per token. A pack's eight bytes lie in at most three words.
DEVICE uint bool_mask_bits(uint pack) {
    uint bits = 0u, start = mask_row(), end = start + vocab;
    UNROLL for (uint j = 0u; j < PACKS; j++) {
        uint at = start + min(pack + j * chunks, (vocab - 1u) / PACK) * PACK, twelve = 0u;
        if (at + 12u <= end) {
            UNROLL for (uint i = 0u; i < 3u; i++) twelve |= (mask[(at >> 2) + i] & 0x01010101u) * 0x10204080u >> 28 << 4u * i;
        } else {
            ROLLED for (uint next = at; next < end; next++) twelve |= (byte_at(mask, next) & 1u) << next - (at & ~3u);
        }
        bits |= (twelve >> (at & 3u) & 0xffu) << j * PACK;
    }
    return bits;
}

// Looking counted tokens up where they lie would hold up the threads that have many. So prepare makes each a
// single: it gets a thread, and a chunk, of its own. Unless there are more than the planner made room for.
DEVICE uint count_singles(Row row) { return RULES != 0 && row.counted <= most_singles ? row.counted : 0u; }

// A bit for each value held.
struct Selection { uint allowed; uint counted; uint matched; };

// With `without_singles`, the counted tokens are left out as if banned.
DEVICE Selection select_values(uint pack, Bitmaps bitmaps, bool without_singles) {
    Selection selection;
    selection.allowed = selection.counted = selection.matched = 0u;
    uint left_out = without_singles ? ALL_BITS : 0u;
    UNROLL for (uint j = 0u; j < PACKS; j++) {
        uint allowed = bitmaps.masked[j] & bitmaps.allowed[j] & ~(bitmaps.counted[j] & left_out);
        selection.allowed = with_pack(selection.allowed, allowed, pack, j);
    }
    if (PACKS == 1u || !without_singles || row_has_matches()) {
        UNROLL for (uint j = 0u; j < PACKS; j++) {
            selection.counted = with_pack(selection.counted, bitmaps.counted[j], pack, j);
            selection.matched = with_pack(selection.matched, bitmaps.matched[j], pack, j);
        }
    }
#if RARE_RULES
    if (has_option(OPTION_MASK_BYTES)) selection.allowed &= bool_mask_bits(pack);
#endif
    return selection;
}

DEVICE float guided(float score, float base, float scale) {
    float mixed = saturate(add(base, bounded(mul(scale, bounded(sub(score, base))))));
    return either_float(is_finite(max(abs(score), abs(base))), mixed, score);
}

DEVICE float rounded_to_bfloat16(float score) {
    uint bits = floatBitsToUint(score);
    return either_float(is_finite(score), saturate(uintBitsToFloat((bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u)), score);
}

DEVICE bool changes_every_score() { return RARE_RULES != 0 && row_has(FLAG_GUIDED | FLAG_ROUNDED); }

// The window's counts (all, accepted only) once the drafts before this position have moved it.
DEVICE uvec2 counts_after_drafts(Row row, uint token, uvec2 counts) {
    uint window = row_penalty_window;
    ROLLED for (uint turn = 0u; turn < either_if_any(window, 2u * draft_depth(), 0u); turn++) {
        uint entering = row.stored + (turn >> 1), back = (turn & 1u) * window, change = 1u - 2u * (turn & 1u);
        if (entering >= back && token_at(row, entering - back) == token)
            counts = uvec2(counts.x + change, counts.y + either(entering - back >= row_prompt_length, change, 0u));
    }
    return counts;
}

DEVICE float penalised(float score, uvec2 counts) {
    uint count = row_has(FLAG_REPETITION_SEES_PROMPT) ? counts.x : counts.y;
    if (count != 0u) {
        float factor = either_float(score < 0.0f, row_repetition, row_inverse_repetition);
        if (row_has(FLAG_COMPOUNDS)) {
            float power = mul(float(count), row_log2_repetition);
            factor = exact_exp2(score < 0.0f ? power : -power);
        }
        score = saturate(mul(score, factor));
    }
    count = row_has(FLAG_FREQUENCY_SEES_PROMPT) ? counts.x : counts.y;
    if (count == 0u) return score;
    return saturate(sub(score, bounded(add(bounded(mul(row_frequency, float(count))), row_presence))));
}

DEVICE float repeat_penalised(float score, uint length) {
    float growth = exact_exp2(mul(float(length - row_dry_allowed), row_log2_dry_base));
    return saturate(sub(score, bounded(mul(row_dry_multiplier, growth))));
}

// The bias of the first case that fits the history's end. gpusample/layout/lists.py has their form.
DEVICE uint bias_in_context(Row row, uint offset) {
    uint at = row.block + row_contexts_at + offset, end = history_length(row), matched = 0u, length = state[at];
    if (length >= BEFORE_POSITION) {
        bool early = position_of(row) < length - BEFORE_POSITION;
        at += either(early, 0u, 2u);
        length = either(early, 0u, state[at]);
    }
    ROLLED while (matched < length) {
        bool fits = matched < end && token_at(row, end - 1u - matched) == state[at + 2u + matched];
        at += either(fits, 0u, length + 2u);
        matched = either(fits, matched + 1u, 0u);
        length = state[at];
    }
    return state[at + 1u];
}

// Every rule but the masks, for one token. `entry` is its entry in the count table, or zeros.
DEVICE float score_token(Row row, uint logit, uint column, uvec4 entry, bool matched) {
    float score = sanitize(logit);
    uvec2 counts = uvec2(entry.y, entry.z);
#if RARE_RULES
    if (row_has(FLAG_GUIDED)) score = guided(score, sanitize(one_of_unconditional(min(column, vocab - 1u))), row_guidance);
    if (row_has(FLAG_ROUNDED)) score = rounded_to_bfloat16(score);
    if (matched) counts = counts_after_drafts(row, vocab_start + column, counts);
#endif
    if (entry.x == 0u && !matched) return score;
    uint match = matched ? match_of(column) : 0u;
    if (entry.w - BIAS_BY_CONTEXT < SMALLEST_BITS) entry.w = bias_in_context(row, entry.w - BIAS_BY_CONTEXT);
    if (entry.w == MINUS_INFINITY_BITS || match == MATCH_BAN || (row.holds_stops && is_stop(row, vocab_start + column))) return -HUGE;
    if (!is_finite(score)) return score;
    if (entry.w != 0u) score = saturate(add(score, uintBitsToFloat(entry.w)));
    score = penalised(score, counts);
    return match != 0u ? repeat_penalised(score, match) : score;
}

// One pack's scores, or with `raw` its logits. The few tokens with rules of their own take turns in one loop.
DEVICE Values read_scores(Row row, uint pack, bool raw, bool without_singles) {
#if RULES
    Bitmaps bitmaps = load_bitmaps(row, pack);
    Values values = load_logits(pack);
    if (raw) return values;
    Selection selection = select_values(pack, bitmaps, without_singles);
    uint left = either(changes_every_score(), ALL_BITS, selection.counted | selection.matched) & selection.allowed;
    ROLLED for (; left != 0u; left &= left - 1u) {
        uint index = lowest_bit(left), column = pack * PACK + index;
        uvec4 entry = find_entry(row, column, NO_ENTRY, (selection.counted >> index & 1u) != 0u);
        float score = score_token(row, pick(values, index), column, entry, (selection.matched >> index & 1u) != 0u);
        UNROLL for (uint i = 0u; i < PACK; i++) values.bits[i] = either(i == index, floatBitsToUint(score), values.bits[i]);
    }
    ban_all_but(values, selection.allowed);
    return values;
#else
    return load_logits(pack);
#endif
}

// Under adaptive-p the last three say how z is to favour a p near the target. Otherwise `inverse_total` is 0.
struct Survivors { Span span; uint best; float scale; float temperature; float inverse_total; float target; float offset; };

DEVICE Survivors everything_from(uint best) {
    Survivors kept;
    kept.span = span_of(WIDE_MOST, down_to(LOWEST_KEY));
    kept.best = best;
    kept.scale = 1.0f;
    kept.temperature = 1.0f;
    kept.inverse_total = kept.target = kept.offset = 0.0f;
    return kept;
}

// No survivor is ahead of this, and it has the best one's key.
DEVICE uvec2 first_rank(Survivors kept) { return wide_min(kept.span.first, uvec2(ALL_BITS, kept.best)); }

DEVICE float z_by_score(Survivors kept, uint key) {
    float z = saturate(mul(saturate(sub(score_of(key), score_of(kept.best))), kept.scale));
    bool infinite_best = kept.best == INFINITE_KEY, finite_key = key != INFINITE_KEY;
    return either_float(infinite_best && finite_key, -HUGE, z);
}

DEVICE float probability_of(float z, float inverse_total) { return saturate(mul(exact_exp(z), inverse_total)); }

DEVICE float remoteness(float p, float target) {
    float x = mul(abs(saturate(sub(p, target))), INVERSE_WIDTH);
    return saturate(mul(mul(SHARPNESS, saturate(mul(x, x))), reciprocal(add(1.0f, x))));
}

// Then z no longer falls with the rank.
DEVICE bool is_attracted(Survivors kept) { return RARE_STAGES != 0 && kept.inverse_total != 0.0f; }

DEVICE float z_of(Survivors kept, uint key) {
    float z = z_by_score(kept, key);
#if RARE_STAGES
    if (is_attracted(kept) && z != -HUGE)
        z = min(saturate(sub(kept.offset, remoteness(probability_of(z, kept.inverse_total), kept.target))), 0.0f);
#endif
    return z;
}

// The lowest key with score - best >= gap, for a gap <= 0.
DEVICE uint key_within(Survivors kept, float gap) {
    float threshold = saturate(add(score_of(kept.best), gap));
    uint key = ordered(threshold) + uint(saturate(sub(threshold, score_of(kept.best))) < gap);
    return either(kept.best == INFINITE_KEY, INFINITE_KEY, key);
}

// The lowest key with at least this z.
DEVICE uint key_above(Survivors kept, float z) {
    uint key = either(z > 0.0f, kept.best + 1u, key_within(kept, saturate(mul(z, kept.temperature))));
    return either(z == -HUGE, LOWEST_KEY, key);
}

// Needs a barrier after it.
DEVICE void clear_histogram() {
    histogram[thread_id()] = 0u;
    histogram[WORKGROUP_SIZE + thread_id()] = 0u;
}

DEVICE void histogram_add(uint bin, uvec2 weight) {
    uint before = weight.x != 0u ? atomicAdd(histogram[bin], weight.x) : 0u;
    uint high = weight.y + uint(before + weight.x < before);
    if (high != 0u) atomicAdd(histogram[WORKGROUP_SIZE + bin], high);
}

struct Crossing { bool found; uint bin; uvec2 ahead; };

// The bin at which the running sum reaches the target, and the sum ahead of it. Clears the histogram.
DEVICE Crossing histogram_crossing(uvec2 target) {
    barrier();
    uvec2 weight = uvec2(histogram[thread_id()], histogram[WORKGROUP_SIZE + thread_id()]);
    clear_histogram();
    Scan scan = workgroup_scan(weight, false);
    if (wide_less(scan.ahead, target) && !wide_less(wide_add(scan.ahead, weight), target))
        crossing_point = uvec4(scan.ahead.x, scan.ahead.y, thread_id(), 0u);
    barrier();
    Crossing crossing;
    crossing.found = !wide_less(scan.total, target);
    crossing.bin = crossing_point.z;
    crossing.ahead = uvec2(crossing_point.x, crossing_point.y);
    return crossing;
}

// Bins of 1 + a distance: eight octaves, each cut evenly. Rounding never moves one to a nearer bin.
DEVICE uint bin_shift() { return 27u - bit_length(WORKGROUP_SIZE); }

DEVICE uint bin_of(float distance) {
    return min((floatBitsToUint(add(distance, 1.0f)) - floatBitsToUint(1.0f)) >> bin_shift(), WORKGROUP_SIZE - 1u);
}

DEVICE uint bin_below(uint best, uint key) { return bin_of(sub(score_of(best), score_of(key))); }

// Every distance in this bin is less, unless it is the last.
DEVICE float bin_end(uint bin) { return sub(uintBitsToFloat(floatBitsToUint(1.0f) + ((bin + 1u) << bin_shift())), 1.0f); }

// A key that everything down to this bin reaches.
DEVICE uint bound_below(uint best, uint bin) { return bin + 1u == WORKGROUP_SIZE ? LOWEST_KEY : ordered(sub(score_of(best), bin_end(bin))) - 2u; }

struct Lot { uint word[CHUNKS_AT_ONCE]; };

// An array in scratch with a word for each chunk; and of this thread's words, the first lot and the largest.
struct ChunkWords { uint array; uint count; Lot first; uint most; };

DEVICE Lot load_lot(uint array, uint count, uint first_chunk) {
    Lot lot;
    uint left = max(count, first_chunk) - first_chunk;
    UNROLL for (uint turn = 0u; turn < CHUNKS_AT_ONCE; turn++) {
        bool present = turn * WORKGROUP_SIZE < left;
        lot.word[turn] = word_if(present, scratch, array + first_chunk, turn * WORKGROUP_SIZE);
    }
    return lot;
}

DEVICE uint lot_maximum(Lot lot) {
    uint most = 0u;
    UNROLL for (uint turn = 0u; turn < CHUNKS_AT_ONCE; turn++) most = max(most, lot.word[turn]);
    return most;
}

// Without the largest, so that the loads of two arrays can overlap.
DEVICE ChunkWords start_loading(uint array, uint count) {
    ChunkWords words;
    words.array = array;
    words.count = count;
    words.first = load_lot(array, count, thread_id());
    words.most = ALL_BITS;
    return words;
}

DEVICE void find_own_maximum(INOUT(ChunkWords) words) {
    words.most = lot_maximum(words.first);
    ROLLED for (uint chunk = thread_id() + LOT_SPAN; chunk < words.count; chunk += WORKGROUP_SIZE)
        words.most = max(words.most, scratch[words.array + chunk]);
}

// Tokens fall into chunks about at random, so the first `count` of them and a tenth more lie in about this many.
DEVICE uint chunks_holding(uint count) {
    return uint(float(chunks) * (1.0f - rough_exp2(-1.1f * LOG2_E * float(count) / float(chunks)))) + 2u;
}

// How many chunks to take for the first `count` tokens. As many are sure to hold them, but with few chunks also more than fit.
DEVICE uint chunks_for(uint count) { return MANY != 0 && count > CAPACITY / 4u ? min(count, chunks_holding(CAPACITY * 2u / 3u)) : count; }

// A collective: a key that at least `count` tokens reach, if there are so many. No chunk above `best` counts.
DEVICE uint bound_for_count(ChunkWords maxima, uint best, uint count) {
    if (count == 1u) return best;
    if (count <= WORKGROUP_SIZE / 2u) {
        if (maxima.most - 1u < best) atomicAdd(histogram[bin_below(best, maxima.most)], 1u);
    } else {
#if MANY
        UNROLL for (uint turn = 0u; turn < CHUNKS_AT_ONCE; turn++)
            if (maxima.first.word[turn] - 1u < best) atomicAdd(histogram[bin_below(best, maxima.first.word[turn])], 1u);
#endif
        ROLLED for (uint chunk = thread_id() + uint(MANY) * LOT_SPAN; chunk < maxima.count; chunk += WORKGROUP_SIZE) {
            uint key = scratch[maxima.array + chunk];
            if (key - 1u < best) atomicAdd(histogram[bin_below(best, key)], 1u);
        }
    }
    barrier();
    uint size = histogram[thread_id()];
    histogram[thread_id()] = 0u;
    uint ahead = workgroup_count_ahead(size);
    if (ahead < count && (ahead + size >= count || thread_id() == WORKGROUP_SIZE - 1u))
        crossing_point.x = bound_below(best, thread_id());
    barrier();
    return crossing_point.x;
}

// The list has every chunk that reaches `bound`. An entry stands for 1 << shift packs. The claims only grow, which saves a
// barrier to reset them, so `claimed` is where they stood after the last use.
struct Listing { uint count; uint shift; uint bound; uvec2 claimed; };

// Needs a barrier after it.
DEVICE Listing no_listing() {
    if (thread_id() < 2u) claims[thread_id()] = 0u;
    Listing listing;
    listing.count = listing.shift = 0u;
    listing.bound = NO_BOUND;
    listing.claimed = WIDE_ZERO;
    return listing;
}

// Few threads call this at once, so the compiler is kept from pooling their calls.
DEVICE uint claim(uint which, uint slots) { return atomicAdd(claims[which + unforeseen_zero()], slots); }

DEVICE void append_chunk(Listing listing, uint chunk) {
    uint slot = listing.count + claim(0u, 1u) - listing.claimed.x;
    if (slot < CAPACITY) chunk_list[slot] = chunk;
}

DEVICE void end_listing(INOUT(Listing) listing, uint bound) {
    barrier();
    uint added = claims[0] - listing.claimed.x;
    listing.claimed.x += added;
    listing.count += added;
    listing.bound = bound;
    if (listing.count > CAPACITY) {
        listing.bound = NO_BOUND;
        barrier();
    }
}

// Lists the chunks whose word reaches the bound. If they fit, a barrier must come before the next call.
DEVICE void list_chunks(INOUT(Listing) listing, ChunkWords words, uint bound) {
    listing.count = 0u;
    listing.shift = chunk_shift;
    if (words.most >= bound) {
        uint reaching = 0u;
        UNROLL for (uint turn = 0u; turn < CHUNKS_AT_ONCE; turn++) reaching |= either(words.first.word[turn] >= bound, 1u << turn, 0u);
        uint slot = reaching != 0u ? claim(0u, bit_count(reaching)) - listing.claimed.x : 0u;
        ROLLED for (reaching = either(slot + bit_count(reaching) <= CAPACITY, reaching, 0u); reaching != 0u; reaching &= reaching - 1u)
            chunk_list[slot++] = thread_id() + lowest_bit(reaching) * WORKGROUP_SIZE;
        ROLLED for (uint chunk = thread_id() + LOT_SPAN; chunk < words.count; chunk += WORKGROUP_SIZE)
            if (scratch[words.array + chunk] >= bound) append_chunk(listing, chunk);
    }
    end_listing(listing, bound);
}

// Replaces each listed chunk by those of its packs that reach the bound, which is mostly one.
DEVICE void list_packs(INOUT(Listing) listing) {
    uint listed[RANKS_EACH];
    uvec4 keys[RANKS_EACH];
    UNROLL for (uint j = 0u; j < RANKS_EACH; j++) {
        listed[j] = chunk_list[min(thread_id() + j * WORKGROUP_SIZE, listing.count - 1u)];
        keys[j] = scratch_quads[pack_maxima_quad(listed[j])];
    }
    barrier();
    UNROLL for (uint j = 0u; j < RANKS_EACH; j++) {
        uint slot = thread_id() + j * WORKGROUP_SIZE, reaching = 0u;
        if (slot >= listing.count) continue;
        reaching |= either(keys[j].x >= listing.bound, 1u, 0u);
        reaching |= either(keys[j].y >= listing.bound, 2u, 0u);
        reaching |= either(keys[j].z >= listing.bound, 4u, 0u);
        reaching |= either(keys[j].w >= listing.bound, 8u, 0u);
        chunk_list[slot] = listed[j] + lowest_bit(reaching) * chunks;
        ROLLED for (reaching &= reaching - 1u; reaching != 0u; reaching &= reaching - 1u)
            append_chunk(listing, listed[j] + lowest_bit(reaching) * chunks);
    }
    listing.shift = 0u;
    end_listing(listing, listing.bound);
}

// The packs to read, numbered from `begin` to `end`. `maxima` is where the singles' keys lie.
struct Sweep { bool raw; bool listed; bool has_singles; uint maxima; uint shift; uint begin; uint end; };

DEVICE Sweep sweep_of_list(Listing listing, uint maxima, uint chunk_count, bool raw) {
    Sweep sweep;
    sweep.raw = raw;
    sweep.listed = true;
    sweep.has_singles = chunk_count != chunks;
    sweep.maxima = maxima;
    sweep.shift = listing.shift;
    sweep.begin = 0u;
    sweep.end = listing.count << listing.shift;
    return sweep;
}

DEVICE bool is_single(uint chunk) { return RULES != 0 && chunk >= chunks; }

DEVICE uint single_column(Row row, uint chunk) { return state[listed_word(row, chunk - chunks)]; }

struct Pack { uint column; Values scores; };

DEVICE Pack read_pack(Row row, Sweep sweep, uint item) {
    uint chunk = 0u, part = item & ((1u << sweep.shift) - 1u);
    if (sweep.listed) chunk = chunk_list[item >> sweep.shift];
    uint index = sweep.listed ? either(is_single(chunk), 0u, chunk + part * chunks) : item;
    Pack pack;
    pack.column = index * PACK;
#if RULES
    // A single's loads go first, so that they overlap those of its neighbours' packs.
    uint key = 0u;
    if (is_single(chunk)) {
        pack.column = single_column(row, chunk);
        key = scratch[sweep.maxima + chunk];
    }
#endif
    pack.scores = read_scores(row, index, sweep.raw, sweep.has_singles);
#if RULES
    if (is_single(chunk)) {
        UNROLL for (uint i = 0u; i < PACK; i++) pack.scores.bits[i] = MINUS_INFINITY_BITS;
        if (part == 0u) pack.scores.bits[0] = floatBitsToUint(score_of(key));
    }
#endif
    return pack;
}

DEVICE uvec2 rank_in(Pack pack, uint i) { return rank_of(key_of_order(order_of(pick(pack.scores, i))), pack.column + i); }

// A bit for each token whose key lies from `last` up to `first`.
DEVICE uint members_between(Pack pack, uint first, uint last) {
    uint least = least_order(last), width = max(least_order(min(first, INFINITE_KEY) + 1u), least) - least, members = 0u;
    UNROLL for (uint i = 0u; i < PACK; i++) members |= either(order_of(pack.scores.bits[i]) - least < width, 1u << i, 0u);
    return members;
}

// By one thread: adds a pack's `members`. False if they do not fit.
DEVICE bool add_candidates(Listing listing, Pack pack, uint members) {
    if (members == 0u) return true;
    uint slot = claim(1u, bit_count(members)) - listing.claimed.y;
    if (slot + bit_count(members) > CAPACITY) return false;
    ROLLED for (; members != 0u; members &= members - 1u) candidates[slot++] = rank_in(pack, lowest_bit(members));
    return true;
}

// How many were added, or asked to be.
DEVICE uint count_candidates(INOUT(Listing) listing) {
    barrier();
    uint count = claims[1] - listing.claimed.y;
    listing.claimed.y += count;
    return count;
}

// How many of the candidates from `begin` on are ahead of a rank, given that none is from `end` on. It
// reads a few past that, so the candidates are followed by zeros.
DEVICE uint count_ahead(uvec2 rank, uint begin, uint end, uint stride) {
    uint ahead = 0u;
    ROLLED for (uint i = begin; i < end; i += stride) {
        ahead += uint(wide_less(rank, candidates[i + 0u]));
        ahead += uint(wide_less(rank, candidates[i + 1u]));
        ahead += uint(wide_less(rank, candidates[i + 2u]));
        ahead += uint(wide_less(rank, candidates[i + 3u]));
        ahead += uint(wide_less(rank, candidates[i + 4u]));
        ahead += uint(wide_less(rank, candidates[i + 5u]));
        ahead += uint(wide_less(rank, candidates[i + 6u]));
        ahead += uint(wide_less(rank, candidates[i + 7u]));
    }
    return ahead;
}

// Plain bfloat16 scores tie by the hundred, and would crowd one bucket. The low half of their keys is free, so there it
// takes their ids' order, on a scale that spreads the common low ids.
DEVICE uint key_without_ties(uvec2 rank) {
    uint lateness = floatBitsToUint(float(~rank.x + 128u)) - floatBitsToUint(128.0f) >> 11;
    return (rank.y | 0xffffu) - min(lateness, 0xffffu);
}

// Deals the candidates into buckets, which are narrowest at the bound, where tokens crowd, and then
// places each within its bucket.
DEVICE void sort_by_buckets(uint count, uint best, uint bound) {
    float lowest = bound == LOWEST_KEY ? score_of(best) - 40.0f : score_of(bound);
    bool are_coarse = RULES == 0 && has_option(OPTION_BFLOAT16) && best != INFINITE_KEY;
    uvec2 ranks[RANKS_EACH];
    uint buckets[RANKS_EACH], places[RANKS_EACH];
    UNROLL for (uint j = 0u; j < RANKS_EACH; j++) {
        if (thread_id() + j * WORKGROUP_SIZE >= count) continue;
        ranks[j] = candidates[thread_id() + j * WORKGROUP_SIZE];
        float score = score_of(either(are_coarse, key_without_ties(ranks[j]), ranks[j].y));
        buckets[j] = WORKGROUP_SIZE - 1u - bin_of(mul(max(sub(score, lowest), 0.0f), 4.0f));
        places[j] = atomicAdd(histogram[buckets[j]], 1u);
    }
    barrier();
    histogram[WORKGROUP_SIZE + thread_id()] = workgroup_count_ahead(histogram[thread_id()]);
    barrier();
    UNROLL for (uint j = 0u; j < RANKS_EACH; j++) {
        if (thread_id() + j * WORKGROUP_SIZE >= count) continue;
        candidates[histogram[WORKGROUP_SIZE + buckets[j]] + places[j]] = ranks[j];
    }
    barrier();
    UNROLL for (uint j = 0u; j < RANKS_EACH; j++) {
        if (thread_id() + j * WORKGROUP_SIZE >= count) continue;
        uint begin = histogram[WORKGROUP_SIZE + buckets[j]];
        places[j] = begin + count_ahead(ranks[j], begin, begin + histogram[buckets[j]], COMPARED_AT_ONCE);
    }
    barrier();
    clear_histogram();
    UNROLL for (uint j = 0u; j < RANKS_EACH; j++) {
        if (thread_id() + j * WORKGROUP_SIZE >= count) continue;
        candidates[places[j]] = ranks[j];
    }
    barrier();
}

// Up to FEW_CANDIDATES. Each is compared with all the others, by several threads.
DEVICE void sort_by_counting(uint count) {
    uint shift = bit_length(WORKGROUP_SIZE / FEW_CANDIDATES) - uint(count > FEW_CANDIDATES / 2u);
    uint own = thread_id() >> shift, part = thread_id() - (own << shift);
    uvec2 rank = candidates[own];
    if (own < count) atomicAdd(histogram[own], count_ahead(rank, part * COMPARED_AT_ONCE, count, COMPARED_AT_ONCE << shift));
    barrier();
    if (own < count && part == 0u) {
        candidates[histogram[own]] = rank;
        histogram[own] = 0u;
    }
    barrier();
}

DEVICE uint most_candidates() { return MANY != 0 ? CAPACITY : FEW_CANDIDATES; }

// Their keys lie between `best` and `bound`.
DEVICE void sort_candidates(uint count, uint best, uint bound) {
    if (count < 2u) return;
    if (thread_id() < COMPARED_AT_ONCE) candidates[count + thread_id()] = WIDE_ZERO;
    barrier();
#if MANY
    if (count > FEW_CANDIDATES) {
        sort_by_buckets(count, best, bound);
        return;
    }
#endif
    sort_by_counting(count);
}

// Makes the tokens that reach `bound` the sorted candidates. Returns their number; or 0 if they are too many, or lie in
// more than `most_packs`.
DEVICE uint gather_candidates(Row row, ChunkWords maxima, INOUT(Listing) listing, uint best, uint bound, uint most_packs) {
    list_chunks(listing, maxima, bound);
#if MANY && !RULES
    if (has_option(OPTION_PACK_MAXIMA) && listing.bound != NO_BOUND && listing.count << chunk_shift > WORKGROUP_SIZE) list_packs(listing);
#endif
    Sweep packs = sweep_of_list(listing, maxima.array, maxima.count, false);
    if (listing.bound == NO_BOUND || packs.end > most_packs) return 0u;
    ROLLED for (uint item = thread_id(); item < packs.end; item += WORKGROUP_SIZE) {
        Pack pack = read_pack(row, packs, item);
        add_candidates(listing, pack, members_between(pack, INFINITE_KEY, bound));
    }
    uint count = count_candidates(listing);
    if (count > most_candidates()) return 0u;
    sort_candidates(count, best, bound);
    return count;
}

struct Totals {
    uint count;
    uvec2 mass;
    uvec2 depth;    // the sum of mass * (centre - z); for ASK_SPREAD, of the distances from the best
    uvec2 squares;  // of those distances
    uvec2 ends;     // the highest key that occurs, and the complement of the lowest
};

// It ends where the sum of `weight` (ASK_COUNT, ASK_MASS or ASK_DEPTH) reaches the target; if that never happens, beyond
// all survivors.
struct Cut { uint order; uint weight; uvec2 target; };

struct Stage {
    Survivors kept;
    Totals totals;  // from the last step that asked for any
    Cut cut;
    uvec2 end;     // the proposed last rank, or in .x the least nearness. When the stage ends, what lies past it is dropped.
    float centre;  // the z from which depth and nearness are measured
    uint note;     // for the filter's own use
    bool skipped;  // the stage's other steps do not run
    uvec2 spread;  // for a user's stage: the scores' mean distance from the best, and their deviation
    uint programs_done;  // pairs of words
    uvec2 program;  // the length and outcome of the next
    uvec2 running;  // the row's running value
};

DEVICE Cut cut_at(uint order, uint weight, uvec2 target) {
    Cut cut;
    cut.order = order;
    cut.weight = weight;
    cut.target = target;
    return cut;
}

DEVICE Cut cut_at_count(uint order, uint count) { return cut_at(order, ASK_COUNT, uvec2(count, 0u)); }

// `fraction` is in units of 2^-32.
DEVICE uvec2 share_rounded_down(uvec2 sum, uint fraction) {
    return wide_add(wide_product(sum.y, fraction), uvec2(wide_product(sum.x, fraction).y, 0u));
}

DEVICE Cut cut_at_share(uint order, uvec2 mass, uint fraction) {
    uvec2 target = wide_add(share_rounded_down(mass, fraction), uvec2(uint(mass.x * fraction != 0u), 0u));
    return cut_at(order, ASK_MASS, wide_max(target, uvec2(1u, 0u)));
}

DEVICE Totals no_totals() {
    Totals totals;
    totals.count = 0u;
    totals.mass = totals.depth = totals.squares = totals.ends = WIDE_ZERO;
    return totals;
}

DEVICE void drop_past_end(INOUT(Stage) stage) {
    stage.kept.span.last = wide_max(stage.kept.span.last, stage.end);
    stage.end = WIDE_ZERO;
}

DEVICE void end_stage(INOUT(Stage) stage) {
    drop_past_end(stage);
    stage.centre = 0.0f;
    stage.skipped = false;
}

DEVICE Stage first_stage(Survivors kept) {
    Stage stage;
    stage.kept = kept;
    stage.totals = no_totals();
    stage.cut = cut_at_count(NO_CUT, 0u);
    stage.end = WIDE_ZERO;
    stage.centre = 0.0f;
    stage.note = stage.programs_done = 0u;
    stage.spread = stage.program = stage.running = WIDE_ZERO;
    stage.skipped = false;
    return stage;
}

DEVICE uint next_program(Row row, Stage stage) { return (row.block + row_programs_at >> 1) + stage.programs_done; }

// Ahead of their use, so that nothing waits for these loads. A row without the rules gets any words.
DEVICE void fetch_for_rare_stages(Row row, INOUT(Stage) stage) {
#if RARE_STAGES
    stage.program = state_pairs[next_program(row, stage)];
    stage.running = value_before(row);
#endif
}

DEVICE float total_weight(Totals totals) { return from_fixed(totals.mass); }

DEVICE float mean_depth(Totals totals) { return mul(from_fixed(totals.depth), reciprocal(total_weight(totals))); }

// The last rank whose weight, exp(z), reaches this one.
DEVICE uvec2 down_to_weight(Survivors kept, float weight) { return down_to(key_above(kept, exact_log(saturate(weight)))); }

// Larger for tokens that are nearer.
DEVICE uint nearness_of(float z, float centre) { return ~(floatBitsToUint(saturate(sub(z, centre))) & ~SIGN); }

// A key that every token reaches which is at least that near.
DEVICE uint key_within_nearness(Stage stage, uint nearness) {
    float distance = uintBitsToFloat(min(~nearness, floatBitsToUint(HUGE)));
    float z = stage.centre - distance - (distance + abs(stage.centre)) * 1e-5f - 1e-5f;  // beyond any rounding
    return z < -1e20f ? LOWEST_KEY : key_above(stage.kept, z) - 2u;
}

DEVICE float gap_to(Survivors kept, uint key) { return saturate(sub(score_of(kept.best), score_of(key))); }

// The power of two that brings the last survivor's distance from the best to SPREAD_BITS bits.
DEVICE uint spread_exponent(Survivors kept) {
    return min(SPREAD_BITS + 253u - (floatBitsToUint(gap_to(kept, kept.span.last.y)) >> 23), 253u);
}

DEVICE float spread_unit(Survivors kept) { return uintBitsToFloat(spread_exponent(kept) << 23); }

DEVICE void keep_first(Row row, INOUT(Stage) stage) { stage.cut = cut_at_count(BY_RANK, 1u); }

DEVICE void keep_enough(Row row, INOUT(Stage) stage) {
    if (row_min_keep > 1u || stage.end.y > stage.kept.best) stage.cut = cut_at_count(BY_RANK, row_min_keep);
}

// After ASK_ENDS: the survivors are those that it saw.
DEVICE void keep_measured(Row row, INOUT(Stage) stage) {
    stage.kept.best = stage.totals.ends.x;
    stage.kept.span = span_of(first_rank(stage.kept), wide_max(stage.kept.span.last, down_to(~stage.totals.ends.y)));
    stage.end = WIDE_ZERO;
}

DEVICE void epsilon_cutoff_end(Row row, INOUT(Stage) stage) {
    stage.end = down_to_weight(stage.kept, mul(row_epsilon, total_weight(stage.totals)));
}

DEVICE void eta_cutoff_end(Row row, INOUT(Stage) stage) {
    float by_entropy = mul(row_sqrt_eta, exact_exp(-mean_depth(stage.totals)));
    stage.end = down_to_weight(stage.kept, min(mul(row_eta, total_weight(stage.totals)), by_entropy));
}

DEVICE void min_p_end(Row row, INOUT(Stage) stage) { stage.end = down_to(key_above(stage.kept, row_log_min_p)); }

DEVICE void temperature_set(Row row, INOUT(Stage) stage) {
    stage.kept.scale = row_scale;
    stage.kept.temperature = row_temperature;
}

DEVICE void temperature_from_entropy(Row row, INOUT(Stage) stage) {
    if (stage.totals.count == 1u) return;
    float entropy = add(exact_log(total_weight(stage.totals)), mean_depth(stage.totals));
    float ratio = min(mul(entropy, reciprocal(exact_log(float(stage.totals.count)))), 1.0f);
    float exponent = row_dynatemp_exponent;
    float share = either_float(ratio > 0.0f, exact_exp(saturate(mul(exponent, exact_log(ratio)))), float(exponent == 0.0f));
    float chosen = saturate(add(row_dynatemp_low, saturate(mul(row_dynatemp_span, share))));
    if (chosen == 0.0f) {
        keep_first(row, stage);
    } else {
        stage.kept.temperature = max(chosen, 1.0e-37f);
        stage.kept.scale = reciprocal(stage.kept.temperature);
    }
}

DEVICE void top_h_consider(Row row, INOUT(Stage) stage) { stage.cut = cut_at_count(BY_RANK, 100u); }

DEVICE void top_h_weigh(Row row, INOUT(Stage) stage) {
    drop_past_end(stage);
    stage.skipped = row_top_h == ALL_BITS;
}

// From this centre, a token's depth is -ln q.
DEVICE void top_h_measure(Row row, INOUT(Stage) stage) { stage.centre = exact_log(total_weight(stage.totals)); }

// The cut ends at the first token that is too much. Where the entropy rounds to 0, that is the best one.
DEVICE void top_h_cut(Row row, INOUT(Stage) stage) {
    uvec2 too_much = wide_add(share_rounded_down(stage.totals.depth, row_top_h), uvec2(1u, 0u));
    stage.cut = cut_at(BY_RANK, ASK_DEPTH, too_much);
    if (wide_equal(stage.totals.depth, WIDE_ZERO)) stage.cut = cut_at_count(BY_RANK, 1u);
}

DEVICE void top_h_stop_short(Row row, INOUT(Stage) stage) {
    stage.end = just_ahead_of(stage.end);
    stage.cut = cut_at_count(BY_RANK, 1u);
}

DEVICE void top_k_cut(Row row, INOUT(Stage) stage) { stage.cut = cut_at_count(BY_SCORE, row_top_k); }

DEVICE float in_scores(Survivors kept, float steps) { return saturate(mul(steps, uintBitsToFloat((254u - spread_exponent(kept)) << 23))); }

DEVICE float mean_gap_of(Survivors kept, Totals totals) { return in_scores(kept, mul(to_float(totals.depth), reciprocal(float(totals.count)))); }

DEVICE float deviation_of(Survivors kept, Totals totals) {
    // Moving the integer sums to a point near their mean is exact, and leaves nothing to cancel.
    float per_token = reciprocal(float(totals.count));
    uint origin = uint(mul(to_float(totals.depth), per_token));
    uvec2 offset = wide_sub(totals.depth, wide_product(origin, totals.count));
    uvec2 squares = wide_sub(totals.squares, wide_times(wide_add(totals.depth, offset), origin));
    float mean = mul(float(int(offset.x)), per_token);
    float variance = sub(mul(to_float(squares), per_token), mul(mean, mean));
    if (variance <= 0.0f) return 0.0f;
    return in_scores(kept, exact_sqrt(variance));
}

DEVICE void top_n_sigma_end(Row row, INOUT(Stage) stage) {
    stage.end = down_to(key_within(stage.kept, saturate(mul(-row_sigmas, deviation_of(stage.kept, stage.totals)))));
}

DEVICE void top_p_cut(Row row, INOUT(Stage) stage) { stage.cut = cut_at_share(BY_RANK, stage.totals.mass, row_top_p); }

DEVICE void typical_p_cut(Row row, INOUT(Stage) stage) {
    stage.centre = -mean_depth(stage.totals);
    stage.cut = cut_at_share(BY_NEARNESS, stage.totals.mass, row_typical_p);
}

DEVICE void typical_p_keep_enough(Row row, INOUT(Stage) stage) { stage.cut = cut_at_count(BY_NEARNESS, row_min_keep); }

DEVICE void xtc_toss(Row row, INOUT(Stage) stage) { stage.skipped = !(coin(row, STREAM_XTC) < row_xtc_probability); }

DEVICE void xtc_count_leaders(Row row, INOUT(Stage) stage) {
    stage.note = stage.totals.count;
    stage.end = down_to_weight(stage.kept, mul(row_xtc_threshold, total_weight(stage.totals)));
}

DEVICE void xtc_find_last_leader(Row row, INOUT(Stage) stage) {
    uint everyone = stage.note, leaders = stage.totals.count;
    stage.skipped = leaders < 2u || everyone - (leaders - 1u) < row_min_keep;
    stage.cut = cut_at_count(BY_RANK, leaders);
    stage.end = WIDE_ZERO;
}

DEVICE void xtc_drop_leaders(Row row, INOUT(Stage) stage) {
    stage.kept.span.first = stage.end;
    stage.kept.best = stage.end.y;
    stage.end = WIDE_ZERO;
}

DEVICE bool is_protected(uint block, uint column) {
    return is_listed(vocab_start + column, block + row_protected_at + 1u, state[block + row_protected_at]);
}

DEVICE void xtc_count_protected(Row row, INOUT(Stage) stage) {
    stage.note = row.block;
    stage.end = just_ahead_of(stage.end);
}

DEVICE void xtc_drop_unless_protected(Row row, INOUT(Stage) stage) {
    stage.end = wide_sub(stage.end, uvec2(1u, 0u));
    if (stage.totals.count == 0u) xtc_drop_leaders(row, stage);
    stage.end = WIDE_ZERO;
}

DEVICE void note_spread(Row row, INOUT(Stage) stage) {
    stage.spread = floats(mean_gap_of(stage.kept, stage.totals), deviation_of(stage.kept, stage.totals));
}

DEVICE float with_sign_of(float value, float other) {
    return uintBitsToFloat(floatBitsToUint(value) | floatBitsToUint(other) & SIGN);
}

DEVICE float quotient(float a, float b) {
    if (b == 0.0f) return with_sign_of(LARGEST_SCORE, a);
    float inverse = with_sign_of(reciprocal(max(abs(b), LEAST_DIVISOR)), b), rough = saturate(mul(a, inverse));
    return add(rough, saturate(mul(saturate(sub(a, saturate(mul(rough, b)))), inverse)));
}

DEVICE float reading(Row row, Stage stage, uint operation) {
    float total = total_weight(stage.totals), best = score_of(stage.kept.best);
    switch (operation) {
    case OPERATION_COUNT: return float(stage.totals.count);
    case OPERATION_BEST_SCORE: return best;
    case OPERATION_BEST_P: return reciprocal(total);
    case OPERATION_ENTROPY: return add(exact_log(total), mean_depth(stage.totals));
    case OPERATION_MEAN_SCORE: return sub(best, uintBitsToFloat(stage.spread.x));
    case OPERATION_STD_SCORE: return uintBitsToFloat(stage.spread.y);
    }
    return to_float(uvec2(position_of(row), 0u));
}

DEVICE float arithmetic(uint operation, float a, float b) {
    switch (operation) {
    case OPERATION_EXP: return exact_exp(a);
    case OPERATION_LOG: return exact_log(a);
    case OPERATION_SQRT: return either_float(a < LEAST_SQUARE, 0.0f, exact_sqrt(a));
    case OPERATION_ADD: return add(a, b);
    case OPERATION_SUBTRACT: return sub(a, b);
    case OPERATION_MULTIPLY: return mul(a, b);
    case OPERATION_DIVIDE: return quotient(a, b);
    case OPERATION_MINIMUM: return min(a, b);
    case OPERATION_MAXIMUM: return max(a, b);
    case OPERATION_LESS: return float(a < b);
    case OPERATION_LESS_EQUAL: return float(a <= b);
    }
    return float(a == b);
}

DEVICE uint operate(uint operation, uint first, uint second) {
    float a = uintBitsToFloat(first), b = uintBitsToFloat(second);
    bool undefined = is_nan(first) || (operation >= OPERATION_ADD && is_nan(second));
    undefined = undefined || ((operation == OPERATION_LOG || operation == OPERATION_SQRT) && first > SIGN);
    undefined = undefined || (operation == OPERATION_DIVIDE && (first | second) == 0u);
    return undefined ? NAN_BITS : floatBitsToUint(saturate(arithmetic(operation, a, b)));
}

// Its last value.
DEVICE uint evaluate(Row row, Stage stage, uint first_pair, uint length) {
    uint values[MAX_PROGRAM];
    uint value = 0u;
    ROLLED for (uint i = 0u; i < length; i++) {
        uvec2 instruction = state_pairs[first_pair + i];
        uint operation = instruction.x & 0xffu;
        if (operation < OPERATION_CONSTANT) {
            value = floatBitsToUint(saturate(reading(row, stage, operation)));
        } else if (operation == OPERATION_CONSTANT) {
            value = either(is_nan(instruction.y), NAN_BITS, floatBitsToUint(saturate(uintBitsToFloat(instruction.y))));
        } else {
            uint first = values[instruction.x >> 8 & 0xffu], second = values[instruction.x >> 16 & 0xffu];
            if (operation != OPERATION_WHERE) value = operate(operation, first, second);
            else value = is_nan(first) ? NAN_BITS : first != 0u ? second : values[instruction.x >> 24];
        }
        values[i] = value;
    }
    return value;
}

DEVICE void run_program(Row row, INOUT(Stage) stage) {
    uvec2 head = stage.program;
    uint bits = evaluate(row, stage, next_program(row, stage) + 1u, head.x);
    float value = uintBitsToFloat(bits);
    stage.programs_done += head.x + 1u;
    stage.program = state_pairs[next_program(row, stage)];  // after the last, whatever follows it
    if (is_nan(bits)) return;
    if (head.y == OUTCOME_WITH_P_AT_LEAST) {
        stage.end = down_to_weight(stage.kept, mul(mul(value, total_weight(stage.totals)), JUST_BELOW));
    } else if (head.y == OUTCOME_WITH_SCORE_AT_LEAST) {
        stage.end = down_to(ordered(value));
    } else if (head.y == OUTCOME_FIRST) {
        stage.cut = cut_at_count(BY_RANK, uint(min(max(value, 1.0f), MOST_KEPT)));
    } else if (head.y == OUTCOME_WITH_MASS) {
        if (value < 1.0f) stage.cut = cut_at_share(BY_RANK, stage.totals.mass, uint(mul(mul(max(value, 0.0f), JUST_BELOW), 4294967296.0f)));
    } else if (value <= 0.0f) {
        keep_first(row, stage);
    } else {
        stage.kept.temperature = max(value, 1.0e-37f);
        stage.kept.scale = reciprocal(stage.kept.temperature);
    }
}

DEVICE void mirostat_end(Row row, INOUT(Stage) stage) {
    float least_p = exact_exp2(-uintBitsToFloat(or_initial(stage.running).x));
    stage.end = down_to_weight(stage.kept, mul(least_p, total_weight(stage.totals)));
    if (stage.end.y > stage.kept.best) {
        stage.end = WIDE_ZERO;
        keep_first(row, stage);
    }
}

DEVICE void adaptive_p_attract(Row row, INOUT(Stage) stage) {
    uvec2 value = or_initial(stage.running);
    float mean = saturate(mul(uintBitsToFloat(value.x), reciprocal(uintBitsToFloat(value.y)))), goal = row_running_goal;
    float target = min(max(saturate(sub(add(goal, goal), mean)), 0.0f), 1.0f);
    float inverse_total = reciprocal(total_weight(stage.totals)), best_p = probability_of(0.0f, inverse_total);
    stage.kept.inverse_total = inverse_total;
    stage.kept.target = target;
    stage.kept.offset = remoteness(either_float(stage.totals.count == 1u || target >= best_p, best_p, target), target);
}

struct Winner { uint value; uvec2 rank; };  // the value is ordered(z + noise), or 0 if nobody won

DEVICE Winner winner_of(uint value, uvec2 rank) {
    Winner winner;
    winner.value = value;
    winner.rank = rank;
    return winner;
}

DEVICE Winner no_winner() { return winner_of(0u, WIDE_ZERO); }

DEVICE Winner better_of(Winner a, Winner b) {
    bool higher = a.value > b.value, tied = a.value == b.value, ahead = wide_less(b.rank, a.rank);
    bool first = higher || (tied && ahead);
    return winner_of(either(first, a.value, b.value), either_wide(first, a.rank, b.rank));
}

// Collectives.
DEVICE Winner subgroup_winner(Winner leader) {
    uint value = lanes_max(leader.value);
    return winner_of(value, subgroup_max(leader.value == value ? leader.rank : WIDE_ZERO));
}

DEVICE Winner workgroup_winner(Winner leader) {
    partials_at ^= MOST_SUBGROUPS;
    leader = subgroup_winner(leader);
    if (lane_id() == 0u) {
        leading_values[partials_at + subgroup_id()] = leader.value;
        partials[partials_at + subgroup_id()] = leader.rank;
    }
    barrier();
    uint own = partials_at + min(lane_id(), subgroup_count() - 1u);
    leader = winner_of(leading_values[own], partials[own]);
    if (subgroup_count() > subgroup_width()) {
        ROLLED for (uint i = lane_id() + subgroup_width(); i < subgroup_count(); i += subgroup_width())
            leader = better_of(leader, winner_of(leading_values[partials_at + i], partials[partials_at + i]));
    }
    return subgroup_winner(leader);
}

// The column that the draft proposes here. It is outside the vocabulary if the draft has ended.
DEVICE uint drafted_column() { return draft_index() + 1u < positions ? given_token(draft_index()) - vocab_start : NO_TOKEN; }

DEVICE float drafted_probability(uint column) {
    uint drafter_row = group_y() * (positions - 1u) + draft_index();
    return max(sanitize(draft_probs[draft_probs_at + drafter_row * draft_probs_stride + column]), 0.0f);
}

// With the drafter's probabilities, the draft is tested, and if it fails the draw is from what the target has in excess
// of them. `inverse_total` is 0 in any other draw.
struct Draw { Dice dice; uint draft; float inverse_total; };

DEVICE uint tested_column() { return DRAFT_PROBS != 0 && has_option(OPTION_DRAFT_PROBS) ? drafted_column() : NO_TOKEN; }

// A draw's `inverse_total`, once the last stage has taken the survivors' total.
DEVICE float inverse_total_for(float total) { return tested_column() < vocab ? reciprocal(total) : 0.0f; }

DEVICE Draw draw_of(Row row, float inverse_total) {
    Draw draw;
    draw.draft = tested_column();
    draw.dice = dice_of(row, draw.draft < vocab ? STREAM_RESIDUAL : STREAM_DRAW);
    draw.inverse_total = inverse_total;
    return draw;
}

DEVICE bool tests_draft(Draw draw) { return DRAFT_PROBS != 0 && draw.draft < vocab; }

DEVICE bool draws_excess(Draw draw) { return DRAFT_PROBS != 0 && draw.inverse_total != 0.0f; }

// A value that the winner is sure to reach.
DEVICE float least_winner(Survivors kept, float inverse_total) { return inverse_total != 0.0f || is_attracted(kept) ? -HUGE : LEAST_NOISE; }

// What chance and the drafter give a token: its noise, and the probability that the target's must exceed.
struct Ticket { float noise; float threshold; };

DEVICE Ticket ticket_of(Draw draw, uint column) {
    Ticket ticket;
    ticket.threshold = 0.0f;
    uint token = vocab_start + column;
#if DRAFT_PROBS
    if (tests_draft(draw)) ticket.threshold = drafted_probability(column);
    bool is_draft = column == draw.draft && draws_excess(draw);  // it needs the coin, and no noise
    if (is_draft) {
        draw.dice.stream = STREAM_ACCEPT;
        token = 0u;
    }
#endif
    uvec2 bits = noise_bits(draw.dice, token);
    ticket.noise = gumbel(bits);
#if DRAFT_PROBS
    if (is_draft) ticket.threshold = saturate(mul(to_uniform(bits), ticket.threshold));
#endif
    return ticket;
}

DEVICE uint perturbed(float z, float noise) { return ordered(saturate(add(z, noise))); }

// The high word bounds a token's noise, so few need the low word and the logarithms.
DEVICE bool may_reach(float least, float z, uint high_word) {
    return z + LN_2 * (32.0f - noise_depth(high_word)) + 0.001f >= least;
}

DEVICE void contend(INOUT(Winner) leader, Draw draw, uvec2 rank, float z, Ticket ticket) {
    uint value = perturbed(z, ticket.noise);
#if DRAFT_PROBS
    if (draws_excess(draw)) {
        float probability = probability_of(z, draw.inverse_total), excess = saturate(sub(probability, ticket.threshold));
        value = either(excess > 0.0f, perturbed(exact_log(excess), ticket.noise), 0u);
        if (~rank.x == draw.draft) value = either(ticket.threshold < probability, DRAFT_PASSED, 0u);
    }
#endif
    leader = better_of(leader, winner_of(value, rank));
}

// A token contends, unless its noise cannot take it past the leader.
DEVICE void enter_draw(INOUT(Winner) leader, Draw draw, uvec2 rank, float z) {
    if (leader.value != 0u && ~rank.x != draw.draft) {
        if (!may_reach(score_of(leader.value), z, high_word_of(draw.dice, vocab_start + ~rank.x))) return;
    }
    contend(leader, draw, rank, z, ticket_of(draw, ~rank.x));
}

// Radix selection narrows a range of places: what a token is in its cut's order, where the larger one comes first.
struct Selecting { Span range; uvec2 origin; uint shift; };

// The places that a thread has seen, and its latest bin. Neighbours often share a bin, and then an atomic.
struct Binned { Span seen; uint bin; uvec2 weight; };

DEVICE Binned nothing_binned() {
    Binned binned;
    binned.seen = no_ranks();
    binned.bin = 0u;
    binned.weight = WIDE_ZERO;
    return binned;
}

// `asks` has ASK_ bits, or DRAWS. The winner of a draw reaches `least`.
struct Pass { uint asks; Span span; Totals totals; Selecting selecting; Binned binned; float inverse_total; Winner leader; float least; };

DEVICE uvec2 end_of_run(uvec2 first, uint run) { return uvec2(first.x - (run - 1u), first.y); }

// A token's weight in a cut.
DEVICE uvec2 weight_of(Stage stage, uint key) {
    if (stage.cut.weight == ASK_COUNT) return uvec2(1u, 0u);
    float z = z_of(stage.kept, key);
    return to_fixed(mul(exact_exp(z), either_float(stage.cut.weight == ASK_DEPTH, sub(stage.centre, z), 1.0f)));
}

// Each of these adds `run` tokens that tie, from `rank` on.
DEVICE void add_mass(INOUT(Totals) totals, Stage stage, uint asks, uvec2 rank, uint run) {
    float z = z_of(stage.kept, rank.y), weight = exact_exp(z);
    totals.count += run;
    totals.mass = wide_add(totals.mass, wide_times(to_fixed(weight), run));
    if ((asks & ASK_DEPTH) != 0u) totals.depth = wide_add(totals.depth, wide_times(to_fixed(mul(weight, sub(stage.centre, z))), run));
}

DEVICE void add_spread(INOUT(Totals) totals, Stage stage, uvec2 rank, uint run) {
    uint steps = uint(add(saturate(mul(gap_to(stage.kept, rank.y), spread_unit(stage.kept))), 0.5f));
    totals.count += run;
    totals.depth = wide_add(totals.depth, uvec2(steps * run, 0u));
    totals.squares = wide_add(totals.squares, wide_product(steps, steps * run));
}

DEVICE void add_ends(INOUT(Totals) totals, Stage stage, uint asks, uvec2 rank, uint run) {
    if ((asks & ASK_NEAR) != 0u && nearness_of(z_of(stage.kept, rank.y), stage.centre) < stage.end.x) return;
#if RARE_STAGES
    if ((asks & ASK_PROTECTED) != 0u && !is_protected(stage.note, ~rank.x)) return;
#endif
    totals.count += run;
    totals.ends = max_each(totals.ends, uvec2(rank.y, ~rank.y));
}

DEVICE void add_to_totals(INOUT(Totals) totals, Stage stage, uint asks, uvec2 rank) {
    if ((asks & ASK_MASS) != 0u) add_mass(totals, stage, asks, rank, 1u);
    else if ((asks & ASK_SPREAD) != 0u) add_spread(totals, stage, rank, 1u);
    else add_ends(totals, stage, asks, rank, 1u);
}

// `by_rank` says whether the cut is.
DEVICE void add_to_bins(INOUT(Pass) pass, Stage stage, bool by_rank, uvec2 rank, uint run) {
    uvec2 place = rank, last_place = end_of_run(rank, run);
    if (!by_rank) {  // else the pass spans just the range
        place = last_place = uvec2(rank.y, 0u);
        if (stage.cut.order == BY_NEARNESS) place.x = last_place.x = nearness_of(z_of(stage.kept, rank.y), stage.centre);
        if (place.x < pass.selecting.range.last.x || place.x > pass.selecting.range.first.x) return;
    }
    pass.binned.seen = span_of(wide_max(pass.binned.seen.first, place), wide_min(pass.binned.seen.last, last_place));
    uint bin = wide_bits_from(wide_sub(pass.selecting.origin, place), pass.selecting.shift);
    if (bin != pass.binned.bin) {
        histogram_add(pass.binned.bin, pass.binned.weight);
        pass.binned.bin = bin;
        pass.binned.weight = WIDE_ZERO;
    }
    pass.binned.weight = wide_add(pass.binned.weight, wide_times(weight_of(stage, rank.y), run));
}

DEVICE Span span_asked(Stage stage, uint step) {
    Span span = stage.kept.span;
    if ((step & ASK_PROPOSED) != 0u) span.last = wide_max(span.last, stage.end);
    if ((step & ASK_NEAR) != 0u) span.last = wide_max(span.last, down_to(key_within_nearness(stage, stage.end.x)));
    return span;
}

// `total` is the survivors' weight, if a draft is to be tested.
DEVICE Pass begin_pass(Stage stage, uint step, float total) {
    Pass pass;
    pass.asks = either_if_any(step & ASK_CUT, ASK_CUT, step & ~(FUNCTION_BITS | ENDS_STAGE));
    pass.span = span_of(first_rank(stage.kept), span_asked(stage, step).last);
    pass.totals = no_totals();
    pass.leader = no_winner();
    pass.inverse_total = pass.asks == DRAWS ? inverse_total_for(total) : 0.0f;
    pass.least = least_winner(stage.kept, pass.inverse_total);
    return pass;
}

// A collective. The sums take turns, so that the code has only one.
DEVICE void add_up(INOUT(Totals) totals, uint asks) {
    uint spread = either_if_any(asks & ASK_SPREAD, ASK_DEPTH | ASK_SPREAD, 0u);
    ROLLED for (uint left = asks & (ASK_COUNT | ASK_MASS | ASK_DEPTH) | spread; left != 0u; left &= left - 1u) {
        uint which = left & 0u - left;
        uvec2 own = either_wide(which == ASK_COUNT, uvec2(totals.count, 0u), totals.mass);
        own = either_wide(which == ASK_DEPTH, totals.depth, either_wide(which == ASK_SPREAD, totals.squares, own));
        uvec2 sum = workgroup_sum(own);
        totals.count = either(which == ASK_COUNT, sum.x, totals.count);
        totals.mass = either_wide(which == ASK_MASS, sum, totals.mass);
        totals.depth = either_wide(which == ASK_DEPTH, sum, totals.depth);
        totals.squares = either_wide(which == ASK_SPREAD, sum, totals.squares);
    }
    if ((asks & ASK_ENDS) != 0u) totals.ends = workgroup_max_each(totals.ends);
}

// A collective, for a pass that is no cut: every thread gets the winner, or the stage its totals.
DEVICE void end_pass(INOUT(Pass) pass, INOUT(Stage) stage) {
    if (pass.asks == DRAWS) {
        pass.leader = workgroup_winner(pass.leader);
    } else {
        add_up(pass.totals, pass.asks);
        stage.totals = pass.totals;
    }
}

// Where the stage's cut has ended: at a rank, a key or a nearness, as a place.
DEVICE void propose(INOUT(Stage) stage, uint step, uvec2 place) {
    if (stage.cut.order == BY_SCORE) place = down_to(place.x);
    stage.end = (step & ASK_WIDEN) != 0u ? wide_min(stage.end, place) : place;
}

DEVICE uvec2 place_of(Stage stage, uvec2 rank) { return stage.cut.order == BY_SCORE ? uvec2(rank.y, 0u) : rank; }

// What prepare found. A row's `bounds` are loaded only for the race, and `top_bound` is the largest of them.
struct Prepared { Row row; uint best; bool has_nan; ChunkWords maxima; ChunkWords bounds; uint top_bound; };

DEVICE uint race_bounds() { return scratch_at() + MAXIMA_AT + chunks + most_singles; }

DEVICE bool wants_total() { return has_option(OPTION_TOTAL) || row_has(FLAG_PROCESSED_LOGPROBS | FLAG_MIROSTAT); }

// A collective, which reads the row's record and progress, and prepare's output, in one round of loads. A launch beside
// another starts only once that one has awaited prepare.
DEVICE Prepared await_prepared(bool racing) {
    uint block = find_block(), record_word = own_record_word(block);
    if (has_option(OPTION_BESIDE)) refresh_cache(); else await_previous();
    uvec4 progress = progress_of(block);
    release_next();
    uint chunk_count = chunks + count_singles(row_at(block, progress));
    bool has_flag = thread_id() * PREPARE_WORKGROUP < chunks;
    uint nans = word_if(has_flag, scratch, scratch_at() + nans_at + thread_id(), 0u);
    Prepared prepared;
    prepared.maxima = start_loading(scratch_at() + MAXIMA_AT, chunk_count);
    prepared.bounds = prepared.maxima;
    prepared.bounds.most = 0u;
    if (racing) {
        prepared.bounds = start_loading(race_bounds(), chunk_count);
        find_own_maximum(prepared.bounds);
    }
    find_own_maximum(prepared.maxima);
    ROLLED for (uint i = thread_id() + WORKGROUP_SIZE; i * PREPARE_WORKGROUP < chunks; i += WORKGROUP_SIZE)
        nans |= scratch[scratch_at() + nans_at + i];

    // Through shared memory, the progress becomes the same for all threads in the compiler's eyes too. The store seems to
    // depend on the maxima, or it would wait for the progress ahead of their loads.
    uint word = thread_id() + (prepared.maxima.most & unforeseen_zero());
    share_record(either(word < 4u, pick_word(progress, word), record_word));
    // The flag rides along with the bound, which a row without a race leaves as garbage.
    uint bound_or_flag = either_if_any(nans, ALL_BITS, min(prepared.bounds.most, ALL_BITS - 1u));
    uvec2 top = workgroup_max_each(uvec2(prepared.maxima.most, bound_or_flag));
    prepared.row = row_at(block, uvec4(record[0], record[1], record[2], record[3]));
    prepared.row.holds_stops = is_too_early_to_stop(prepared.row);
    prepared.maxima.count = prepared.bounds.count = chunks + count_singles(prepared.row);
    prepared.best = top.x;
    prepared.has_nan = top.y == ALL_BITS;
    prepared.top_bound = racing && prepared.has_nan ? workgroup_max_each(uvec2(prepared.bounds.most, 0u)).x : top.y;
    return prepared;
}

// The next kernel awaits only the one before it, which therefore must not end before the race beside it.
DEVICE void outlast_the_race() {
    if (has_option(OPTION_BESIDE) && logit_row() == 0u && thread_id() == 0u) await_previous();
}

// Whether a token is to be drawn: the row is not idle, stopped or full.
DEVICE bool is_drawing(Row row) { return row_has(FLAG_LIVE) && row.stopped == 0u && history_length(row) < row_capacity; }

DEVICE void write_survivors(Stage stage) {
    uint at = scratch_at();
    scratch[at + SUMMARY_BEST] = stage.kept.best;
    scratch[at + SUMMARY_SCALE] = floatBitsToUint(stage.kept.scale);
    scratch[at + SUMMARY_TOTAL] = floatBitsToUint(total_weight(stage.totals));
    scratch[at + SUMMARY_FIRST_ID] = stage.kept.span.first.x;
    scratch[at + SUMMARY_FIRST_KEY] = stage.kept.span.first.y;
    scratch[at + SUMMARY_LAST_ID] = stage.kept.span.last.x;
    scratch[at + SUMMARY_LAST_KEY] = stage.kept.span.last.y;
#if RARE_STAGES
    scratch[at + SUMMARY_INVERSE_TOTAL] = floatBitsToUint(stage.kept.inverse_total);
    scratch[at + SUMMARY_TARGET] = floatBitsToUint(stage.kept.target);
    scratch[at + SUMMARY_OFFSET] = floatBitsToUint(stage.kept.offset);
#endif
}

DEVICE void write_summary(Row row, Stage stage, Winner winner, uint token, uint status) {
    uint at = scratch_at();
    bool passed = has_option(OPTION_DRAFT_PROBS) ? winner.value == DRAFT_PASSED : ~winner.rank.x == drafted_column();
    scratch[at + SUMMARY_TOKEN] = token;
    scratch[at + SUMMARY_STATUS] = status;
    scratch[at + SUMMARY_PASSED] = uint(passed && winner.value != 0u && (status & STATUS_STOP) == 0u);
    scratch[at + SUMMARY_WINNER_KEY] = winner.rank.y;
    scratch[at + SUMMARY_HOLDS_STOPS] = uint(row.holds_stops);
    write_survivors(stage);
}

// By one thread, for a plain step: reports the token, and appends it if it is new.
DEVICE void publish_token(Row row, uint token, uint status, bool is_new) {
    publish(result_index(0u), token);
    publish_row(status, uint(token != NO_TOKEN));
    if (has_option(OPTION_APPEND) && is_new) {
        state[history_word(row, row.stored)] = token;
        state[row.block + FIELD_LENGTH] = row.stored + 1u;
        if ((status & STATUS_STOP) != 0u) state[row.block + FIELD_STOPPED] = token + 1u;
#if RULES
        slide_window(row, token);
#endif
    }
}

// By one thread: ends the row, which may have no winner.
DEVICE void conclude(Row row, bool has_nan, Stage stage, Winner winner) {
    uint token = row.stopped - 1u, status = row.stopped != 0u ? STATUS_STOP : row_has(FLAG_LIVE) ? STATUS_FULL : STATUS_OK;
    if (is_drawing(row)) {
        token = either_if_any(winner.value, vocab_start + ~winner.rank.x, NO_TOKEN);
        status = either(has_nan, STATUS_NAN, 0u) | either_if_any(winner.value, 0u, STATUS_EMPTY);
        if (is_stop(row, token)) status |= STATUS_STOP;
    }
    if (has_option(OPTION_PUBLISH)) publish_token(row, token, status, winner.value != 0u);
#if RARE_STAGES
    if (has_running_value() && winner.value != 0u) {
        float z = z_by_score(stage.kept, winner.rank.y);
        advance_value(row, stage.running, z, total_weight(stage.totals), probability_of(z, stage.kept.inverse_total));
    }
#endif
    if (has_option(OPTION_SUMMARY)) write_summary(row, stage, winner, token, status);
}

// By one thread of a shortcut's kernel. A drawing row without a winner is left to the general kernel.
DEVICE void conclude_or_defer(Prepared prepared, Stage stage, Winner winner) {
    bool deferred = winner.value == 0u && is_drawing(prepared.row);
    if (deferred) {
        scratch[scratch_at() + SUMMARY_WINNER_KEY] = 0u;
        scratch[scratch_at() + SUMMARY_SPLIT_STEPS] = 0u;
        demand_next();
    } else {
        conclude(prepared.row, prepared.has_nan, stage, winner);
    }
    scratch[scratch_at() + SUMMARY_DEFERRED] = uint(deferred);
}

DEVICE uvec2 ranked(uint i) { return candidates[i]; }

DEVICE uvec2 workgroup_scan_to_cut(Stage stage, uint count) {
    uvec2 target = stage.cut.target, reached = WIDE_ZERO;
    if (stage.cut.weight == ASK_COUNT && !wide_less(stage.kept.span.first, ranked(0u)))
        return target.x <= count ? ranked(target.x - 1u) : WIDE_ZERO;
    bool searching = true;
    ROLLED for (uint first = 0u; searching; first += WORKGROUP_SIZE) {
        uint i = first + thread_id();
        uvec2 rank = i < count ? ranked(i) : WIDE_ZERO, weight = WIDE_ZERO;
        if (holds(stage.kept.span, rank)) weight = weight_of(stage, rank.y);
        Scan scan = workgroup_scan(weight, true);
        reached = either_wide(wide_less(wide_add(scan.ahead, weight), target), WIDE_ZERO, rank);
        bool short_of = wide_less(scan.total, target), more = first + WORKGROUP_SIZE < count;
        bool past = wide_less(ranked(first), stage.kept.span.last);
        searching = short_of && more && !past;
        target = wide_sub(target, scan.total);
    }
    return workgroup_max(reached);
}

// The best among this thread's share of the workgroup's.
DEVICE Winner draw_ranked(Survivors kept, Draw draw, uint count) {
    Winner leader = no_winner();
    float least = least_winner(kept, draw.inverse_total);
    ROLLED for (uint i = thread_id(); i < count; i += WORKGROUP_SIZE) {
        uvec2 rank = ranked(i);
        if (wide_less(rank, kept.span.last)) break;
        if (wide_less(kept.span.first, rank)) continue;
        float z = z_of(kept, rank.y);
        if (z + MOST_NOISE < least) break;
        enter_draw(leader, draw, rank, z);
    }
    return leader;
}

DEVICE Span places_of(Stage stage, Span span, uint least_nearness) {
    Span range = span_of(uvec2(ALL_BITS, 0u), uvec2(least_nearness, 0u));
    if (stage.cut.order == BY_RANK) range = span_of(span.first, uvec2(max(span.last.x, ~(vocab - 1u)), span.last.y));
    if (stage.cut.order == BY_SCORE) range = span_of(uvec2(span.first.y, 0u), uvec2(span.last.y, 0u));
    return range;
}

DEVICE void begin_round(INOUT(Pass) pass, Stage stage) {
    Span range = pass.selecting.range;
    uint bin_bits = bit_length(WORKGROUP_SIZE) - 1u;
    pass.selecting.origin = uvec2(range.first.x | (PACK - 1u), range.first.y);  // so that no pack straddles wide bins
    pass.selecting.shift = max(wide_bit_length(wide_sub(pass.selecting.origin, range.last)), bin_bits) - bin_bits;
    pass.binned = nothing_binned();
    if (stage.cut.order == BY_RANK) pass.span = range;
    if (stage.cut.order == BY_SCORE)
        pass.span = span_of(wide_min(pass.span.first, uvec2(ALL_BITS, range.first.x)), wide_max(pass.span.last, down_to(range.last.x)));
    if (stage.cut.order == BY_NEARNESS) pass.span.last = wide_max(pass.span.last, down_to(key_within_nearness(stage, range.last.x)));
}

// A collective, which narrows the range by a factor of the workgroup's size, and to what the pass saw, so 64 bits take at most eight rounds.
// It becomes zeros if the survivors never reach the target.
DEVICE void end_round(INOUT(Pass) pass, INOUT(Cut) cut) {
    Selecting selecting = pass.selecting;
    histogram_add(pass.binned.bin, pass.binned.weight);
    Crossing crossing = histogram_crossing(cut.target);
    if (crossing.found) cut.target = wide_sub(cut.target, crossing.ahead);
    uvec2 width = wide_sub(selecting.origin, selecting.range.last), near = wide_shifted(crossing.bin, selecting.shift);
    uvec2 far = wide_min(wide_add(near, wide_sub(wide_shifted(1u, selecting.shift), uvec2(1u, 0u))), width);
    uvec2 first = wide_min(wide_sub(selecting.origin, near), workgroup_max(pass.binned.seen.first));
    uvec2 last = wide_max(wide_sub(selecting.origin, far), wide_not(workgroup_max(wide_not(pass.binned.seen.last))));
    pass.selecting.range = span_of(either_wide(crossing.found, first, WIDE_ZERO), either_wide(crossing.found, last, WIDE_ZERO));
}

// This thread's share of the totals or the draw.
DEVICE void visit_sorted(Row row, Stage stage, INOUT(Pass) pass, uint count) {
    if (pass.asks == DRAWS) {
        pass.leader = draw_ranked(stage.kept, draw_of(row, pass.inverse_total), count);
        return;
    }
    ROLLED for (uint i = thread_id(); i < count; i += WORKGROUP_SIZE) {
        uvec2 rank = ranked(i);
        if (wide_less(rank, pass.span.last)) break;
        if (wide_less(pass.span.first, rank)) continue;
        add_to_totals(pass.totals, stage, pass.asks, rank);
    }
}

// A collective: the place at which the stage's cut ends, or zeros. A cut by nearness looks no farther than `least_nearness`.
DEVICE uvec2 cut_sorted(Stage stage, Pass pass, uint least_nearness, uint count) {
    if (stage.cut.order != BY_NEARNESS) return place_of(stage, workgroup_scan_to_cut(stage, count));
    pass.selecting.range = places_of(stage, pass.span, least_nearness);
    bool again = true;
    ROLLED while (again) {
        begin_round(pass, stage);
        ROLLED for (uint i = thread_id(); i < count; i += WORKGROUP_SIZE) {
        uvec2 rank = ranked(i);
        if (wide_less(rank, pass.span.last)) break;
        if (wide_less(pass.span.first, rank)) continue;
        add_to_bins(pass, stage, false, rank, 1u);
    }
        end_round(pass, stage.cut);
        again = wide_less(pass.selecting.range.last, pass.selecting.range.first);
    }
    return pass.selecting.range.last;
}

// `steps` has a byte for each pass that was split: the place of its step in the record.
DEVICE uint split_of(uint steps, uint at) {
    uint split = NO_SPLIT;
    UNROLL for (uint i = 0u; i < MOST_SPLITS; i++) split = either((steps >> 8u * i & 0xffu) == at, i, split);
    return split;
}

// `long_pass` knows of a stage only its survivors and their total.
DEVICE bool can_split(Stage stage, uint asks) {
    return (asks & (ASK_CUT | ASK_NEAR | ASK_PROPOSED | ASK_PROTECTED)) == 0u && stage.centre == 0.0f;
}

// By one thread. It may ask for nothing.
DEVICE void request_pass(Stage stage, uint asks) {
    write_survivors(stage);
    scratch[scratch_at() + SUMMARY_ASKS] = asks;
    scratch[scratch_at() + SUMMARY_DEFERRED] = POSTPONED;
}

DEVICE uint part_quad(uint split, uint part) { return scratch_at() + parts_at + (split * parts + part) * PART_WORDS >> 2; }

// A pass that gathers has no parts. In their place are the number of ranks so far, and the key that these must reach.
DEVICE uint tally_word(uint split) { return part_quad(split, 0u) << 2; }

DEVICE uint gathered_pair(uint slot) { return (scratch_at() + gathered_at >> 1) + slot; }

// Thread i takes part i, as if it had visited those tokens.
DEVICE void load_parts(INOUT(Pass) pass, uint split) {
    if (thread_id() >= parts) return;
    uint at = part_quad(split, thread_id());
    uvec4 first = scratch_quads[at], second = scratch_quads[at + 1u], third = scratch_quads[at + 2u];
    pass.leader = winner_of(first.y, uvec2(first.z, first.w));
    pass.totals.count = first.x;
    pass.totals.mass = uvec2(second.x, second.y);
    pass.totals.depth = uvec2(second.z, second.w);
    pass.totals.squares = uvec2(third.x, third.y);
    pass.totals.ends = uvec2(third.z, third.w);
}

// They are all the tokens that reach `bound`.
struct Gathered { uint count; uint bound; };

// None, unless one of the `split_steps` gathered them and all found room.
DEVICE Gathered gathered_by(uint split_steps) {
    uint split = split_of(split_steps, GATHERING);
    uvec2 tally = split != NO_SPLIT ? scratch_pairs[tally_word(split) >> 1] : WIDE_MOST;
    Gathered gathered;
    gathered.count = tally.x;
    gathered.bound = either(tally.x <= most_gathered, tally.y, NO_BOUND);
    return gathered;
}

// Neighbouring ranks, and a bit for each that a span holds.
struct Handful { uvec2 rank[GATHERED_AT_ONCE]; uint members; };

DEVICE Handful read_handful(Gathered gathered, Span span, uint first) {
    Handful handful;
    handful.members = 0u;
    uvec4 quad0 = scratch_quads[gathered_pair(first + 0u) >> 1];
    handful.rank[0] = uvec2(quad0.x, quad0.y);
    handful.rank[1] = uvec2(quad0.z, quad0.w);
    uvec4 quad2 = scratch_quads[gathered_pair(first + 2u) >> 1];
    handful.rank[2] = uvec2(quad2.x, quad2.y);
    handful.rank[3] = uvec2(quad2.z, quad2.w);
    UNROLL for (uint i = 0u; i < GATHERED_AT_ONCE; i++) handful.members |= uint(holds(span, handful.rank[i])) << i;
    handful.members &= (1u << min(gathered.count - first, GATHERED_AT_ONCE)) - 1u;
    return handful;
}

DEVICE uvec2 first_member(Handful handful) {
    uvec2 rank = WIDE_ZERO;
    uint lowest = handful.members & 0u - handful.members;
    UNROLL for (uint i = 0u; i < GATHERED_AT_ONCE; i++) rank = either_wide(lowest == 1u << i, handful.rank[i], rank);
    return rank;
}

// This thread's share of the totals or the draw.
DEVICE void visit_gathered(Row row, Gathered gathered, Stage stage, INOUT(Pass) pass) {
    Draw draw = draw_of(row, pass.inverse_total);
    if (pass.asks == DRAWS) for (uint first = GATHERED_AT_ONCE * thread_id(); first < gathered.count; first += GATHERED_AT_ONCE * WORKGROUP_SIZE) {
        Handful handful = read_handful(gathered, pass.span, first);
        ROLLED for (; handful.members != 0u; handful.members &= handful.members - 1u) {
            uvec2 rank = first_member(handful);
            enter_draw(pass.leader, draw, rank, z_of(stage.kept, rank.y));
        }
    }
    else for (uint first = GATHERED_AT_ONCE * thread_id(); first < gathered.count; first += GATHERED_AT_ONCE * WORKGROUP_SIZE) {
        Handful handful = read_handful(gathered, pass.span, first);
        ROLLED for (; handful.members != 0u; handful.members &= handful.members - 1u) {
            uvec2 rank = first_member(handful);
            add_to_totals(pass.totals, stage, pass.asks, rank);
        }
    }
}

// What add_to_bins does for a count by score, such as top-k's, without its branches.
DEVICE void count_by_score(Gathered gathered, INOUT(Pass) pass) {
    uint most = 0u, least = ALL_BITS;
    ROLLED for (uint first = GATHERED_AT_ONCE * thread_id(); first < gathered.count; first += GATHERED_AT_ONCE * WORKGROUP_SIZE) {
        Handful handful = read_handful(gathered, pass.span, first);
        UNROLL for (uint i = 0u; i < GATHERED_AT_ONCE; i++) {
            uint key = handful.rank[i].y, member = handful.members & 1u << i;
            most = max(most, either_if_any(member, key, 0u));
            least = min(least, either_if_any(member, key, ALL_BITS));
            if (member != 0u) atomicAdd(histogram[pass.selecting.origin.x - key >> pass.selecting.shift], 1u);
        }
    }
    pass.binned.seen = span_of(uvec2(most, 0u), uvec2(least, 0u));
}

DEVICE void bin_gathered(Gathered gathered, Stage stage, INOUT(Pass) pass) {
    ROLLED for (uint first = GATHERED_AT_ONCE * thread_id(); first < gathered.count; first += GATHERED_AT_ONCE * WORKGROUP_SIZE) {
        Handful handful = read_handful(gathered, pass.span, first);
        ROLLED for (; handful.members != 0u; handful.members &= handful.members - 1u) {
            uvec2 rank = first_member(handful);
            add_to_bins(pass, stage, stage.cut.order == BY_RANK, rank, 1u);
        }
    }
}

// A collective: the place at which the stage's cut ends, or zeros if that is not among them.
DEVICE uvec2 cut_gathered(Gathered gathered, Stage stage, Pass pass) {
    pass.span.last = wide_max(pass.span.last, down_to(gathered.bound));
    pass.selecting.range = places_of(stage, pass.span, SIGN);
    bool again = true;
    ROLLED while (again) {
        begin_round(pass, stage);
        if (stage.cut.order == BY_SCORE && stage.cut.weight == ASK_COUNT) count_by_score(gathered, pass);
        else bin_gathered(gathered, stage, pass);
        end_round(pass, stage.cut);
        again = wide_less(pass.selecting.range.last, pass.selecting.range.first);
    }
    return pass.selecting.range.last;
}

// The `count` candidates are all the tokens that reach `bound`. `own_maximum` is of this thread's chunks.
struct Source { uint count; uint bound; uint best; uint own_maximum; Listing listing; Gathered gathered; uint split_steps; bool postponed; };

DEVICE bool covers(Source source, Span span) { return source.bound <= span.last.y; }

DEVICE ChunkWords maxima_of(Row row, Source source) {
    ChunkWords maxima = start_loading(scratch_at() + MAXIMA_AT, chunks + count_singles(row));
    maxima.most = source.own_maximum;
    return maxima;
}

// The key at which the span ends; or, unless `wanted` is 0, any higher one that so many chunks reach.
DEVICE uint bound_within(ChunkWords maxima, Stage stage, Span span, uint wanted) {
    uint bound = wanted != 0u ? bound_for_count(maxima, stage.kept.best, wanted) : LOWEST_KEY;
    return min(max(bound, span.last.y), stage.kept.best);
}

// Gathers the tokens down to that key. False if they are too many.
DEVICE bool gather_more(Row row, INOUT(Source) source, Stage stage, Span span, uint wanted, uint most_packs) {
    ChunkWords maxima = maxima_of(row, source);
    source.bound = bound_within(maxima, stage, span, wanted);
    source.count = gather_candidates(row, maxima, source.listing, source.best, source.bound, most_packs);
    return source.count != 0u;
}

// Every survivor that is at least this near is a candidate; 0 if no nearness promises that.
DEVICE uint gathered_nearness(Source source, Stage stage) {
    float z = z_of(stage.kept, source.bound);
    return covers(source, stage.kept.span) ? SIGN : either(z < stage.centre, nearness_of(z, stage.centre) + 1u, 0u);
}

// Gathers all the tokens of a pass; for a cut, more and more until it ends among them, and proposes that end. False if they are too many.
DEVICE bool gather_for(Row row, INOUT(Source) source, INOUT(Stage) stage, Pass pass, uint step, uint most_packs) {
    bool cuts = pass.asks == ASK_CUT, gathers = cuts ? source.count == 0u : !covers(source, pass.span);
    uint wanted = !cuts ? 0u : stage.cut.weight == ASK_COUNT ? chunks_for(stage.cut.target.x) : FIRST_GUESS;
    bool fits = true, again = cuts || gathers;
    ROLLED while (again) {
        if (gathers) fits = gather_more(row, source, stage, pass.span, wanted, most_packs);
        again = false;
        if (cuts && fits) {
            uint nearness = stage.cut.order == BY_NEARNESS ? gathered_nearness(source, stage) : SIGN;
            uvec2 place = WIDE_ZERO;
            if (nearness != 0u) place = cut_sorted(stage, pass, nearness, source.count);
            again = wide_equal(place, WIDE_ZERO) && !covers(source, pass.span);
            if (!again) propose(stage, step, place);
            wanted = max(either(gathers, GUESS_GROWTH * wanted, wanted), source.count + 1u);
            gathers = true;
        }
    }
    return fits;
}

// Leaves the row to the next launch, and before that this pass to `long_pass` if it is `long_one`.
DEVICE void postpone(INOUT(Source) source, Stage stage, uint asks, uint at, bool long_one) {
    source.postponed = true;
    source.split_steps |= either(long_one, at << 8u * splits_done, 0u);
    if (thread_id() == 0u) request_pass(stage, either(long_one, asks, 0u));
}

// Whether a pass takes its ranks from scratch and not from the candidates. A cut at a large count may have to request them first.
DEVICE bool takes_gathered(Source source, Stage stage, Pass pass) {
    if (GATHERED == 0 || covers(source, pass.span)) return false;
    bool counts = pass.asks == ASK_CUT && stage.cut.weight == ASK_COUNT && stage.cut.order != BY_NEARNESS;
    bool is_large = stage.cut.target.x > CAPACITY * 3u / 4u && stage.cut.target.x <= most_gathered;
    bool may_request = has_option(OPTION_SPLIT_FOLLOWS) && split_of(source.split_steps, GATHERING) == NO_SPLIT;
    return source.gathered.bound <= pass.span.last.y || (counts && is_large && (may_request || source.gathered.bound != NO_BOUND));
}

// Finds a cut among the gathered ranks. If there are none yet, `long_pass` is to gather them, down to a guess. False if the
// cut stays open.
DEVICE bool cut_or_request(Row row, INOUT(Source) source, INOUT(Stage) stage, Pass pass, uint step) {
    if (source.gathered.bound != NO_BOUND) {
        uvec2 place = cut_gathered(source.gathered, stage, pass);
        propose(stage, step, place);
        return !wide_equal(place, WIDE_ZERO) || source.gathered.bound <= pass.span.last.y;
    }
    uint bound = bound_within(maxima_of(row, source), stage, pass.span, chunks_holding(stage.cut.target.x) + SPARE_CHUNKS);
    if (thread_id() == 0u) scratch_pairs[tally_word(splits_done) >> 1] = uvec2(0u, bound);
    postpone(source, stage, ASK_CUT, GATHERING, true);
    return false;
}

DEVICE Winner answer(Row row, INOUT(Source) source, INOUT(Stage) stage, uint step, uint at) {
    Pass pass = begin_pass(stage, step, total_weight(stage.totals));
    uint split = split_of(source.split_steps, at);
    if (split != NO_SPLIT) {
        load_parts(pass, split);
    } else if (takes_gathered(source, stage, pass)) {
        if (pass.asks == ASK_CUT) {
            if (!cut_or_request(row, source, stage, pass, step)) stage.kept.best = 0u;
            return pass.leader;
        }
        visit_gathered(row, source.gathered, stage, pass);
    } else {
        bool may_split = has_option(OPTION_SPLIT_FOLLOWS) && can_split(stage, pass.asks);
        bool is_whole = may_split && pass.span.last.y == LOWEST_KEY;
        // The first of several launches gathers for no row, or the long passes of the others would wait for it.
        bool waits = has_option(OPTION_SPLIT_FOLLOWS) && splits_done == 0u;
        if (is_whole || waits || !gather_for(row, source, stage, pass, step, either(may_split, LONG_PASS, ALL_BITS))) {
            if (may_split || waits) postpone(source, stage, pass.asks, at, is_whole || !waits);
            stage.kept.best = 0u;
            return pass.leader;
        }
        if (pass.asks == ASK_CUT) return pass.leader;
        bool is_alone = source.count == 1u || wide_equal(pass.span.last, ranked(0u));
        if (pass.asks == DRAWS && pass.inverse_total == 0.0f && is_alone) return winner_of(1u, ranked(0u));
        visit_sorted(row, stage, pass, source.count);
    }
    end_pass(pass, stage);
    return pass.leader;
}

DEVICE void call_function(Row row, INOUT(Stage) stage, uint step) {
    switch (step & FUNCTION_BITS) {
    case 1u: temperature_set(row, stage); break;
    case 2u: temperature_from_entropy(row, stage); break;
    case 3u: keep_first(row, stage); break;
    case 4u: top_h_consider(row, stage); break;
    case 5u: top_h_weigh(row, stage); break;
    case 6u: top_h_measure(row, stage); break;
    case 7u: top_h_cut(row, stage); break;
    case 8u: top_h_stop_short(row, stage); break;
    case 9u: keep_measured(row, stage); break;
    case 10u: top_n_sigma_end(row, stage); break;
    case 11u: top_k_cut(row, stage); break;
    case 12u: top_p_cut(row, stage); break;
    case 13u: keep_enough(row, stage); break;
    case 14u: min_p_end(row, stage); break;
    case 15u: typical_p_cut(row, stage); break;
    case 16u: typical_p_keep_enough(row, stage); break;
    case 17u: epsilon_cutoff_end(row, stage); break;
    case 18u: eta_cutoff_end(row, stage); break;
    case 19u: xtc_toss(row, stage); break;
    case 20u: xtc_count_leaders(row, stage); break;
    case 21u: xtc_find_last_leader(row, stage); break;
    case 22u: xtc_drop_leaders(row, stage); break;
#if RARE_STAGES
    case 23u: xtc_count_protected(row, stage); break;
    case 24u: xtc_drop_unless_protected(row, stage); break;
    case 25u: note_spread(row, stage); break;
    case 26u: run_program(row, stage); break;
    case 27u: adaptive_p_attract(row, stage); break;
    case 28u: mirostat_end(row, stage); break;
#endif
    }
}

// A collective: runs the record's steps from `at` on. The last two take the survivors' total, if it is wanted, and draw.
DEVICE Winner run_steps(Row row, INOUT(Source) source, INOUT(Stage) stage, uint at) {
    Winner winner = no_winner();
    ROLLED for (uint step = 0u; step != DRAWS && stage.kept.best != 0u; at++) {
        step = at < SHARED_WORDS ? record[at] : state[row.block + at];
        stage.cut.order = NO_CUT;
        if (!stage.skipped && (step & FUNCTION_BITS) != 0u) call_function(row, stage, step);
        bool asks = (step & ASK_CUT) != 0u ? stage.cut.order != NO_CUT : (step & ~(FUNCTION_BITS | ENDS_STAGE)) != 0u;
        if (step == 16777728u) asks = wants_total();
        if (asks && !stage.skipped) winner = answer(row, source, stage, step, at);
        if ((step & ENDS_STAGE) != 0u) end_stage(stage);
    }
    return winner;
}

DEVICE void draw_row() {
    clear_histogram();
    Source source;
    source.listing = no_listing();
    Prepared prepared = await_prepared(false);
    Row row = prepared.row;
    if (has_option(OPTION_TWO_SHORTCUTS) && row_has(FLAG_RACES)) return;
    if (RARE_STAGES != 0 && !is_in_turn()) return;
    source.split_steps = splits_done != 0u ? summary(SUMMARY_SPLIT_STEPS) : 0u;
    if (splits_done != 0u && summary(SUMMARY_DEFERRED) != POSTPONED) return;
    source.count = 0u;
    source.bound = NO_BOUND;
    source.best = prepared.best;
    source.own_maximum = prepared.maxima.most;
    source.gathered = gathered_by(GATHERED != 0 ? source.split_steps : 0u);
    source.postponed = false;

    Stage stage = first_stage(everything_from(is_drawing(row) ? prepared.best : 0u));
    fetch_for_rare_stages(row, stage);
    Winner winner = run_steps(row, source, stage, STEPS_AT);
    if (thread_id() != 0u) return;
    if (!source.postponed) conclude_or_defer(prepared, stage, winner);
    scratch[scratch_at() + SUMMARY_SPLIT_STEPS] = source.split_steps;
}

DEVICE void run() {
    draw_row();
    outlast_the_race();
}

void main() {
    run();
    if (COUNTS_LOOPS != 0u) {
        // After 65,535 iterations in all, lavapipe silently ends every loop at its first.
        uint turns = 0u;
        for (uint left = gl_NumWorkGroups.z | 2u; left != 0u; left >>= 1) turns++;
        if (turns < 2u) loops_were_cut = 1u;
    }
}
