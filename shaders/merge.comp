#version 450
// Generated from templates/kernels/merge.jinja by `python -m gpusample.codegen`. Do not edit.
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_EXT_control_flow_attributes : require

layout(constant_id = 0) const uint WORKGROUP_SIZE = 256u;
layout(constant_id = 1) const uint CAPACITY = 256u;
layout(constant_id = 2) const uint DTYPE = 0u;
layout(constant_id = 3) const uint FULL = 0u;
layout(constant_id = 4) const uint RACE = 0u;
layout(constant_id = 5) const uint ABSENT = 0u;
layout(constant_id = 6) const uint RESIDENT_GROUPS = 0u;
layout(constant_id = 7) const uint COUNTS_LOOPS = 0u;
layout(local_size_x_id = 0) in;

layout(binding = 0) readonly buffer logits_by_word { uint logits[]; };
layout(binding = 0) readonly buffer logits_by_quad { uvec4 logits_quads[]; };
layout(binding = 1) readonly buffer unconditional_by_word { uint unconditional[]; };
layout(binding = 1) readonly buffer unconditional_by_quad { uvec4 unconditional_quads[]; };
layout(binding = 2) readonly buffer mask_by_word { uint mask[]; };
layout(binding = 2) readonly buffer mask_by_quad { uvec4 mask_quads[]; };
layout(binding = 3) readonly buffer tokens_by_word { uint tokens[]; };
layout(binding = 3) readonly buffer tokens_by_quad { uvec4 tokens_quads[]; };
layout(binding = 4) readonly buffer draft_probs_by_word { uint draft_probs[]; };
layout(binding = 4) readonly buffer draft_probs_by_quad { uvec4 draft_probs_quads[]; };
layout(binding = 5) readonly buffer blocks_by_word { uint blocks[]; };
layout(binding = 5) readonly buffer blocks_by_quad { uvec4 blocks_quads[]; };
layout(binding = 6) buffer state_by_word { uint state[]; };
layout(binding = 6) buffer state_by_quad { uvec4 state_quads[]; };
layout(binding = 7) buffer scratch_by_word { uint scratch[]; };
layout(binding = 7) buffer scratch_by_quad { uvec4 scratch_quads[]; };
layout(binding = 7) buffer scratch_by_pair { uvec2 scratch_pairs[]; };
layout(binding = 8) buffer results_by_word { uint results[]; };
layout(binding = 8) buffer results_by_quad { uvec4 results_quads[]; };
layout(binding = 9) buffer expanded_by_word { uint expanded[]; };
layout(binding = 9) buffer expanded_by_quad { uvec4 expanded_quads[]; };
layout(binding = 10) buffer loop_report { uint loops_were_cut; };
layout(push_constant) uniform Scalars {
    uint vocab, vocab_start, positions, options, action, blocks_at, logits_at, logits_stride, unconditional_at, unconditional_stride, mask_at, mask_stride, tokens_at, tokens_stride, tokens_width, draft_probs_at, draft_probs_stride, first_row, status_at, counts_at, logprobs_at, top_n, chunks, chunk_shift, most_loose, scratch_stride, nans_at, raw_at, marks_at, sorted_at, merged_at, run_length;
};

#define DEVICE
#define SHARED shared
#define INOUT(type) inout type
#define UNROLL [[unroll]]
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
void mirror_word(uint at, uint value) {}

// What cuda.jinja needs for speed, and explains.
uint unforeseen_zero() { return 0u; }
uint either(bool first, uint a, uint b) { return mix(b, a, first); }
uint either_if_any(uint bits, uint a, uint b) { return mix(b, a, bits != 0u); }
uvec4 streamed(uvec4 quad) { return quad; }
uvec2 scratch_pair(uint at) { return scratch_pairs[at]; }
uint scratch_if(bool wanted, uint at, uint offset) { return either(wanted, scratch[either(wanted, at + offset, 0u)], 0u); }
void start_afresh() {}

uint logits_half(uint at) { return logits[at >> 1] >> (at & 1u) * 16u & 0xffffu; }
uint unconditional_half(uint at) { return unconditional[at >> 1] >> (at & 1u) * 16u & 0xffffu; }
uint mask_byte(uint at) { return mask[at >> 2] >> (at & 3u) * 8u & 0xffu; }

uint bit_length(uint value) { return uint(findMSB(value) + 1); }
uint bit_count(uint value) { return uint(bitCount(value)); }
uint lowest_bit(uint value) { return uint(findLSB(value)); }

// By hand, since unpackHalf2x16 may flush subnormals and lose NaN.
uint widen_half(uint bits) {
    uint magnitude = bits & 0x7fffu;
    uint wide = (magnitude << 13) + (magnitude >= 0x7c00u ? 0x70000000u : 0x38000000u);
    if (magnitude < 0x400u) wide = floatBitsToUint(float(magnitude) * uintBitsToFloat(0x33800000u));
    return wide | (bits & 0x8000u) << 16;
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
// Arithmetic that gives the same bits everywhere. It mirrors gpusample/reference/exact.py.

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

// Keys order as their scores do. A banned token's is 0.
#define LOWEST_KEY 1u
#define INFINITE_KEY (floatBitsToUint(HUGE) | SIGN)
DEVICE uint ordered(float value) {
    uint bits = floatBitsToUint(value);
    return bits ^ (uint(int(bits) >> 31) | SIGN);
}
DEVICE uint key_of(uint bits) {
    float score = sanitize(bits);
    return score == -HUGE ? 0u : ordered(score);
}
DEVICE float score_of(uint key) { return uintBitsToFloat(key ^ (uint(int(~key) >> 31) | SIGN)); }
DEVICE float score_or_least(uint key) { return score_of(max(key, ordered(-HUGE))); }  // for a key that may be 0

// A logit's order is ordered() of it as it stands, so that a range of keys is a range of orders. NaN is in none.
#define ORDER_OF_ZEROS (SIGN - SMALLEST_BITS)  // the subnormals begin here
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

DEVICE float exact_exp2(float power) {
    power = min(max(power, -125.0f), 125.0f);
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
DEVICE float exact_exp(float z) { return either_float(z < -86.0f, 0.0f, exact_exp2(mul(z, LOG2_E))); }

// For z <= 0. Less precise and never 0, but cheap enough for every token of a row.
DEVICE float short_exp(float z) {
    float power = max(mul(z, LOG2_E), -125.0f);
    float shifted = add(power, 12582912.0f);  // its low bits are the nearest integer
    float x = sub(power, sub(shifted, 12582912.0f));
    float total = 9.582853e-03f;
    total = add(mul(total, x), 5.5906426e-02f);
    total = add(mul(total, x), 2.4024099e-01f);
    total = add(mul(total, x), 6.931242e-01f);
    total = add(mul(total, x), 1.0e+00f);

    return uintBitsToFloat(floatBitsToUint(total) + (floatBitsToUint(shifted) << 23));
}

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
// Philox4x32-10, and the uniforms and Gumbel noise made from it. It mirrors gpusample/reference/noise.py.

#define STREAM_DRAW 0u
#define STREAM_XTC 1u
#define STREAM_ACCEPT 2u
#define STREAM_RESIDUAL 3u
#define LEAST_NOISE -3.9f
#define MOST_NOISE 45.2f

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

DEVICE uint word_of(uvec4 quad, uint i) { return i < 2u ? (i == 0u ? quad.x : quad.y) : (i == 2u ? quad.z : quad.w); }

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

DEVICE uvec2 noise_bits(Dice dice, uint token) {
    return uvec2(pick_word(roll(dice, token >> 2, 1u), token), pick_word(roll(dice, token >> 2, 0u), token));
}

struct HighWords { uint word[PACK + 4u]; };

// The high words of a pack's tokens.
DEVICE HighWords high_words(Dice dice, uint first_token) {
    HighWords high;
    uint skew = first_token & 3u;
    UNROLL for (uint i = 0u; i < 3u; i++) {
        uvec4 quad = uvec4(0u, 0u, 0u, 0u);
        if (i < 2u || skew != 0u) quad = roll(dice, (first_token >> 2) + i, 0u);
        UNROLL for (uint j = 0u; j < 4u; j++) high.word[4u * i + j] = word_of(quad, j);
    }
    if (skew != 0u) {
        UNROLL for (uint i = 0u; i < PACK; i++)
            high.word[i] = skew == 1u ? high.word[i + 1u] : skew == 2u ? high.word[i + 2u] : high.word[i + 3u];
    }
    return high;
}
// Collectives. Every thread of a team, the workgroup or one subgroup, calls one and gets its result. A
// workgroup's holds one barrier: calls alternate between two halves of `partials`, so none needs a second.

SHARED uvec2 partials[2u * MOST_SUBGROUPS];
uint partials_at;

DEVICE void open_workgroup() { partials_at = 0u; }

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
DEVICE uvec2 add_floats(uvec2 a, uvec2 b) {
    return floats(uintBitsToFloat(a.x) + uintBitsToFloat(b.x), uintBitsToFloat(a.y) + uintBitsToFloat(b.y));
}
DEVICE uvec2 subgroup_sum_floats(uvec2 pair) {
    return floats(lanes_sum(uintBitsToFloat(pair.x)), lanes_sum(uintBitsToFloat(pair.y)));
}

DEVICE uvec2 workgroup_sum(uvec2 value) {
    partials_at ^= MOST_SUBGROUPS;
    value = subgroup_sum(value);
    if (lane_id() == 0u) partials[partials_at + subgroup_id()] = value;
    barrier();
    value = lane_id() < subgroup_count() ? partials[partials_at + lane_id()] : WIDE_ZERO;
    if (subgroup_count() > subgroup_width()) {
        [[dont_unroll]] for (uint i = lane_id() + subgroup_width(); i < subgroup_count(); i += subgroup_width())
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
        [[dont_unroll]] for (uint i = lane_id() + subgroup_width(); i < subgroup_count(); i += subgroup_width())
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
        [[dont_unroll]] for (uint i = lane_id() + subgroup_width(); i < subgroup_count(); i += subgroup_width())
            value = max_each(value, partials[partials_at + i]);
    }
    return subgroup_max_each(value);
}

DEVICE uvec2 workgroup_sum_floats(uvec2 value) {
    partials_at ^= MOST_SUBGROUPS;
    value = subgroup_sum_floats(value);
    if (lane_id() == 0u) partials[partials_at + subgroup_id()] = value;
    barrier();
    value = lane_id() < subgroup_count() ? partials[partials_at + lane_id()] : WIDE_ZERO;
    if (subgroup_count() > subgroup_width()) {
        [[dont_unroll]] for (uint i = lane_id() + subgroup_width(); i < subgroup_count(); i += subgroup_width())
            value = add_floats(value, partials[partials_at + i]);
    }
    return subgroup_sum_floats(value);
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
        [[dont_unroll]] for (uint i = lane_id() + subgroup_width(); i < subgroup_count(); i += subgroup_width()) {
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
        [[dont_unroll]] for (uint i = lane_id() + subgroup_width(); i < subgroup_id(); i += subgroup_width())
            earlier += partials[partials_at + i].x;
    }
    return lanes_sum(earlier) + through - count;
}
// The row that a workgroup serves: grid y is the sequence, and z the position among its drafts.

#define OPTION_FLOAT16 1u
#define OPTION_BFLOAT16 2u
#define OPTION_RACE 4u
#define OPTION_MASK_WORDS 8u
#define OPTION_MASK_BYTES 16u
#define OPTION_WIDE_TOKENS 32u
#define OPTION_DRAFT_PROBS 64u
#define OPTION_PUBLISH 128u
#define OPTION_PUSH 256u
#define OPTION_MEASURED 512u
#define OPTION_SORTED 1024u
#define OPTION_SUMMARY 2048u
#define OPTION_LOGPROBS 4096u
#define OPTION_SCOUTED 8192u
#define OPTION_SCORES 16384u
#define OPTION_CLEAR 32768u
#define OPTION_SEARCH 65536u
#define OPTION_RESCORED 131072u
#define OPTION_PACK_MAXIMA 262144u
#define SUMMARY_TOKEN 0u
#define SUMMARY_STATUS 1u
#define SUMMARY_PASSED 2u
#define SUMMARY_HOLDING 3u
#define SUMMARY_LOOSE 4u
#define SUMMARY_WINNER_KEY 5u
#define SUMMARY_BEST 6u
#define SUMMARY_SCALE 7u
#define SUMMARY_TOTAL 8u
#define SUMMARY_FIRST_ID 9u
#define SUMMARY_FIRST_KEY 10u
#define SUMMARY_LAST_ID 11u
#define SUMMARY_LAST_KEY 12u
#define FLAG_LIVE 1u
#define FLAG_GUIDED 2u
#define FLAG_ROUNDED 4u
#define FLAG_COMPOUNDS 8u
#define FLAG_REPETITION_SEES_PROMPT 16u
#define FLAG_FREQUENCY_SEES_PROMPT 32u
#define FLAG_SEARCHES 64u
#define FLAG_RACES 128u
#define FLAG_NUCLEUS 256u
#define FLAG_BOUNDED 512u
#define FLAG_MIN_P_BOUNDS 1024u
#define FLAG_MIN_P_AFTER_TEMPERATURE 2048u
#define FLAG_RAW_LOGPROBS 4096u
#define FLAG_PROCESSED_LOGPROBS 8192u
#define STATUS_OK 0u
#define STATUS_EMPTY 1u
#define STATUS_NAN 2u
#define STATUS_STOP 4u
#define STATUS_FULL 8u
#define MAXIMA_AT 32u
#define PREPARE_WORKGROUP 128u
#define RECORD_WORDS 96u
#define CHAIN_AT 64u
#define HASH_MULTIPLIER 2654435761u
#define FIELD_LENGTH 0u
#define row_length progress.x
#define FIELD_STOPPED 1u
#define row_stopped progress.y
#define FIELD_REWOUND 2u
#define row_rewound progress.z
#define FIELD_TALLIED 3u
#define row_tallied progress.w
#define row_prompt_length record[veil + 4u]
#define row_capacity record[veil + 5u]
#define row_seed_low record[veil + 6u]
#define row_seed_high record[veil + 7u]
#define row_flags record[veil + 8u]
#define row_logprobs record[veil + 9u]
#define row_first_count record[veil + 10u]
#define row_usual_stages record[veil + 11u]
#define row_stops_at record[veil + 12u]
#define row_stop_count record[veil + 13u]
#define row_breakers_at record[veil + 14u]
#define row_breaker_count record[veil + 15u]
#define row_words_at record[veil + 16u]
#define row_word_count record[veil + 17u]
#define row_allowed_at record[veil + 18u]
#define row_touched_at record[veil + 19u]
#define row_tally_at record[veil + 20u]
#define row_tally_bits record[veil + 21u]
#define row_fixed_entries record[veil + 22u]
#define row_roster_at record[veil + 23u]
#define row_history_at record[veil + 24u]
#define row_mass_scale uintBitsToFloat(record[veil + 25u])
#define row_guidance uintBitsToFloat(record[veil + 26u])
#define row_repetition uintBitsToFloat(record[veil + 27u])
#define row_inverse_repetition uintBitsToFloat(record[veil + 28u])
#define row_log2_repetition uintBitsToFloat(record[veil + 29u])
#define row_frequency uintBitsToFloat(record[veil + 30u])
#define row_presence uintBitsToFloat(record[veil + 31u])
#define row_penalty_window record[veil + 32u]
#define row_dry_multiplier uintBitsToFloat(record[veil + 33u])
#define row_log2_dry_base uintBitsToFloat(record[veil + 34u])
#define row_dry_allowed record[veil + 35u]
#define row_dry_window record[veil + 36u]
#define row_ngram record[veil + 37u]
#define row_min_tokens record[veil + 38u]
#define row_scale uintBitsToFloat(record[veil + 39u])
#define row_temperature uintBitsToFloat(record[veil + 40u])
#define row_dynatemp_low uintBitsToFloat(record[veil + 41u])
#define row_dynatemp_span uintBitsToFloat(record[veil + 42u])
#define row_dynatemp_exponent uintBitsToFloat(record[veil + 43u])
#define row_sigmas uintBitsToFloat(record[veil + 44u])
#define row_top_k record[veil + 45u]
#define row_top_p record[veil + 46u]
#define row_log_min_p uintBitsToFloat(record[veil + 47u])
#define row_typical_p record[veil + 48u]
#define row_epsilon uintBitsToFloat(record[veil + 49u])
#define row_eta uintBitsToFloat(record[veil + 50u])
#define row_sqrt_eta uintBitsToFloat(record[veil + 51u])
#define row_xtc_probability uintBitsToFloat(record[veil + 52u])
#define row_xtc_threshold uintBitsToFloat(record[veil + 53u])
#define row_min_keep record[veil + 54u]
#define NO_TOKEN ALL_BITS

SHARED uint record[RECORD_WORDS];
uint block;  // where the sequence begins in `state`
// Always 0. A loop with many rare branches sets it from its own data, so that the compiler does not
// compute every branch's operands ahead of the loop.
uint veil;
bool holding;  // min_tokens bans the stop tokens
uvec4 progress;  // the fields that kernels change

DEVICE bool has_option(uint bits) { return (options & (bits & ~ABSENT)) != 0u; }
DEVICE bool row_has(uint flags) { return (row_flags & flags) != 0u; }
DEVICE uint draft_index() { return group_z(); }
DEVICE uint logit_row() { return group_y() * positions + group_z(); }
DEVICE uint scratch_at() { return logit_row() * scratch_stride; }

// Sorted rows lie in scratch, two ranks to a quad.
DEVICE uvec2 stored_rank(uint run_at, uint i) { return scratch_pair((scratch_at() + run_at >> 1) + i); }

// Where each tile's mass lies, in a row's scratch, once the row is sorted.
DEVICE uint tile_masses_at() { return MAXIMA_AT + chunks; }

// A quad for each chunk: the best key of each of its packs.
DEVICE bool has_pack_maxima() { return FULL == 0u && has_option(OPTION_PACK_MAXIMA); }
DEVICE uint pack_maxima_quad(uint chunk) { return (scratch_at() + MAXIMA_AT + chunks >> 2) + chunk; }

// Returns this thread's word of the record. Only the host writes it, so this need not await the previous kernel.
DEVICE uint find_row() {
    veil = 0u;
    block = blocks[blocks_at + group_y()];
    return state[block + min(thread_id(), RECORD_WORDS - 1u)];
}

// Needs a barrier after it, before any use of the row_ fields.
DEVICE void share_record(uint word) {
    if (thread_id() < RECORD_WORDS) record[thread_id()] = word;
}

DEVICE void open_row() {
    share_record(find_row());
    barrier();
}

DEVICE void await_progress() {
    await_previous();
    progress = state_quads[(block >> 2) + unforeseen_zero()];
}

DEVICE uint history_length() { return row_length + draft_index(); }
DEVICE uint row_position() { return history_length() - row_prompt_length; }

DEVICE Dice row_dice(uint stream) {
    Dice dice;
    dice.seed = uvec2(row_seed_low, row_seed_high);
    dice.position = row_position();
    dice.stream = stream;
    return dice;
}
DEVICE float coin(uint stream) { return to_uniform(noise_bits(row_dice(stream), 0u)); }

// Entry i of the row's `tokens`, as a signed wide.
DEVICE uvec2 given_integer(uint i) {
    uint at = tokens_at + group_y() * tokens_stride + i;
    if (has_option(OPTION_WIDE_TOKENS)) return uvec2(tokens[2u * at], tokens[2u * at + 1u]);
    return uvec2(tokens[at], uint(int(tokens[at]) >> 31));
}
DEVICE uint given_token(uint i) {
    uvec2 given = given_integer(i);
    return given.y == 0u && given.x < SIGN ? given.x : NO_TOKEN;
}

// Whether a sorted list in the block holds a token.
DEVICE bool is_listed(uint token, uint list_at, uint count) {
    bool listed = false;
    [[dont_unroll]] for (uint low = 0u, high = count; low < high && !listed;) {
        uint middle = (low + high) >> 1, member = state[block + list_at + middle];
        listed = member == token;
        if (member < token) low = middle + 1u; else high = middle;
    }
    return listed;
}
DEVICE bool is_stop(uint token) { return is_listed(token, row_stops_at, row_stop_count); }
// The tokens still in the running: an interval of ranks, and a scale. It mirrors
// gpusample/reference/survivors.py.

struct Span { uvec2 first; uvec2 last; };

Span kept;
uint best_key;  // the first survivor's
float scale;
float temperature;  // 1 / scale

DEVICE Span span_of(uvec2 first, uvec2 last) {
    Span span;
    span.first = first;
    span.last = last;
    return span;
}
DEVICE bool holds(Span span, uvec2 rank) {
    bool behind = wide_less(rank, span.last), ahead = wide_less(span.first, rank);
    return !(behind || ahead);
}

// The last rank that has this key.
DEVICE uvec2 down_to(uint key) { return uvec2(0u, key); }
DEVICE uvec2 just_ahead_of(uvec2 rank) { return wide_add(rank, uvec2(1u, 0u)); }

DEVICE void keep_everything(uint best) {
    kept = span_of(WIDE_MOST, down_to(LOWEST_KEY));
    best_key = best;
    scale = 1.0f;
    temperature = 1.0f;
}

DEVICE float z_of(uint key) {
    float z = saturate(mul(saturate(sub(score_of(key), score_of(best_key))), scale));
    return either_float(best_key == INFINITE_KEY && key != INFINITE_KEY, -HUGE, z);
}
DEVICE uvec2 mass_of(uint key) { return to_fixed(exact_exp(z_of(key))); }
DEVICE float probability_of(uint key, float inverse_total) { return saturate(mul(exact_exp(z_of(key)), inverse_total)); }

// The lowest key with score - best >= gap, for a gap <= 0.
DEVICE uint key_within(float gap) {
    if (best_key == INFINITE_KEY) return INFINITE_KEY;
    float threshold = saturate(add(score_of(best_key), gap));
    return ordered(threshold) + uint(saturate(sub(threshold, score_of(best_key))) < gap);
}

// The lowest key with at least this z.
DEVICE uint key_above(float z) {
    if (z == -HUGE) return LOWEST_KEY;
    return z > 0.0f ? best_key + 1u : key_within(saturate(mul(z, temperature)));
}

// What finish left for this row.
DEVICE uint summary(uint field) { return scratch[scratch_at() + field]; }

DEVICE void resume_survivors() {
    kept.first = uvec2(summary(SUMMARY_FIRST_ID), summary(SUMMARY_FIRST_KEY));
    kept.last = uvec2(summary(SUMMARY_LAST_ID), summary(SUMMARY_LAST_KEY));
    best_key = summary(SUMMARY_BEST);
    scale = uintBitsToFloat(summary(SUMMARY_SCALE));
    holding = summary(SUMMARY_HOLDING) != 0u;
}
// A tile of CAPACITY ranks in shared memory, eight to a thread, and a bitonic network that sorts it.

SHARED uvec2 tile[CAPACITY];

// Spreads the network's strides over the banks. It distributes over ^.
DEVICE uint tile_slot(uint i) { return i ^ (i >> 3 & 15u); }

// Puts the rank that comes first in `a`, unless `reversal` has a bit set.
DEVICE void order_pair(INOUT(uvec2) a, INOUT(uvec2) b, uint reversal) {
    bool swapped = wide_less(a, b) == (reversal == 0u);
    uvec2 other = either_wide(swapped, a, b);
    a = either_wide(swapped, b, a);
    b = other;
}

// Three of the network's stages, or the `stages` lowest of them, on ranks that lie 1 << low apart.
DEVICE void bitonic_round(uint run, uint low, uint stages) {
    uint first = (thread_id() >> low << low + 3u) | (thread_id() & ((1u << low) - 1u));
    uvec2 rank0 = tile[tile_slot(first) ^ tile_slot(0u << low)];
    uvec2 rank1 = tile[tile_slot(first) ^ tile_slot(1u << low)];
    uvec2 rank2 = tile[tile_slot(first) ^ tile_slot(2u << low)];
    uvec2 rank3 = tile[tile_slot(first) ^ tile_slot(3u << low)];
    uvec2 rank4 = tile[tile_slot(first) ^ tile_slot(4u << low)];
    uvec2 rank5 = tile[tile_slot(first) ^ tile_slot(5u << low)];
    uvec2 rank6 = tile[tile_slot(first) ^ tile_slot(6u << low)];
    uvec2 rank7 = tile[tile_slot(first) ^ tile_slot(7u << low)];
    if (2u < stages) {
        order_pair(rank0, rank4, (first | 0u << low) & run);
        order_pair(rank1, rank5, (first | 1u << low) & run);
        order_pair(rank2, rank6, (first | 2u << low) & run);
        order_pair(rank3, rank7, (first | 3u << low) & run);
    }
    if (1u < stages) {
        order_pair(rank0, rank2, (first | 0u << low) & run);
        order_pair(rank1, rank3, (first | 1u << low) & run);
        order_pair(rank4, rank6, (first | 4u << low) & run);
        order_pair(rank5, rank7, (first | 5u << low) & run);
    }
    if (0u < stages) {
        order_pair(rank0, rank1, (first | 0u << low) & run);
        order_pair(rank2, rank3, (first | 2u << low) & run);
        order_pair(rank4, rank5, (first | 4u << low) & run);
        order_pair(rank6, rank7, (first | 6u << low) & run);
    }
    tile[tile_slot(first) ^ tile_slot(0u << low)] = rank0;
    tile[tile_slot(first) ^ tile_slot(1u << low)] = rank1;
    tile[tile_slot(first) ^ tile_slot(2u << low)] = rank2;
    tile[tile_slot(first) ^ tile_slot(3u << low)] = rank3;
    tile[tile_slot(first) ^ tile_slot(4u << low)] = rank4;
    tile[tile_slot(first) ^ tile_slot(5u << low)] = rank5;
    tile[tile_slot(first) ^ tile_slot(6u << low)] = rank6;
    tile[tile_slot(first) ^ tile_slot(7u << low)] = rank7;
}

// A collective, which sorts first in rank first. Each thread has stored eight adjacent ranks, so runs up
// to that long need no barrier. The network is spelled out, so that its strides are constants.
DEVICE void sort_tile() {
    if (CAPACITY >= 2u) {
        bitonic_round(2u, 0u, 1u);
    }
    if (CAPACITY >= 4u) {
        bitonic_round(4u, 0u, 2u);
    }
    if (CAPACITY >= 8u) {
        bitonic_round(8u, 0u, 3u);
        barrier();
    }
    if (CAPACITY >= 16u) {
        bitonic_round(16u, 1u, 3u);
        barrier();
        bitonic_round(16u, 0u, 1u);
        barrier();
    }
    if (CAPACITY >= 32u) {
        bitonic_round(32u, 2u, 3u);
        barrier();
        bitonic_round(32u, 0u, 2u);
        barrier();
    }
    if (CAPACITY >= 64u) {
        bitonic_round(64u, 3u, 3u);
        barrier();
        bitonic_round(64u, 0u, 3u);
        barrier();
    }
    if (CAPACITY >= 128u) {
        bitonic_round(128u, 4u, 3u);
        barrier();
        bitonic_round(128u, 1u, 3u);
        barrier();
        bitonic_round(128u, 0u, 1u);
        barrier();
    }
    if (CAPACITY >= 256u) {
        bitonic_round(256u, 5u, 3u);
        barrier();
        bitonic_round(256u, 2u, 3u);
        barrier();
        bitonic_round(256u, 0u, 2u);
        barrier();
    }
    if (CAPACITY >= 512u) {
        bitonic_round(512u, 6u, 3u);
        barrier();
        bitonic_round(512u, 3u, 3u);
        barrier();
        bitonic_round(512u, 0u, 3u);
        barrier();
    }
    if (CAPACITY >= 1024u) {
        bitonic_round(1024u, 7u, 3u);
        barrier();
        bitonic_round(1024u, 4u, 3u);
        barrier();
        bitonic_round(1024u, 1u, 3u);
        barrier();
        bitonic_round(1024u, 0u, 1u);
        barrier();
    }
    if (CAPACITY >= 2048u) {
        bitonic_round(2048u, 8u, 3u);
        barrier();
        bitonic_round(2048u, 5u, 3u);
        barrier();
        bitonic_round(2048u, 2u, 3u);
        barrier();
        bitonic_round(2048u, 0u, 2u);
        barrier();
    }
}

// Needs a barrier before it.
DEVICE void store_tile(uint run_at) {
    uint quads = (scratch_at() + run_at >> 2) + group_x() * (CAPACITY / 2u) + thread_id();
    UNROLL for (uint j = 0u; j < 4u; j++) {
        uint slot = tile_slot(2u * thread_id()) ^ tile_slot(2u * j * WORKGROUP_SIZE);
        uvec2 a = tile[slot], b = tile[slot ^ 1u];
        scratch_quads[quads + j * WORKGROUP_SIZE] = uvec4(a.x, a.y, b.x, b.y);
    }
}
// Merges pairs of sorted runs by merge-path. A workgroup writes one tile, and a thread eight ranks of it.

SHARED uint splits[2];

struct Runs { uint left; uint left_count; uint right_count; };  // the right run follows the left

// Whether the first `taken` ranks of the merge include the left run's i-th.
DEVICE bool takes_left(Runs runs, uint taken, uint i) {
    uvec2 right = stored_rank(sorted_at, runs.left + runs.left_count + taken - 1u - i);
    return wide_less(right, stored_rank(sorted_at, runs.left + i));
}

// By one subgroup: how many of the left run are among the first `taken` ranks of the merge.
DEVICE uint split_runs(Runs runs, uint taken) {
    uint low = max(taken, runs.right_count) - runs.right_count, high = min(taken, runs.left_count);
    [[dont_unroll]] while (low < high) {
        uint stride = (high - low) / subgroup_width() + 1u, probe = low + (lane_id() + 1u) * stride - 1u;
        bool inside = probe < high, left = takes_left(runs, taken, min(probe, high - 1u));
        low += lanes_sum(uint(inside && left)) * stride;
        high = min(high, low + stride - 1u);
    }
    return low;
}

DEVICE uvec2 tile_rank(uint i, uint end) { return either_wide(i < end, tile[tile_slot(i & CAPACITY - 1u)], WIDE_ZERO); }

DEVICE void run() {
    bool last_pass = 2u * run_length >= vocab;
    if (last_pass) open_row();
    await_previous();
    release_next();
    open_workgroup();
    uint first = group_x() * CAPACITY, row_end = groups_x() * CAPACITY;
    Runs runs;
    runs.left = first & ~(2u * run_length - 1u);
    runs.left_count = min(run_length, row_end - runs.left);
    runs.right_count = min(run_length, row_end - runs.left - runs.left_count);
    uint taken = first - runs.left;
    [[dont_unroll]] for (uint end = subgroup_id(); end < 2u; end += subgroup_count()) {
        uint split = split_runs(runs, taken + end * CAPACITY);
        if (lane_id() == 0u) splits[end] = split;
    }
    barrier();
    uvec2 lefts = uvec2(splits[0], splits[1]);

    uint middle = lefts.y - lefts.x, right_at = runs.left_count + taken - lefts.x - middle;
    uvec2 ranks[8];
    UNROLL for (uint j = 0u; j < 8u; j++) {
        uint i = thread_id() + j * WORKGROUP_SIZE;
        // lefts.x below the middle, else right_at, with no branch between the loads.
        ranks[j] = stored_rank(sorted_at, runs.left + i + right_at + (lefts.x - right_at) * (i - middle >> 31));
    }
    UNROLL for (uint j = 0u; j < 8u; j++) tile[tile_slot(thread_id()) ^ tile_slot(j * WORKGROUP_SIZE)] = ranks[j];
    barrier();

    uint mine = 8u * thread_id(), left = max(mine + middle, CAPACITY) - CAPACITY;
    [[dont_unroll]] for (uint high = min(mine, middle); left < high;) {
        uint i = (left + high) >> 1;
        bool taken_too = wide_less(tile[tile_slot(middle + mine - 1u - i)], tile[tile_slot(i)]);
        left = either(taken_too, i + 1u, left);
        high = either(taken_too, high, i);
    }
    uint right = middle + mine - left;
    uvec2 a = tile_rank(left, middle), b = tile_rank(right, CAPACITY);
    UNROLL for (uint j = 0u; j < 8u; j++) {
        bool from_left = wide_less(b, a);
        ranks[j] = either_wide(from_left, a, b);
        left += uint(from_left);
        right = middle + mine + j + 1u - left;
        uvec2 next = tile_rank(either(from_left, left, right), either(from_left, middle, CAPACITY));
        a = either_wide(from_left, next, a);
        b = either_wide(from_left, b, next);
    }
    barrier();
    UNROLL for (uint j = 0u; j < 8u; j++) tile[tile_slot(mine) ^ j] = ranks[j];
    barrier();
    store_tile(merged_at);

    // The whole row's mass is too long a sum for finish's one workgroup.
    if (last_pass) {
        keep_everything(max(stored_rank(sorted_at, 0u).y, stored_rank(sorted_at, run_length).y));
        scale = row_mass_scale;
        uvec2 mass = WIDE_ZERO;
        UNROLL for (uint j = 0u; j < 8u; j++) if (ranks[j].y != 0u) mass = wide_add(mass, mass_of(ranks[j].y));
        mass = workgroup_sum(mass);
        uint at = scratch_at() + tile_masses_at() + 2u * group_x();
        if (thread_id() < 2u) scratch[at + thread_id()] = thread_id() == 0u ? mass.x : mass.y;
    }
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
