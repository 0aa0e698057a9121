#version 450
// Generated from templates/kernels/weigh_block.jinja by `python -m gpusample.codegen`. Do not edit.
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
layout(binding = 6) readonly buffer state_as_uint { uint state[]; };
layout(binding = 6) readonly buffer state_as_uvec4 { uvec4 state_quads[]; };
layout(binding = 7) buffer scratch_as_uint { uint scratch[]; };
layout(binding = 8) buffer to_the_host { uint loops_were_cut, always_one, next_is_demanded; };
layout(push_constant) uniform Scalars { uint vocab, vocab_start, positions, options, blocks_at, logits_at, logits_stride, unconditional_at, unconditional_stride, mask_at, mask_stride, tokens_at, tokens_stride, draft_probs_at, draft_probs_stride, turn, chunks, chunk_shift, most_singles, scratch_stride, raw_at, matches_at; };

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
#define STREAM_RESIDUAL 3u
#define STREAM_BLOCK 4u
#define OPTION_FLOAT16 1u
#define OPTION_BFLOAT16 2u
#define OPTION_MASK_WORDS 4u
#define OPTION_MASK_BYTES 8u
#define OPTION_WIDE_TOKENS 16u
#define OPTION_TREE 4194304u
#define OPTION_DEPTHS 33554432u
#define SUMMARY_TOKEN 3u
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
#define SUMMARY_DEPTH 20u
#define SUMMARY_GIVEN_TOKEN 23u
#define SUMMARY_GIVEN_P 25u
#define SUMMARY_GIVEN_Q 26u
#define SUMMARY_ENDING_TOKEN 27u
#define SUMMARY_ENDING_KEY 28u
#define FLAG_GUIDED 2u
#define FLAG_ROUNDED 4u
#define FLAG_COMPOUNDS 8u
#define FLAG_REPETITION_SEES_PROMPT 16u
#define FLAG_FREQUENCY_SEES_PROMPT 32u
#define FLAG_SEARCHES 64u
#define FLAG_ADAPTIVE_P 65536u
#define MAXIMA_AT 32u
#define MAX_DRAFT 64u
#define SHARED_WORDS 96u
#define row_prompt_length record[4u]
#define row_seed_low read_in_place(record[6u])
#define row_seed_high read_in_place(record[7u])
#define row_counted_list_at record[8u]
#define row_counted_bitmap_at record[9u]
#define row_counts_at record[10u]
#define row_count_bits record[11u]
#define row_stops_at record[13u]
#define row_allowed_at record[17u]
#define row_contexts_at record[24u]
#define row_history_at record[26u]
#define row_flags record[27u]
#define row_stop_count record[32u]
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
#define NO_TOKEN ALL_BITS
#define FORCED_KEY ALL_BITS  // as a summary's winner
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
#define LEAST_Q 1.0e-30f

shared uvec2 partials[2u * MOST_SUBGROUPS];
shared uint record[SHARED_WORDS];
shared uint chunk_list[CAPACITY];
shared uint claims[2];  // of chunk_list, and of candidates
shared uint leading_values[2u * MOST_SUBGROUPS];

DEVICE uvec2 either_wide(bool first, uvec2 a, uvec2 b) { return uvec2(either(first, a.x, b.x), either(first, a.y, b.y)); }

DEVICE uvec2 wide_max(uvec2 a, uvec2 b) { return wide_less(a, b) ? b : a; }

DEVICE uvec2 wide_min(uvec2 a, uvec2 b) { return wide_less(a, b) ? a : b; }

DEVICE uvec2 wide_not(uvec2 a) { return uvec2(~a.x, ~a.y); }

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

// A collective, which returns the block.
DEVICE uint open_record() {
    uint block = find_block();
    share_record(own_record_word(block));
    barrier();
    return block;
}

// Only after await_previous.
DEVICE uvec4 progress_of(uint block) { return state_quads[(block >> 2) + unforeseen_zero()]; }

// With the drafts before this position counted in.
DEVICE uint history_length(Row row) { return row.stored + draft_depth(); }

DEVICE uint position_of(Row row) { return history_length(row) - row_prompt_length; }

DEVICE bool is_too_early_to_stop(Row row) { return RULES != 0 && position_of(row) < row_min_tokens; }

// A collective, which awaits the previous kernel.
DEVICE Row open_row() {
    uint block = open_record();
    await_previous();
    Row row = row_at(block, progress_of(block));
    row.holds_stops = is_too_early_to_stop(row);
    return row;
}

DEVICE Dice dice_of(Row row, uint stream) {
    Dice dice;
    dice.seed = uvec2(row_seed_low, row_seed_high);
    dice.position = position_of(row);
    dice.stream = stream;
    return dice;
}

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

// (column + 1, count in the window, count among accepted tokens, bias). Unless `searching`, it is `entry` as given.
DEVICE uvec4 find_entry(Row row, uint column, uvec4 entry, bool searching) {
    ROLLED for (uint slot = home_slot(column, max(row_count_bits, 1u)); searching; slot = next_slot(slot, row_count_bits)) {
        entry = state_quads[entry_word(row, slot) >> 2];
        searching = entry.x != 0u && entry.x != column + 1u;
    }
    return entry;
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

// Those that the row's token was drawn from.
DEVICE Survivors summarised_survivors() {
    Survivors kept = everything_from(summary(SUMMARY_BEST));
    kept.span.first = uvec2(summary(SUMMARY_FIRST_ID), summary(SUMMARY_FIRST_KEY));
    kept.span.last = uvec2(summary(SUMMARY_LAST_ID), summary(SUMMARY_LAST_KEY));
    kept.scale = uintBitsToFloat(summary(SUMMARY_SCALE));
#if RARE_STAGES
    if (row_has(FLAG_ADAPTIVE_P)) {
        kept.inverse_total = uintBitsToFloat(summary(SUMMARY_INVERSE_TOTAL));
        kept.target = uintBitsToFloat(summary(SUMMARY_TARGET));
        kept.offset = uintBitsToFloat(summary(SUMMARY_OFFSET));
    }
#endif
    return kept;
}

DEVICE float summarised_total() { return uintBitsToFloat(summary(SUMMARY_TOTAL)); }

// The survivors that could have been drawn: beside an infinite score, no finite one can.
DEVICE Span drawable(Survivors kept) {
    return span_of(first_rank(kept), kept.best == INFINITE_KEY ? wide_max(kept.span.last, down_to(INFINITE_KEY)) : kept.span.last);
}

// Otherwise the row has no token, or a certain one: forced, or stopped on.
DEVICE bool drew_from_logits() { return summary(SUMMARY_WINNER_KEY) - 1u < FORCED_KEY - 1u; }

// A collective, which awaits the previous kernel. The row gets the scores that its draw saw.
DEVICE Row open_drawn_row() {
    Row row = open_row();
    release_next();
    row.holds_stops = summary(SUMMARY_HOLDS_STOPS) != 0u;
    return row;
}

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

// Without the largest, so that the loads of two arrays can overlap.
DEVICE ChunkWords start_loading(uint array, uint count) {
    ChunkWords words;
    words.array = array;
    words.count = count;
    words.first = load_lot(array, count, thread_id());
    words.most = ALL_BITS;
    return words;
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

DEVICE uint pack_count() { return (vocab + PACK - 1u) / PACK; }

// Widens a sweep to the whole row, unless the list covers the span.
DEVICE Sweep covering(Sweep sweep, Listing listing, Span span) {
    if (listing.bound <= span.last.y) return sweep;
    sweep.listed = sweep.has_singles = false;
    sweep.end = pack_count();
    if (span.first.y == span.last.y) {  // ties lie in the order of their columns
        sweep.begin = ~span.first.x / PACK;
        sweep.end = min(sweep.end, ~span.last.x / PACK + 1u);
    }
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

// A bit for each token that the span holds.
DEVICE uint members_of(Pack pack, Span span) {
    uint members = members_between(pack, span.first.y, span.last.y);
    // Unless the span takes the whole pack's ties at both ends, each token's rank decides.
    bool from_start = ~span.first.x <= pack.column, to_end = ~span.last.x >= pack.column + PACK;
    ROLLED for (uint left = either(from_start && to_end, 0u, members); left != 0u; left &= left - 1u)
        members ^= uint(!holds(span, rank_in(pack, lowest_bit(left)))) << lowest_bit(left);
    return members;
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

DEVICE float drafted_probability(uint column) {
    uint drafter_row = group_y() * (positions - 1u) + draft_index();
    return max(sanitize(draft_probs[draft_probs_at + drafter_row * draft_probs_stride + column]), 0.0f);
}

DEVICE uint perturbed(float z, float noise) { return ordered(saturate(add(z, noise))); }

// `maxima` is where the chunks' best keys lie. Down to the key `too_many`, more chunks reach than can be listed.
// Scratch holds the tokens of `gathered`.
struct Source { bool raw; uint maxima; uint chunk_count; uint too_many; Listing listing; Span gathered; uint gathered_count; };

DEVICE Source source_of(bool raw, uint chunk_count, Listing listing) {
    Source source;
    source.raw = raw;
    source.maxima = scratch_at() + (raw ? raw_at : MAXIMA_AT);
    source.chunk_count = chunk_count;
    source.too_many = source.gathered_count = 0u;
    source.gathered = no_ranks();
    source.listing = listing;
    return source;
}

// For a row whose scores are no longer those that prepare saw.
DEVICE void ignore_maxima(INOUT(Source) source) { source.too_many = ALL_BITS; }

// The scores that the row's draw saw.
DEVICE Source drawn_source(Row row, Listing listing) {
    Source source = source_of(false, chunks + count_singles(row), listing);
    if (row.holds_stops != is_too_early_to_stop(row)) ignore_maxima(source);
    return source;
}

// A collective.
DEVICE Sweep plan_sweep(INOUT(Source) source, Span span) {
    if (span.last.y != source.listing.bound && span.last.y > source.too_many) {
        list_chunks(source.listing, start_loading(source.maxima, source.chunk_count), span.last.y);
        if (source.listing.bound == NO_BOUND) source.too_many = span.last.y;
    }
    return covering(sweep_of_list(source.listing, source.maxima, source.chunk_count, source.raw), source.listing, span);
}

// The weight that the drafts before this position leave, or -1 if they end before it.
DEVICE float block_weight() {
    float weight = 1.0f;
    bool reached = true;
    ROLLED for (uint position = 0u; position < draft_index() && reached; position++) {
        reached = summary_at(position, SUMMARY_GIVEN_TOKEN) != NO_TOKEN;
        float share = saturate(mul(weight, uintBitsToFloat(summary_at(position, SUMMARY_GIVEN_P))));
        float q = max(uintBitsToFloat(summary_at(position, SUMMARY_GIVEN_Q)), LEAST_Q);
        weight = share >= q ? 1.0f : min(saturate(mul(share, reciprocal(q))), 1.0f);
    }
    return reached ? weight : -1.0f;
}

DEVICE float excess_of(float weight, float p, uint column) { return max(saturate(sub(saturate(mul(weight, p)), drafted_probability(column))), 0.0f); }

// A collective: returns the mass by which the weighted target exceeds the drafter, and draws from that excess.
DEVICE uvec2 draw_excess(Row row, Listing listing, float weight, INOUT(Winner) leader) {
    Survivors kept = summarised_survivors();
    Source source = drawn_source(row, listing);
    Span span = drawable(kept);
    Sweep packs = plan_sweep(source, span);
    Dice dice = dice_of(row, STREAM_RESIDUAL);
    float inverse_total = reciprocal(summarised_total());
    uvec2 mass = WIDE_ZERO;
    ROLLED for (uint item = packs.begin + thread_id(); item < packs.end; item += WORKGROUP_SIZE) {
        Pack pack = read_pack(row, packs, item);
        ROLLED for (uint members = members_of(pack, span); members != 0u; members &= members - 1u) {
            uvec2 rank = rank_in(pack, lowest_bit(members));
            float excess = excess_of(weight, probability_of(z_of(kept, rank.y), inverse_total), ~rank.x);
            mass = wide_add(mass, to_fixed(excess));
            if (excess > 0.0f)
                leader = better_of(leader, winner_of(perturbed(exact_log(excess), gumbel(noise_bits(dice, vocab_start + ~rank.x))), rank));
        }
    }
    leader = workgroup_winner(leader);
    return workgroup_sum(mass);
}

DEVICE void run() {
    Listing listing = no_listing();
    Row row = open_drawn_row();
    // A coin is keyed by the block's start. Those past the row's end were looked at, so the next block must not meet them.
    Dice dice = dice_of(row, STREAM_BLOCK);
    dice.position -= draft_index();
    float weight = block_weight(), chance = to_uniform(noise_bits(dice, draft_index()));
    uint token = summary(SUMMARY_TOKEN), key = summary(SUMMARY_WINNER_KEY);
    bool ends = chance <= weight;
    if (weight > 0.0f && summary(SUMMARY_GIVEN_TOKEN) != NO_TOKEN) {
        Winner winner = no_winner();
        float excess = from_fixed(drew_from_logits() ? draw_excess(row, listing, weight, winner) : to_fixed(excess_of(weight, 1.0f, token - vocab_start)));
        ends = saturate(mul(chance, add(excess, sub(1.0f, weight)))) <= excess;
        if (winner.value != 0u) {
            token = vocab_start + ~winner.rank.x;
            key = winner.rank.y;
        }
    }
    if (thread_id() != 0u) return;
    scratch[scratch_at() + SUMMARY_ENDING_TOKEN] = token;
    scratch[scratch_at() + SUMMARY_ENDING_KEY] = either(ends, max(key, LOWEST_KEY), 0u);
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
