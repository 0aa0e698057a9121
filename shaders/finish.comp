#version 450
// Generated from templates/kernels/finish.jinja by `python -m gpusample.codegen`. Do not edit.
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

#define PACKS 1u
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
// A sequence's tokens, its tally of those in the penalty window, and one step's marks.
//
// Probing loops test at their top. After a `break`, lavapipe forgets what a lane loaded in its last turn
// if another lane goes on.

DEVICE uint stored_token(uint place) { return state[block + row_history_at + place]; }

// With the drafts before this position counted in.
DEVICE uint token_at(uint place) { return place < row_length ? stored_token(place) : given_token(place - row_length); }

DEVICE uint window_start(uint length, uint window) { return length - min(length, window); }
DEVICE uint home_slot(uint column, uint bits) { return column * HASH_MULTIPLIER >> (32u - bits); }
DEVICE uint next_slot(uint slot, uint bits) { return (slot + 1u) & ((1u << bits) - 1u); }
DEVICE uint tally_word(uint slot) { return block + row_tally_at + 4u * slot; }

#define NO_ENTRY uvec4(0u, 0u, 0u, 0u)

// The roster lists the tally's entries, each as (column, slot).
DEVICE uint roster_word(uint i) { return block + row_roster_at + 2u * i; }

// (column + 1, count in the window, count among accepted tokens, bias), or zeros.
DEVICE uvec4 tally_of(uint column, bool touched) {
    uvec4 entry = NO_ENTRY;
    bool searching = touched;
    [[dont_unroll]] for (uint slot = home_slot(column, max(row_tally_bits, 1u)); searching; slot = next_slot(slot, row_tally_bits)) {
        entry = state_quads[tally_word(slot) >> 2];
        searching = entry.x != 0u && entry.x != column + 1u;
    }
    return entry;
}

// `alone` says that no other thread is tallying.
DEVICE void tally(uint token, uint place, uint change, bool alone) {
    uint column = token - vocab_start;
    if (column >= vocab) return;
    uint slot = home_slot(column, row_tally_bits) - 1u, owner = ALL_BITS;
    [[dont_unroll]] while (owner != 0u && owner != column + 1u) {
        slot = next_slot(slot, row_tally_bits);
        if (alone) owner = state[tally_word(slot)]; else owner = atomicCompSwap(state[tally_word(slot)], 0u, column + 1u);
    }
    atomicAdd(state[tally_word(slot) + 1u], change);
    if (place >= row_prompt_length) atomicAdd(state[tally_word(slot) + 2u], change);
    if (owner != 0u) return;
    uint listed = row_tallied;
    if (alone) {
        state[tally_word(slot)] = column + 1u;
        state[block + FIELD_TALLIED] = listed + 1u;
    } else {
        listed = atomicAdd(state[block + FIELD_TALLIED], 1u);
    }
    state[roster_word(listed)] = column;
    state[roster_word(listed) + 1u] = slot;
    atomicOr(state[block + row_touched_at + (column >> 5)], 1u << (column & 31u));
}

// Takes the tally from one history length to another. By the whole workgroup.
DEVICE void move_window(uint from, uint to) {
    if (row_penalty_window == 0u) return;
    uint shorter = min(from, to), longer = max(from, to);
    uint early = window_start(shorter, row_penalty_window), late = window_start(longer, row_penalty_window);
    uint entering_at = max(shorter, late), entering = longer - entering_at, leaving = min(late, shorter) - early;
    [[dont_unroll]] for (uint i = thread_id(); i < entering + leaving; i += WORKGROUP_SIZE) {
        uint place = i < entering ? entering_at + i : early + (i - entering);
        tally(stored_token(place), place, (i < entering) == (from < to) ? 1u : ALL_BITS, false);
    }
}

// The same for one new token, by one thread.
DEVICE void slide_window(uint token) {
    if (row_penalty_window == 0u) return;
    uint oldest = row_length - row_penalty_window;
    uint leaving = row_length >= row_penalty_window ? stored_token(oldest) : NO_TOKEN;
    tally(token, row_length, 1u, true);
    tally(leaving, oldest, ALL_BITS, true);
}

// Marks are what the mark kernel found for this step: a bitmap, the log2 of a hash table's size, and that table of
// (column + 1) << MARK_BITS | value. The value is the length of a repeat, or a ban.
#define MARKS_HEAD 4u
#define MARK_BITS 10u
#define MARK_BAN ((1u << MARK_BITS) - 1u)

DEVICE bool row_is_marked() { return row_has(FLAG_SEARCHES) || (row_penalty_window != 0u && draft_index() != 0u); }
DEVICE uint marks_bitmap() { return scratch_at() + marks_at; }
DEVICE uint marks_bits_at() { return marks_bitmap() + ((vocab + 127u) >> 7 << 2); }
DEVICE uint marks_table() { return marks_bits_at() + MARKS_HEAD; }

DEVICE uint mark_of(uint column) {
    uint bits = scratch[marks_bits_at()], entry = ALL_BITS;
    [[dont_unroll]] for (uint slot = home_slot(column, bits); entry != 0u && entry >> MARK_BITS != column + 1u; slot = next_slot(slot, bits))
        entry = scratch[marks_table() + slot];
    return entry & MARK_BAN;
}
// The only reader of logits. It mirrors gpusample/reference/scores.py.
//
// A thread takes PACKS packs at a time, `chunks` packs apart, and holds their values as float32 bits.
// Padding and bans are -inf there; `key_of` does the rest of the sanitising.

#define FLOAT32 0u
#define FLOAT16 1u
#define ANY_DTYPE 3u
#define HELD (PACKS * PACK)

struct Values { uint bits[HELD]; };

DEVICE uint column_at(uint pack, uint i) { return (pack + (i / PACK) * chunks) * PACK + i % PACK; }

// One of the first pack's values. Registers cannot be indexed by a variable.
DEVICE uint pick(Values values, uint index) {
    UNROLL for (uint i = 0u; i < PACK / 2u; i++)
        values.bits[i] = either_if_any(index & 1u, values.bits[2u * i + 1u], values.bits[2u * i]);
    UNROLL for (uint i = 0u; i < PACK / 4u; i++)
        values.bits[i] = either_if_any(index & 2u, values.bits[2u * i + 1u], values.bits[2u * i]);
    UNROLL for (uint i = 0u; i < PACK / 8u; i++)
        values.bits[i] = either_if_any(index & 4u, values.bits[2u * i + 1u], values.bits[2u * i]);
    return values.bits[0];
}

// A 16-bit element, in the upper half, which for bfloat16 is its float32.
DEVICE uint half_of(uint word, uint element) { return (element & 1u) != 0u ? word & 0xffff0000u : word << 16; }

// Only prepare, which reads everything, is compiled for each type.
DEVICE uint logit_type() { return DTYPE == ANY_DTYPE ? options / OPTION_FLOAT16 & 3u : DTYPE; }

DEVICE uint one_of_logits(uint column) {
    uint at = logits_at + logit_row() * logits_stride + column;
    uint bits = logit_type() == FLOAT32 ? logits[at] : logits_half(at);
    return either(logit_type() == FLOAT16, widen_half(bits & 0xffffu), bits << (logit_type() & 2u) * 8u);
}

// Only prepare holds several packs, and it reads each once.
DEVICE uvec4 quad_of_logits(uint at) { return PACKS > 1u ? streamed(logits_quads[at]) : logits_quads[at]; }

DEVICE Values load_logits(uint pack) {
    Values values;
    bool halves = logit_type() != FLOAT32;
    uint row = logits_at + logit_row() * logits_stride, whole_packs = vocab / PACK;
    bool aligned = (row & (halves ? 7u : 3u)) == 0u && whole_packs != 0u;
    UNROLL for (uint i = 0u; i < HELD; i++) values.bits[i] = 0u;
    // No branch lies between these loads, so all are in flight at once. The row's edge is mended below.
    if (aligned && halves) {
        UNROLL for (uint j = 0u; j < PACKS; j++) {
            uvec4 quad = quad_of_logits((row >> 3) + min(pack + j * chunks, whole_packs - 1u));
            UNROLL for (uint i = 0u; i < PACK; i++) values.bits[j * PACK + i] = half_of(word_of(quad, i >> 1), i);
        }
    } else if (aligned) {
        UNROLL for (uint j = 0u; j < 2u * PACKS; j++) {
            uvec4 quad = quad_of_logits((row >> 2) + 2u * min(pack + (j >> 1) * chunks, whole_packs - 1u) + (j & 1u));
            UNROLL for (uint i = 0u; i < 4u; i++) values.bits[4u * j + i] = word_of(quad, i);
        }
    }
    if (!aligned || pack + (PACKS - 1u) * chunks >= whole_packs) {
        UNROLL for (uint j = 0u; j < PACKS; j++) {
            if (aligned && pack + j * chunks < whole_packs) continue;
            UNROLL for (uint i = j * PACK; i < (j + 1u) * PACK; i++) {
                uint column = column_at(pack, i), at = row + column;
                uint word = logit_type() == FLOAT16 ? 0xfc00u : halves ? 0xff80u : MINUS_INFINITY_BITS;
                if (column < vocab) word = halves ? logits_half(at) : logits[at];
                values.bits[i] = halves ? word << 16 : word;
            }
        }
    }
    if (logit_type() == FLOAT16) {
        UNROLL for (uint i = 0u; i < HELD; i++) values.bits[i] = widen_half(values.bits[i] >> 16);
    }
    return values;
}

DEVICE uint one_of_unconditional(uint column) {
    uint at = unconditional_at + logit_row() * unconditional_stride + column;
    uint bits = logit_type() == FLOAT32 ? unconditional[at] : unconditional_half(at);
    return either(logit_type() == FLOAT16, widen_half(bits & 0xffffu), bits << (logit_type() & 2u) * 8u);
}

// Only prepare holds several packs, and it reads each once.
DEVICE uvec4 quad_of_unconditional(uint at) { return PACKS > 1u ? streamed(unconditional_quads[at]) : unconditional_quads[at]; }

DEVICE Values load_unconditional(uint pack) {
    Values values;
    bool halves = logit_type() != FLOAT32;
    uint row = unconditional_at + logit_row() * unconditional_stride, whole_packs = vocab / PACK;
    bool aligned = (row & (halves ? 7u : 3u)) == 0u && whole_packs != 0u;
    UNROLL for (uint i = 0u; i < HELD; i++) values.bits[i] = 0u;
    // No branch lies between these loads, so all are in flight at once. The row's edge is mended below.
    if (aligned && halves) {
        UNROLL for (uint j = 0u; j < PACKS; j++) {
            uvec4 quad = quad_of_unconditional((row >> 3) + min(pack + j * chunks, whole_packs - 1u));
            UNROLL for (uint i = 0u; i < PACK; i++) values.bits[j * PACK + i] = half_of(word_of(quad, i >> 1), i);
        }
    } else if (aligned) {
        UNROLL for (uint j = 0u; j < 2u * PACKS; j++) {
            uvec4 quad = quad_of_unconditional((row >> 2) + 2u * min(pack + (j >> 1) * chunks, whole_packs - 1u) + (j & 1u));
            UNROLL for (uint i = 0u; i < 4u; i++) values.bits[4u * j + i] = word_of(quad, i);
        }
    }
    if (!aligned || pack + (PACKS - 1u) * chunks >= whole_packs) {
        UNROLL for (uint j = 0u; j < PACKS; j++) {
            if (aligned && pack + j * chunks < whole_packs) continue;
            UNROLL for (uint i = j * PACK; i < (j + 1u) * PACK; i++) {
                uint column = column_at(pack, i), at = row + column;
                uint word = logit_type() == FLOAT16 ? 0xfc00u : halves ? 0xff80u : MINUS_INFINITY_BITS;
                if (column < vocab) word = halves ? unconditional_half(at) : unconditional[at];
                values.bits[i] = halves ? word << 16 : word;
            }
        }
    }
    if (logit_type() == FLOAT16) {
        UNROLL for (uint i = 0u; i < HELD; i++) values.bits[i] = widen_half(values.bits[i] >> 16);
    }
    return values;
}

// Bans every NaN, and says whether there was one. The search shares no step with the ban, or the compiler would
// keep that step's results in as many registers.
DEVICE bool drop_nans(INOUT(Values) values) {
    uint negative = 0u;
    int positive = 0;
    UNROLL for (uint i = 0u; i < HELD; i++) {
        negative = max(negative, values.bits[i]);
        positive = max(positive, int(values.bits[i]));
    }
    bool found = is_nan(max(negative & ~SIGN, uint(positive)));
    if (found) {
        UNROLL for (uint i = 0u; i < HELD; i++) if (is_nan(values.bits[i])) values.bits[i] = MINUS_INFINITY_BITS;
    }
    return found;
}

DEVICE uint clamped_pack(uint pack, uint j) { return min(pack + j * chunks, (vocab - 1u) / PACK); }

DEVICE uint mask_row() { return mask_at + logit_row() * mask_stride; }

// The words of each bitmap that cover the values held. They are loaded ahead of the logits, and used after.
struct Bitmaps { uint masked[PACKS]; uint allowed[PACKS]; uint touched[PACKS]; uint marked[PACKS]; };

// `chunks` is a multiple of four, so a thread's packs all have the same place within their words.
DEVICE uint bitmap_word(uint pack, uint j) { return min((pack >> 2) + j * (chunks >> 2), (vocab - 1u) >> 5); }

DEVICE Bitmaps load_bitmaps(uint pack) {
    Bitmaps bitmaps;
    UNROLL for (uint j = 0u; j < PACKS; j++) bitmaps.masked[j] = ALL_BITS;
    if (FULL != 0u && has_option(OPTION_MASK_WORDS)) {
        uint at = mask_row();
        UNROLL for (uint j = 0u; j < PACKS; j++) bitmaps.masked[j] = mask[at + bitmap_word(pack, j)];
    }
    UNROLL for (uint j = 0u; j < PACKS; j++) bitmaps.allowed[j] = ALL_BITS;
    if (FULL != 0u && row_allowed_at != 0u) {
        uint at = block + row_allowed_at;
        UNROLL for (uint j = 0u; j < PACKS; j++) bitmaps.allowed[j] = state[at + bitmap_word(pack, j)];
    }
    UNROLL for (uint j = 0u; j < PACKS; j++) bitmaps.touched[j] = 0u;
    if (FULL != 0u && row_touched_at != 0u) {
        uint at = block + row_touched_at;
        UNROLL for (uint j = 0u; j < PACKS; j++) bitmaps.touched[j] = state[at + bitmap_word(pack, j)];
    }
    UNROLL for (uint j = 0u; j < PACKS; j++) bitmaps.marked[j] = 0u;
    if (FULL != 0u && row_is_marked()) {
        uint at = marks_bitmap();
        UNROLL for (uint j = 0u; j < PACKS; j++) bitmaps.marked[j] = scratch[at + bitmap_word(pack, j)];
    }
    return bitmaps;
}

// `bits`, with those of the j-th pack added from its word.
DEVICE uint with_pack(uint bits, uint word, uint pack, uint j) { return bits | (word >> (pack & 3u) * PACK & 0xffu) << j * PACK; }

// One bit for each value held, from one bool per token. A pack's eight bytes lie in at most three words.
DEVICE uint bool_mask_bits(uint row, uint pack) {
    uint bits = 0u, end = row + vocab;
    UNROLL for (uint j = 0u; j < PACKS; j++) {
        uint at = row + clamped_pack(pack, j) * PACK, twelve = 0u;
        if (at + 12u <= end) {
            UNROLL for (uint i = 0u; i < 3u; i++) twelve |= (mask[(at >> 2) + i] & 0x01010101u) * 0x10204080u >> 28 << 4u * i;
        } else {
            [[dont_unroll]] for (uint next = at; next < end; next++) twelve |= (mask_byte(next) & 1u) << next - (at & ~3u);
        }
        bits |= (twelve >> (at & 3u) & 0xffu) << j * PACK;
    }
    return bits;
}

DEVICE float guided(float score, float base) {
    if (!is_finite(score) || !is_finite(base)) return score;
    return saturate(add(base, bounded(mul(row_guidance, bounded(sub(score, base))))));
}

DEVICE float rounded_to_bfloat16(float score) {
    uint bits = floatBitsToUint(score);
    return is_finite(score) ? saturate(uintBitsToFloat((bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u)) : score;
}

DEVICE bool row_is_rescored() { return has_option(OPTION_RESCORED) && row_has(FLAG_GUIDED | FLAG_ROUNDED); }

DEVICE float guided_and_rounded(float score, uint column) {
    if (!has_option(OPTION_RESCORED)) return score;
    if (row_has(FLAG_GUIDED)) score = guided(score, sanitize(one_of_unconditional(column)));
    return row_has(FLAG_ROUNDED) ? rounded_to_bfloat16(score) : score;
}

// The window's counts (all, accepted only) once the drafts before this position have moved it.
DEVICE uvec2 counts_after_drafts(uint token, uvec2 counts) {
    [[dont_unroll]] for (uint place = row_length; place < history_length(); place++) {
        if (token_at(place) == token) counts = uvec2(counts.x + 1u, counts.y + 1u);
        uint leaving = place - row_penalty_window;
        if (place >= row_penalty_window && token_at(leaving) == token)
            counts = uvec2(counts.x - 1u, counts.y - uint(leaving >= row_prompt_length));
    }
    return counts;
}

DEVICE float penalised(float score, uvec2 counts) {
    uint count = row_has(FLAG_REPETITION_SEES_PROMPT) ? counts.x : counts.y;
    if (count != 0u) {
        float factor = score < 0.0f ? row_repetition : row_inverse_repetition;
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

// The rules that reach only a few tokens.
DEVICE float adjusted(float score, uint column, uvec4 entry, bool marked) {
    if (entry.x == 0u && !marked) return score;
    uvec2 counts = uvec2(entry.y, entry.z);
    uint mark = 0u;
    if (marked) {
        mark = mark_of(column);
        if (row_penalty_window != 0u) counts = counts_after_drafts(vocab_start + column, counts);
    }
    if (entry.w == MINUS_INFINITY_BITS || mark == MARK_BAN || (holding && is_stop(vocab_start + column))) return -HUGE;
    if (!is_finite(score)) return score;
    if (entry.w != 0u) score = saturate(add(score, uintBitsToFloat(entry.w)));
    score = penalised(score, counts);
    return mark != 0u ? repeat_penalised(score, mark) : score;
}

DEVICE void hold_stops_if_early() { holding = FULL != 0u && row_position() < row_min_tokens; }

// Looking tallied tokens up where they lie would hold up the threads that have many. So prepare gives
// each a thread, and a chunk, of its own; unless there are more than the planner made room for.
DEVICE uint count_loose() { return FULL != 0u && row_tallied <= most_loose ? row_tallied : 0u; }

// A bit for each value held.
struct Rules { uint allowed; uint touched; uint marked; };

// With `without_loose`, the tallied tokens are left out as if banned.
DEVICE Rules rules_for(uint pack, Bitmaps bitmaps, bool without_loose) {
    Rules rules;
    rules.allowed = rules.touched = rules.marked = 0u;
    uint left_out = without_loose ? ALL_BITS : 0u;
    UNROLL for (uint j = 0u; j < PACKS; j++)
        rules.allowed = with_pack(rules.allowed, bitmaps.masked[j] & bitmaps.allowed[j] & ~(bitmaps.touched[j] & left_out), pack, j);
    if (PACKS == 1u || !without_loose || row_is_marked()) {
        UNROLL for (uint j = 0u; j < PACKS; j++) {
            rules.touched = with_pack(rules.touched, bitmaps.touched[j], pack, j);
            rules.marked = with_pack(rules.marked, bitmaps.marked[j], pack, j);
        }
    }
    if (has_option(OPTION_MASK_BYTES)) rules.allowed &= bool_mask_bits(mask_row(), pack);
    return rules;
}

DEVICE void ban_all_but(INOUT(Values) values, uint allowed) {
    UNROLL for (uint i = 0u; i < HELD; i++)
        values.bits[i] = either_if_any(allowed & 1u << i, values.bits[i], MINUS_INFINITY_BITS);
}

// Turns one pack's logits into scores. It is inlined in many places, so tokens take turns in one loop.
DEVICE void apply_rules(INOUT(Values) values, uint pack, Rules rules) {
    uint outer_veil = veil;
    [[dont_unroll]] for (uint left = either(row_is_rescored(), ALL_BITS, rules.touched | rules.marked) & rules.allowed; left != 0u; left &= left - 1u) {
        uint index = lowest_bit(left), column = column_at(pack, index);
        veil = column >> 31;
        float score = guided_and_rounded(sanitize(pick(values, index)), min(column, vocab - 1u));
        score = adjusted(score, column, tally_of(column, (rules.touched >> index & 1u) != 0u), (rules.marked >> index & 1u) != 0u);
        UNROLL for (uint i = 0u; i < PACK; i++) values.bits[i] = either(i == index, floatBitsToUint(score), values.bits[i]);
    }
    veil = outer_veil;
    ban_all_but(values, rules.allowed);
}

// Raw values skip the rules.
DEVICE Values read_scores(uint pack, bool raw, bool without_loose) {
    Bitmaps bitmaps = load_bitmaps(pack);
    Values values = load_logits(pack);
    if (FULL != 0u && !raw) apply_rules(values, pack, rules_for(pack, bitmaps, without_loose));
    return values;
}

// Keys, in place of the bits.
DEVICE Values read_keys(uint pack) {
    Values values = read_scores(pack, false, false);
    UNROLL for (uint i = 0u; i < HELD; i++) values.bits[i] = key_of(values.bits[i]);
    return values;
}

// One token's key, from its logit. `entry` is its tally entry if the caller knows it, else zeros.
DEVICE uint key_from(uint logit, uint column, uvec4 entry) {
    if (FULL == 0u) return key_of(logit);
    Bitmaps bitmaps = load_bitmaps(column / PACK);
    uint bit = 1u << (column & 31u);
    bool allowed = (bitmaps.masked[0] & bitmaps.allowed[0] & bit) != 0u, marked = (bitmaps.marked[0] & bit) != 0u;
    if (has_option(OPTION_MASK_BYTES)) allowed = allowed && (mask_byte(mask_row() + column) & 1u) != 0u;
    uint outer_veil = veil;
    veil = column >> 31;
    float score = guided_and_rounded(sanitize(logit), column);
    if (entry.x == 0u) entry = tally_of(column, (bitmaps.touched[0] & bit) != 0u);
    score = adjusted(score, column, entry, marked);
    veil = outer_veil;
    return allowed ? key_of(floatBitsToUint(score)) : 0u;
}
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
// Where queries find tokens: sorted (candidates in shared memory, or the whole sorted row), or else in
// the raw row, of which only the chunks that reach a bound are read. Every function with a barrier is
// a collective of the workgroup.

#define CHUNKS_AT_ONCE 12u
#define LOT_SPAN (CHUNKS_AT_ONCE * WORKGROUP_SIZE)
#define COMPARED_AT_ONCE 8u
#define NO_BOUND ALL_BITS
#define RANKS_EACH 4u  // CAPACITY is at most this many workgroups

SHARED uvec2 candidates[CAPACITY + COMPARED_AT_ONCE];
SHARED uint chunk_list[CAPACITY];
SHARED uint counters[2];

bool reading_raw;   // logits as read, not scores
uint maxima;        // where each chunk's best key lies in scratch
uint chunk_count;   // with the loose tokens
uint own_best;      // of this thread's chunks
uint listed_count;
uint listed_shift;  // log2 of the packs that an entry stands for
uint listed_bound;  // the list has every chunk that reaches this key
bool whole_row;     // the sorted row is the source
uint ranked_count;
uvec2 ranked_last;  // every survivor down to this rank is among the sorted ones
uvec2 overflowed;   // the tokens down to this rank are too many for shared memory
uvec2 counted;      // the counters only grow, which saves a barrier to reset them

// Needs a barrier after it.
DEVICE void clear_counters() {
    if (thread_id() < 2u) counters[thread_id()] = 0u;
    counted = WIDE_ZERO;
}

// Few threads call this at once, so the compiler is kept from pooling their calls.
DEVICE uint claim(uint counter, uint slots) { return atomicAdd(counters[counter + unforeseen_zero()], slots); }

DEVICE void open_source(bool raw, bool sorted, uint loose) {
    reading_raw = raw;
    maxima = scratch_at() + (raw ? raw_at : MAXIMA_AT);
    chunk_count = chunks + loose;
    listed_count = 0u;
    listed_shift = chunk_shift;
    listed_bound = NO_BOUND;
    whole_row = sorted;
    ranked_count = sorted ? vocab : 0u;
    ranked_last = sorted ? WIDE_ZERO : WIDE_MOST;
    overflowed = WIDE_ZERO;
}

DEVICE bool is_ranked(uvec2 last) { return !wide_less(last, ranked_last); }
DEVICE uvec2 candidate(uint i) { return candidates[i]; }
DEVICE uvec2 ranked(uint i) { return whole_row ? stored_rank(sorted_at, i) : candidates[i]; }

struct ChunkWords { uint word[CHUNKS_AT_ONCE]; };

DEVICE ChunkWords chunk_words(uint array, uint first_chunk) {
    ChunkWords words;
    UNROLL for (uint turn = 0u; turn < CHUNKS_AT_ONCE; turn++) {
        bool present = turn * WORKGROUP_SIZE < max(chunk_count, first_chunk) - first_chunk;
        words.word[turn] = scratch_if(present, array + first_chunk, turn * WORKGROUP_SIZE);
    }
    return words;
}

// For sums, which any thread may take any chunk into: four neighbours come in one load, and on Vulkan
// with one bounds check.
DEVICE ChunkWords neighbouring_words(uint array, uint lot) {
    ChunkWords words;
    UNROLL for (uint turn = 0u; turn < CHUNKS_AT_ONCE; turn += 4u) {
        uint chunk = lot + turn * WORKGROUP_SIZE + 4u * thread_id();
        uvec4 quad = scratch_quads[array + min(chunk, chunk_count - 1u) >> 2];
        UNROLL for (uint i = 0u; i < 4u; i++)  // only loose tokens can end within a quad
            words.word[turn + i] = either(chunk + (FULL != 0u ? i : 0u) < chunk_count, word_of(quad, i), 0u);
    }
    return words;
}

// What a thread keeps of its chunks' words in one array: the first lot, and the largest of all.
struct OwnWords { uint array; ChunkWords first; uint most; };

DEVICE OwnWords first_words(uint array) {
    OwnWords own;
    own.array = array;
    own.first = chunk_words(array, thread_id());
    own.most = 0u;
    return own;
}

DEVICE uint lot_maximum(ChunkWords words) {
    uint most = 0u;
    UNROLL for (uint turn = 0u; turn < CHUNKS_AT_ONCE; turn++) most = max(most, words.word[turn]);
    return most;
}

// Apart from first_words, so that the loads of two arrays can overlap.
DEVICE uint own_maximum(OwnWords own) {
    uint most = lot_maximum(own.first);
    [[dont_unroll]] for (uint first = thread_id() + LOT_SPAN; first < chunk_count; first += LOT_SPAN)
        most = max(most, lot_maximum(chunk_words(own.array, first)));
    return most;
}

DEVICE OwnWords own_maxima() {
    OwnWords own = first_words(maxima);
    own.most = own_best;
    return own;
}

// Ends a listing.
DEVICE void count_listed(uint bound) {
    barrier();
    uint added = counters[0] - counted.x;
    counted.x += added;
    listed_count += added;
    listed_bound = bound;
    if (listed_count > CAPACITY) {
        listed_bound = NO_BOUND;
        barrier();
    }
}

// Lists the chunks whose word reaches the bound. If they fit, a barrier must come before the next call.
DEVICE void list_chunks(OwnWords own, uint bound) {
    if (own.most >= bound) {
        ChunkWords words = own.first;
        [[dont_unroll]] for (uint lot = 0u; lot < chunk_count; lot += LOT_SPAN) {
            uint first = lot + thread_id();
            if (lot != 0u) words = chunk_words(own.array, first);
            uint reaching = 0u;
            UNROLL for (uint turn = 0u; turn < CHUNKS_AT_ONCE; turn++) reaching |= either(words.word[turn] >= bound, 1u << turn, 0u);
            [[dont_unroll]] for (; reaching != 0u; reaching &= reaching - 1u) {
                uint slot = claim(0u, 1u) - counted.x;
                if (slot < CAPACITY) chunk_list[slot] = first + lowest_bit(reaching) * WORKGROUP_SIZE;
            }
        }
    }
    listed_count = 0u;
    listed_shift = chunk_shift;
    count_listed(bound);
}

// Replaces each listed chunk by those of its packs that reach the bound, which is mostly one.
DEVICE void list_packs() {
    uint listed[RANKS_EACH];
    uvec4 keys[RANKS_EACH];
    UNROLL for (uint j = 0u; j < RANKS_EACH; j++) {
        listed[j] = chunk_list[min(thread_id() + j * WORKGROUP_SIZE, listed_count - 1u)];
        keys[j] = scratch_quads[pack_maxima_quad(listed[j])];
    }
    barrier();
    UNROLL for (uint j = 0u; j < RANKS_EACH; j++) {
        uint slot = thread_id() + j * WORKGROUP_SIZE, reaching = 0u;
        if (slot >= listed_count) continue;
        UNROLL for (uint i = 0u; i < 4u; i++) reaching |= either(word_of(keys[j], i) >= listed_bound, 1u << i, 0u);
        chunk_list[slot] = listed[j] + lowest_bit(reaching) * chunks;
        [[dont_unroll]] for (reaching &= reaching - 1u; reaching != 0u; reaching &= reaching - 1u) {
            slot = listed_count + claim(0u, 1u) - counted.x;
            if (slot < CAPACITY) chunk_list[slot] = listed[j] + lowest_bit(reaching) * chunks;
        }
    }
    listed_shift = 0u;
    count_listed(listed_bound);
}

struct Sweep { bool listed; uint begin; uint end; };

DEVICE Sweep sweep_over(Span span) {
    Sweep sweep;
    sweep.listed = listed_bound <= span.last.y;
    sweep.begin = 0u;
    sweep.end = sweep.listed ? listed_count << listed_shift : (vocab + PACK - 1u) / PACK;
    if (!sweep.listed && span.first.y == span.last.y) {  // ties lie in the order of their columns
        sweep.begin = ~span.first.x / PACK;
        sweep.end = min(sweep.end, ~span.last.x / PACK + 1u);
    }
    return sweep;
}

DEVICE bool is_loose(uint chunk) { return FULL != 0u && chunk >= chunks; }
DEVICE uint loose_column(uint chunk) { return state[roster_word(chunk - chunks)]; }

struct Pack { uint column; Values scores; };

DEVICE Pack read_item(Sweep sweep, uint item) {
    uint chunk = 0u, part = item & ((1u << listed_shift) - 1u);
    if (sweep.listed) chunk = chunk_list[item >> listed_shift];
    uint index = sweep.listed ? either(is_loose(chunk), 0u, chunk + part * chunks) : item;
    // A loose token's loads go first, so that they overlap those of its neighbours' packs.
    uint column = is_loose(chunk) ? loose_column(chunk) : 0u, key = is_loose(chunk) ? scratch[maxima + chunk] : 0u;
    Pack pack;
    pack.column = index * PACK;
    pack.scores = read_scores(index, reading_raw, sweep.listed && chunk_count != chunks);
    if (is_loose(chunk)) {
        pack.column = column;
        UNROLL for (uint i = 0u; i < PACK; i++) pack.scores.bits[i] = MINUS_INFINITY_BITS;
        if (part == 0u) pack.scores.bits[0] = floatBitsToUint(score_of(key));
    }
    return pack;
}

DEVICE uvec2 rank_from(uint bits, uint column) { return rank_of(key_of_order(order_of(bits)), column); }
DEVICE uvec2 rank_in(Pack pack, uint i) { return rank_from(pick(pack.scores, i), pack.column + i); }

// A bit for each token that the span holds.
DEVICE uint members_of(Pack pack, Span span) {
    uint least = least_order(span.last.y), beyond = least_order(min(span.first.y, INFINITE_KEY) + 1u), members = 0u;
    UNROLL for (uint i = 0u; i < PACK; i++)
        members |= either(order_of(pack.scores.bits[i]) - least < beyond - least, 1u << i, 0u);
    if (least >= beyond) return 0u;
    // Unless the span takes the whole pack's ties at both ends, each token's rank decides.
    bool all_ties = ~span.first.x <= pack.column && (span.last.x == 0u || ~span.last.x >= pack.column + PACK);
    if (members != 0u && !all_ties) {
        UNROLL for (uint i = 0u; i < PACK; i++)
            members &= either(holds(span, rank_from(pack.scores.bits[i], pack.column + i)), ALL_BITS, ~(1u << i));
    }
    return members;
}

DEVICE bool is_run(Pack pack, uint members) {
    uint differences = members ^ 0xffu;
    UNROLL for (uint i = 1u; i < PACK; i++) differences |= pack.scores.bits[i] ^ pack.scores.bits[0];
    return differences == 0u;
}
// Finding the few tokens that can matter: a bound from the chunks' maxima, then every token that reaches
// it, sorted in shared memory. Every function with a barrier is a collective of the workgroup.

#define UNBUCKETED 128u  // up to this many candidates are each compared with all the others

SHARED uint histogram[2u * WORKGROUP_SIZE];  // all zeros between uses
SHARED uvec4 crossing_point;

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

// The bin at which the histogram's running sum reaches the target, and the sum ahead of it. Clears it.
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
DEVICE bool may_survive(uint key) { return key - 1u < best_key; }
DEVICE uint bin_below_best(uint key) { return bin_of(sub(score_of(best_key), score_of(key))); }

// A key that everything down to this bin reaches.
DEVICE uint bound_below(uint bin) {
    float edge = sub(uintBitsToFloat(floatBitsToUint(1.0f) + ((bin + 1u) << bin_shift())), 1.0f);
    return bin + 1u == WORKGROUP_SIZE ? LOWEST_KEY : ordered(sub(score_of(best_key), edge)) - 2u;
}

// A key that at least `count` tokens reach, if there are so many. `own` is own_maxima().
DEVICE uint bound_for_count(OwnWords own, uint count) {
    if (count == 1u) return best_key;
    if (count <= WORKGROUP_SIZE / 2u) {
        if (may_survive(own_best)) atomicAdd(histogram[bin_below_best(own_best)], 1u);
    } else {
        ChunkWords words = own.first;
        [[dont_unroll]] for (uint lot = 0u; lot < chunk_count; lot += LOT_SPAN) {
            uint first = lot + thread_id();
            if (lot != 0u) words = chunk_words(own.array, first);
            UNROLL for (uint turn = 0u; turn < CHUNKS_AT_ONCE; turn++)
                if (may_survive(words.word[turn])) atomicAdd(histogram[bin_below_best(words.word[turn])], 1u);
        }
    }
    barrier();
    uint size = histogram[thread_id()];
    histogram[thread_id()] = 0u;
    uint ahead = workgroup_count_ahead(size);
    if (ahead < count && (ahead + size >= count || thread_id() == WORKGROUP_SIZE - 1u))
        crossing_point.x = bound_below(thread_id());
    barrier();
    return crossing_point.x;
}

// A key down to which the chunks' maxima alone have this mass.
DEVICE uint bound_for_mass(uvec2 mass) {
    [[dont_unroll]] for (uint chunk = thread_id(); chunk < chunk_count; chunk += WORKGROUP_SIZE) {
        uint key = scratch[maxima + chunk];
        if (may_survive(key)) histogram_add(bin_below_best(key), mass_of(key));
    }
    Crossing crossing = histogram_crossing(mass);
    return crossing.found ? bound_below(crossing.bin) : LOWEST_KEY;
}

// How many of the candidates from `begin` on are ahead of a rank, given that none is from `end` on. It
// reads a few past that, so the candidates are followed by zeros.
DEVICE uint count_ahead(uvec2 rank, uint begin, uint end, uint stride) {
    uint ahead = 0u;
    [[dont_unroll]] for (uint i = begin; i < end; i += stride) {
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

// Deals the candidates into buckets, which are narrowest at the bound, where tokens crowd, and then
// places each within its bucket.
DEVICE void sort_by_buckets() {
    float lowest = ranked_last.y == LOWEST_KEY ? score_of(best_key) - 40.0f : score_of(ranked_last.y);
    uvec2 ranks[RANKS_EACH];
    uint buckets[RANKS_EACH], places[RANKS_EACH];
    UNROLL for (uint j = 0u; j < RANKS_EACH; j++) {
        if (thread_id() + j * WORKGROUP_SIZE >= ranked_count) continue;
        ranks[j] = candidates[thread_id() + j * WORKGROUP_SIZE];
        buckets[j] = WORKGROUP_SIZE - 1u - bin_of(mul(max(sub(score_of(ranks[j].y), lowest), 0.0f), 4.0f));
        places[j] = atomicAdd(histogram[buckets[j]], 1u);
    }
    barrier();
    histogram[WORKGROUP_SIZE + thread_id()] = workgroup_count_ahead(histogram[thread_id()]);
    barrier();
    UNROLL for (uint j = 0u; j < RANKS_EACH; j++) {
        if (thread_id() + j * WORKGROUP_SIZE >= ranked_count) continue;
        candidates[histogram[WORKGROUP_SIZE + buckets[j]] + places[j]] = ranks[j];
    }
    barrier();
    UNROLL for (uint j = 0u; j < RANKS_EACH; j++) {
        if (thread_id() + j * WORKGROUP_SIZE >= ranked_count) continue;
        uint begin = histogram[WORKGROUP_SIZE + buckets[j]];
        places[j] = begin + count_ahead(ranks[j], begin, begin + histogram[buckets[j]], COMPARED_AT_ONCE);
    }
    barrier();
    clear_histogram();
    UNROLL for (uint j = 0u; j < RANKS_EACH; j++) {
        if (thread_id() + j * WORKGROUP_SIZE >= ranked_count) continue;
        candidates[places[j]] = ranks[j];
    }
    barrier();
}

// Each candidate is compared with all the others, by several threads.
DEVICE void sort_by_counting() {
    uint parts = WORKGROUP_SIZE / UNBUCKETED, own = thread_id() / parts, part = thread_id() % parts;
    uvec2 rank = candidates[own];
    if (own < ranked_count)
        atomicAdd(histogram[own], count_ahead(rank, part * COMPARED_AT_ONCE, ranked_count, parts * COMPARED_AT_ONCE));
    barrier();
    if (own < ranked_count && part == 0u) {
        candidates[histogram[own]] = rank;
        histogram[own] = 0u;
    }
    barrier();
}

DEVICE void sort_candidates() {
    if (ranked_count < 2u) return;
    if (thread_id() < COMPARED_AT_ONCE) candidates[ranked_count + thread_id()] = WIDE_ZERO;
    barrier();
    if (ranked_count > UNBUCKETED) sort_by_buckets(); else sort_by_counting();
}

// Tries to make the survivors down to `last` the sorted candidates. Unless told that they fit, it
// does not look when too many chunks reach them. `own` is own_maxima().
DEVICE void narrow(OwnWords own, uvec2 last, bool they_fit) {
    if (is_ranked(last) || (!they_fit && !wide_less(overflowed, last))) return;
    list_chunks(own, last.y);
    if (has_pack_maxima() && listed_bound != NO_BOUND && listed_count << chunk_shift > WORKGROUP_SIZE) list_packs();
    if (listed_bound == NO_BOUND && !they_fit) {
        overflowed = last;
        return;
    }
    Span span = span_of(kept.first, last);
    Sweep sweep = sweep_over(span);
    [[dont_unroll]] for (uint item = sweep.begin + thread_id(); item < sweep.end; item += WORKGROUP_SIZE) {
        Pack pack = read_item(sweep, item);
        uint members = members_of(pack, span);
        if (members == 0u) continue;
        uint slot = claim(1u, bit_count(members)) - counted.y;
        if (slot + bit_count(members) > CAPACITY) break;
        [[dont_unroll]] for (; members != 0u; members &= members - 1u) candidates[slot++] = rank_in(pack, lowest_bit(members));
    }
    barrier();
    uint count = counters[1] - counted.y;
    counted.y += count;
    bool fits = count <= CAPACITY;
    ranked_count = fits ? count : 0u;
    ranked_last = fits ? last : WIDE_MOST;
    if (!fits) overflowed = last;
    sort_candidates();
}
// The two questions that filters ask, over any source. Both are collectives: of the workgroup, or
// of a subgroup that has every survivor among the candidates.

#define STEP_COUNT 256u
#define STEP_MASS 512u
#define STEP_DEPTH 1024u
#define STEP_SPREAD 2048u
#define STEP_ENDS 4096u
#define STEP_NEAR 8192u
#define STEP_PROPOSED 16384u
#define STEP_COMMIT 32768u
#define SPREAD_BITS 20u

struct Totals {
    uint count;
    uvec2 mass;
    uvec2 depth;    // the sum of mass * -z; for STEP_SPREAD, of the distances from the best
    uvec2 squares;  // of those distances
    Span ends;      // the ranks that really occur
};

float centre;  // typical-p measures distance from z = -centre

// Larger for tokens that are nearer.
DEVICE uint nearness_of(uint key) { return ~(floatBitsToUint(saturate(add(z_of(key), centre))) & ~SIGN); }

DEVICE float gap_to(uint key) { return saturate(sub(score_of(best_key), score_of(key))); }

// The power of two that brings the last survivor's distance from the best to SPREAD_BITS bits.
DEVICE uint spread_exponent() {
    return min(SPREAD_BITS + 253u - (floatBitsToUint(gap_to(kept.last.y)) >> 23), 253u);
}

DEVICE uvec2 end_of_run(uvec2 first, uint run) { return uvec2(first.x - (run - 1u), first.y); }

DEVICE void add_to_totals(INOUT(Totals) totals, uvec2 rank, uint run, uint wanted, uint least_nearness) {
    if ((wanted & STEP_NEAR) != 0u && nearness_of(rank.y) < least_nearness) return;
    totals.count += run;
    if ((wanted & STEP_MASS) != 0u) {
        float z = z_of(rank.y), weight = exact_exp(z);
        totals.mass = wide_add(totals.mass, wide_times(to_fixed(weight), run));
        if ((wanted & STEP_DEPTH) != 0u) totals.depth = wide_add(totals.depth, wide_times(to_fixed(mul(weight, -z)), run));
    } else if ((wanted & STEP_SPREAD) != 0u) {
        uint steps = uint(add(saturate(mul(gap_to(rank.y), uintBitsToFloat(spread_exponent() << 23))), 0.5f));
        totals.depth = wide_add(totals.depth, uvec2(steps * run, 0u));
        totals.squares = wide_add(totals.squares, wide_product(steps, steps * run));
    } else {
        totals.ends = span_of(wide_max(totals.ends.first, rank), wide_min(totals.ends.last, end_of_run(rank, run)));
    }
}

DEVICE Totals no_totals() {
    Totals totals;
    totals.count = 0u;
    totals.mass = totals.depth = totals.squares = WIDE_ZERO;
    totals.ends = span_of(WIDE_ZERO, WIDE_MOST);
    return totals;
}

// Whether the last merge has summed, tile by tile, just what is wanted.
DEVICE bool tiles_have(Span span, uint wanted) {
    bool everything = wide_equal(span.first, WIDE_MOST) && wide_equal(span.last, down_to(LOWEST_KEY));
    bool mass_only = (wanted & (STEP_COUNT | STEP_MASS | STEP_DEPTH)) == STEP_MASS;
    return whole_row && vocab > run_length && everything && mass_only && scale == row_mass_scale;
}

DEVICE uvec2 sum_of_tiles() {
    uvec2 mass = WIDE_ZERO;
    [[dont_unroll]] for (uint i = thread_id(); i * run_length < vocab; i += WORKGROUP_SIZE)
        mass = wide_add(mass, stored_rank(tile_masses_at(), i));
    return workgroup_sum(mass);
}

// `wanted` has STEP_ bits, with at most one of MASS, SPREAD and ENDS.
DEVICE Totals workgroup_totals(Span span, uint wanted, uint least_nearness) {
    Totals totals = no_totals();
    if (tiles_have(span, wanted)) {
        totals.mass = sum_of_tiles();
        return totals;
    }
    if (is_ranked(span.last)) {
        [[dont_unroll]] for (uint i = thread_id(), run = 1u; i < ranked_count; i += WORKGROUP_SIZE) {
            uvec2 rank = ranked(i);
            if (wide_less(rank, span.last)) break;
            if (wide_less(span.first, rank)) continue;
            add_to_totals(totals, rank, run, wanted, least_nearness);
        }
    } else {
        Sweep sweep = sweep_over(span);
        [[dont_unroll]] for (uint item = sweep.begin + thread_id(); item < sweep.end; item += WORKGROUP_SIZE) {
            Pack pack = read_item(sweep, item);
            uint members = members_of(pack, span), run = true && is_run(pack, members) ? PACK : 1u;
            [[dont_unroll]] for (uint left = run == 1u ? members : 1u; left != 0u; left &= left - 1u) {
                uvec2 rank = rank_in(pack, lowest_bit(left));
                add_to_totals(totals, rank, run, wanted, least_nearness);
            }
        }
    }
    if ((wanted & STEP_COUNT) != 0u) totals.count = workgroup_sum(uvec2(totals.count, 0u)).x;
    if ((wanted & STEP_MASS) != 0u) totals.mass = workgroup_sum(totals.mass);
    if ((wanted & (STEP_DEPTH | STEP_SPREAD)) != 0u) totals.depth = workgroup_sum(totals.depth);
    if ((wanted & STEP_SPREAD) != 0u) totals.squares = workgroup_sum(totals.squares);
    if ((wanted & STEP_ENDS) != 0u) {
        totals.ends.first = workgroup_max(totals.ends.first);
        totals.ends.last = wide_not(workgroup_max(wide_not(totals.ends.last)));
    }
    return totals;
}

// `wanted` has STEP_ bits, with at most one of MASS, SPREAD and ENDS.
DEVICE Totals subgroup_totals(Span span, uint wanted, uint least_nearness) {
    Totals totals = no_totals();
    [[dont_unroll]] for (uint i = lane_id(), run = 1u; i < ranked_count; i += subgroup_width()) {
        uvec2 rank = candidate(i);
        if (wide_less(rank, span.last)) break;
        if (wide_less(span.first, rank)) continue;
        add_to_totals(totals, rank, run, wanted, least_nearness);
    }
    if ((wanted & STEP_COUNT) != 0u) totals.count = subgroup_sum(uvec2(totals.count, 0u)).x;
    if ((wanted & STEP_MASS) != 0u) totals.mass = subgroup_sum(totals.mass);
    if ((wanted & (STEP_DEPTH | STEP_SPREAD)) != 0u) totals.depth = subgroup_sum(totals.depth);
    if ((wanted & STEP_SPREAD) != 0u) totals.squares = subgroup_sum(totals.squares);
    if ((wanted & STEP_ENDS) != 0u) {
        totals.ends.first = subgroup_max(totals.ends.first);
        totals.ends.last = wide_not(subgroup_max(wide_not(totals.ends.last)));
    }
    return totals;
}

#define NO_CUT 0u
#define BY_RANK 1u
#define BY_SCORE 2u  // ties stay
#define BY_NEARNESS 3u  // ties stay

struct Cut { uint order; bool by_mass; uvec2 target; };

DEVICE Cut cut_at_count(uint order, uint count) {
    Cut cut;
    cut.order = order;
    cut.by_mass = false;
    cut.target = uvec2(count, 0u);
    return cut;
}

// `fraction` is in units of 2^-32.
DEVICE Cut cut_at_share(uint order, uvec2 mass, uint fraction) {
    uvec2 low = wide_product(mass.x, fraction);
    Cut cut;
    cut.order = order;
    cut.by_mass = true;
    cut.target = wide_add(wide_product(mass.y, fraction), wide_add(uvec2(low.y, 0u), uvec2(uint(low.x != 0u), 0u)));
    cut.target = wide_max(cut.target, uvec2(1u, 0u));
    return cut;
}

DEVICE uvec2 weight_of(Cut cut, uint key) { return cut.by_mass ? mass_of(key) : uvec2(1u, 0u); }

// The rank at which the sorted tokens reach the target, or zero.
DEVICE uvec2 workgroup_scan_ranked(Cut cut) {
    if (ranked_count == 0u) return WIDE_ZERO;
    if (!cut.by_mass && !wide_less(kept.first, ranked(0u)))
        return cut.target.x <= ranked_count ? ranked(cut.target.x - 1u) : WIDE_ZERO;
    uvec2 reached = WIDE_ZERO;
    bool searching = true;
    [[dont_unroll]] for (uint first = 0u; searching; first += WORKGROUP_SIZE) {
        uint i = first + thread_id();
        uvec2 rank = i < ranked_count ? ranked(i) : WIDE_ZERO, weight = WIDE_ZERO;
        if (holds(kept, rank)) weight = weight_of(cut, rank.y);
        Scan scan = workgroup_scan(weight, true);
        reached = either_wide(wide_less(wide_add(scan.ahead, weight), cut.target), WIDE_ZERO, rank);
        bool short_of = wide_less(scan.total, cut.target), more = first + WORKGROUP_SIZE < ranked_count;
        bool past = wide_less(ranked(first), kept.last);
        searching = short_of && more && !past;
        cut.target = wide_sub(cut.target, scan.total);
    }
    return workgroup_max(reached);
}

// The rank at which the sorted tokens reach the target, or zero.
DEVICE uvec2 subgroup_scan_ranked(Cut cut) {
    if (ranked_count == 0u) return WIDE_ZERO;
    if (!cut.by_mass && !wide_less(kept.first, candidate(0u)))
        return cut.target.x <= ranked_count ? candidate(cut.target.x - 1u) : WIDE_ZERO;
    uvec2 reached = WIDE_ZERO;
    bool searching = true;
    [[dont_unroll]] for (uint first = 0u; searching; first += subgroup_width()) {
        uint i = first + lane_id();
        uvec2 rank = i < ranked_count ? candidate(i) : WIDE_ZERO, weight = WIDE_ZERO;
        if (holds(kept, rank)) weight = weight_of(cut, rank.y);
        Scan scan = subgroup_scan(weight, true);
        reached = either_wide(wide_less(wide_add(scan.ahead, weight), cut.target), WIDE_ZERO, rank);
        bool short_of = wide_less(scan.total, cut.target), more = first + subgroup_width() < ranked_count;
        bool past = wide_less(candidate(first), kept.last);
        searching = short_of && more && !past;
        cut.target = wide_sub(cut.target, scan.total);
    }
    return subgroup_max(reached);
}

// A token's place in the cut's order: the larger one comes first.
DEVICE uvec2 place_of(Cut cut, uvec2 rank) {
    return cut.order == BY_RANK ? rank : uvec2(cut.order == BY_SCORE ? rank.y : nearness_of(rank.y), 0u);
}

// One thread's share of a pass of radix selection. Neighbours often share a bin, and then an atomic.
struct Pass { Span range; uvec2 origin; uint shift; Span seen; uint bin; uvec2 weight; };

DEVICE void add_to_pass(INOUT(Pass) pass, Cut cut, uvec2 rank, uint run) {
    uvec2 place = place_of(cut, rank);
    if (!holds(pass.range, place)) return;
    uvec2 last_place = cut.order == BY_RANK ? end_of_run(place, run) : place;
    pass.seen = span_of(wide_max(pass.seen.first, place), wide_min(pass.seen.last, last_place));
    uint bin = wide_bits_from(wide_sub(pass.origin, place), pass.shift);
    if (bin != pass.bin) {
        histogram_add(pass.bin, pass.weight);
        pass.bin = bin;
        pass.weight = WIDE_ZERO;
    }
    pass.weight = wide_add(pass.weight, wide_times(weight_of(cut, rank.y), run));
}

// The place at which the survivors reach the target, or zero. Each pass narrows the range by a factor
// of the workgroup's size, and to what it saw there, so 64 bits take at most eight.
DEVICE uvec2 select_by_radix(Cut cut) {
    Span range = span_of(wide_min(kept.first, uvec2(ALL_BITS, best_key)), kept.last);
    if (cut.order == BY_RANK) range.last.x = max(range.last.x, ~(vocab - 1u));
    if (cut.order == BY_SCORE) range = span_of(uvec2(best_key, 0u), uvec2(kept.last.y, 0u));
    if (cut.order == BY_NEARNESS) range = span_of(uvec2(ALL_BITS, 0u), uvec2(SIGN, 0u));
    uint bin_bits = bit_length(WORKGROUP_SIZE) - 1u;
    [[dont_unroll]] while (wide_less(range.last, range.first)) {
        Pass pass;
        pass.origin = uvec2(range.first.x | (PACK - 1u), range.first.y);  // so that no pack straddles wide bins
        uvec2 width = wide_sub(pass.origin, range.last);
        pass.range = range;
        pass.shift = max(wide_bit_length(width), bin_bits) - bin_bits;
        pass.seen = span_of(WIDE_ZERO, WIDE_MOST);
        pass.bin = 0u;
        pass.weight = WIDE_ZERO;
        Span span = kept;
        if (cut.order == BY_RANK) span = range;
        if (is_ranked(span.last)) {
            [[dont_unroll]] for (uint i = thread_id(), run = 1u; i < ranked_count; i += WORKGROUP_SIZE) {
                uvec2 rank = ranked(i);
                if (wide_less(rank, span.last)) break;
                if (wide_less(span.first, rank)) continue;
                add_to_pass(pass, cut, rank, run);
            }
        } else {
            Sweep sweep = sweep_over(span);
            [[dont_unroll]] for (uint item = sweep.begin + thread_id(); item < sweep.end; item += WORKGROUP_SIZE) {
                Pack pack = read_item(sweep, item);
                uint members = members_of(pack, span), run = (cut.order != BY_RANK || pass.shift >= 3u) && is_run(pack, members) ? PACK : 1u;
                [[dont_unroll]] for (uint left = run == 1u ? members : 1u; left != 0u; left &= left - 1u) {
                    uvec2 rank = rank_in(pack, lowest_bit(left));
                    add_to_pass(pass, cut, rank, run);
                }
            }
        }
        histogram_add(pass.bin, pass.weight);
        Crossing crossing = histogram_crossing(cut.target);
        if (!crossing.found) return WIDE_ZERO;
        cut.target = wide_sub(cut.target, crossing.ahead);
        uvec2 near = wide_shifted(crossing.bin, pass.shift);
        uvec2 far = wide_min(wide_add(near, wide_sub(wide_shifted(1u, pass.shift), uvec2(1u, 0u))), width);
        range.last = wide_max(wide_sub(pass.origin, far), wide_not(workgroup_max(wide_not(pass.seen.last))));
        range.first = wide_min(wide_sub(pass.origin, near), workgroup_max(pass.seen.first));
    }
    return range.last;
}

// Where the survivors, taken in the cut's order, reach its target: a rank, or in .x a nearness.
// If they never do, the answer lies beyond them all.
DEVICE uvec2 workgroup_cut(Cut cut) {
    if (cut.order != BY_NEARNESS) {
        uvec2 rank = workgroup_scan_ranked(cut);
        if (rank.y != 0u || is_ranked(kept.last)) return cut.order == BY_SCORE ? down_to(rank.y) : rank;
    }
    uvec2 place = select_by_radix(cut);
    return cut.order == BY_SCORE ? down_to(place.x) : place;
}

// Never by nearness.
DEVICE uvec2 subgroup_cut(Cut cut) {
    uvec2 rank = subgroup_scan_ranked(cut);
    return cut.order == BY_SCORE ? down_to(rank.y) : rank;
}

// The rank down to which candidates would answer the cut.
DEVICE uvec2 reach_of(Cut cut) {
    if (cut.order == BY_NEARNESS || is_ranked(kept.last)) return kept.last;
    return wide_max(kept.last, down_to(cut.by_mass ? bound_for_mass(cut.target) : bound_for_count(own_maxima(), cut.target.x)));
}
// The stages, as steps that share one call of each query. gpusample/chains.py lists a row's
// steps, and gpusample/reference/filters.py is what they must match.

#define OP_MEASURE 0u
#define OP_DRAW 1u
#define OP_FIRST 2u
#define OP_TEMPERATURE 3u
#define OP_DYNATEMP 4u
#define OP_SIGMA 5u
#define OP_TOP_K 6u
#define OP_TOP_P 7u
#define OP_MIN_P 8u
#define OP_TYPICAL 9u
#define OP_EPSILON 10u
#define OP_ETA 11u
#define OP_TOSS 12u
#define OP_XTC 13u
#define OP_XTC_DROP 14u
#define OP_KEEP 15u
#define OP_KEEP_TYPICAL 16u
#define OP_SETTLE 17u
#define OP_BITS 0xffu
#define MEASURES (STEP_COUNT | STEP_MASS | STEP_ENDS)

Totals totals;   // from the last step that measured
uvec2 proposed;  // the end that a stage asks for, which min_keep may move
uint everyone;   // the survivors' count before XTC
bool decided;    // kept.last is the only survivor

DEVICE float total_weight() { return from_fixed(totals.mass); }
DEVICE float mean_depth() { return mul(from_fixed(totals.depth), reciprocal(total_weight())); }
DEVICE uvec2 down_to_weight(float weight) { return down_to(key_above(exact_log(saturate(weight)))); }

DEVICE float dynamic_temperature() {
    float entropy = add(exact_log(total_weight()), mean_depth());
    float ratio = min(mul(entropy, reciprocal(exact_log(float(totals.count)))), 1.0f);
    float share = row_dynatemp_exponent == 0.0f ? 1.0f : 0.0f;
    if (ratio > 0.0f) share = exact_exp(saturate(mul(row_dynatemp_exponent, exact_log(ratio))));
    return saturate(add(row_dynatemp_low, saturate(mul(row_dynatemp_span, share))));
}

DEVICE float deviation() {
    if (gap_to(kept.last.y) == 0.0f) return 0.0f;
    // Moving the integer sums to a point near their mean is exact, and leaves nothing to cancel.
    float per_token = reciprocal(float(totals.count));
    uint origin = uint(mul(to_float(totals.depth), per_token));
    uvec2 offset = wide_sub(totals.depth, wide_product(origin, totals.count));
    uvec2 twice = wide_add(totals.depth, offset);
    uvec2 squares = wide_sub(totals.squares, wide_times(twice, origin));
    float mean = mul(float(int(offset.x)), per_token);
    float variance = sub(mul(to_float(squares), per_token), mul(mean, mean));
    if (variance <= 0.0f) return 0.0f;
    return saturate(mul(exact_sqrt(variance), uintBitsToFloat((254u - spread_exponent()) << 23)));
}

DEVICE Cut first_only() {
    decided = true;
    return cut_at_count(BY_RANK, 1u);
}

// A stage's own part. It changes the survivors, proposes an end, or returns a cut to find one.
DEVICE Cut apply(uint op) {
    Cut cut = cut_at_count(NO_CUT, 0u);
    switch (op) {
    case OP_FIRST:
        cut = first_only();
        break;
    case OP_TEMPERATURE:
        scale = row_scale;
        temperature = row_temperature;
        break;
    case OP_DYNATEMP: {
        float chosen = totals.count > 1u ? dynamic_temperature() : temperature;
        if (chosen == 0.0f) {
            cut = first_only();
        } else {
            proposed = kept.last;
            temperature = max(chosen, 1.0e-37f);
            scale = reciprocal(temperature);
        }
        break;
    }
    case OP_SIGMA:
        proposed = down_to(key_within(saturate(mul(-row_sigmas, deviation()))));
        break;
    case OP_TOP_K:
        cut = cut_at_count(BY_SCORE, row_top_k);
        break;
    case OP_TOP_P:
        cut = cut_at_share(BY_RANK, totals.mass, row_top_p);
        break;
    case OP_MIN_P:
        proposed = down_to(key_above(row_log_min_p));
        break;
    case OP_TYPICAL:
        centre = mean_depth();
        cut = cut_at_share(BY_NEARNESS, totals.mass, row_typical_p);
        break;
    case OP_EPSILON:
        proposed = down_to_weight(mul(row_epsilon, total_weight()));
        break;
    case OP_ETA:
        proposed = down_to_weight(min(mul(row_eta, total_weight()), mul(row_sqrt_eta, exact_exp(-mean_depth()))));
        break;
    case OP_XTC:
        everyone = totals.count;
        proposed = down_to_weight(mul(row_xtc_threshold, total_weight()));
        break;
    case OP_XTC_DROP:
        if (totals.count > 1u && everyone - (totals.count - 1u) >= row_min_keep) {
            kept.first = totals.ends.last;
            best_key = kept.first.y;
        }
        proposed = WIDE_MOST;
        break;
    case OP_KEEP:
        if (row_min_keep > 1u || proposed.y > best_key) cut = cut_at_count(BY_RANK, row_min_keep);
        break;
    case OP_KEEP_TYPICAL:
        cut = cut_at_count(BY_NEARNESS, row_min_keep);
        break;
    case OP_SETTLE:
        kept = totals.ends;
        best_key = kept.first.y;
        proposed = WIDE_MOST;
        break;
    }
    return cut;
}

// Where min-p ends the survivors, when no stage before it moves the best token.
DEVICE uvec2 min_p_end() {
    if (row_has(FLAG_MIN_P_AFTER_TEMPERATURE)) apply(OP_TEMPERATURE);
    apply(OP_MIN_P);
    keep_everything(best_key);
    return proposed;
}

DEVICE bool xtc_applies() { return coin(STREAM_XTC) < row_xtc_probability; }

// A collective. Without `measuring`, it only gathers the candidates that the step would measure.
DEVICE void workgroup_step(uint bits, bool measuring) {
    Cut cut = apply(bits & OP_BITS);
    if (cut.order != NO_CUT || (bits & MEASURES) != 0u) {
        Span span = kept;
        if ((bits & STEP_PROPOSED) != 0u) span.last = wide_max(kept.last, proposed);
        uvec2 reach = cut.order != NO_CUT ? reach_of(cut) : span.last;
        if (!is_ranked(reach)) narrow(own_maxima(), reach, false);
        if (cut.order != NO_CUT) proposed = wide_min(proposed, workgroup_cut(cut));
        else if (measuring) totals = workgroup_totals(span, bits, proposed.x);
    }
    if ((bits & STEP_COMMIT) != 0u) {
        kept.last = wide_max(kept.last, proposed);
        proposed = WIDE_MOST;
    }
}

// A collective. Without `measuring`, it only gathers the candidates that the step would measure.
DEVICE void subgroup_step(uint bits, bool measuring) {
    Cut cut = apply(bits & OP_BITS);
    if (cut.order != NO_CUT || (bits & MEASURES) != 0u) {
        Span span = kept;
        if ((bits & STEP_PROPOSED) != 0u) span.last = wide_max(kept.last, proposed);
        if (cut.order != NO_CUT) proposed = wide_min(proposed, subgroup_cut(cut));
        else if (measuring) totals = subgroup_totals(span, bits, proposed.x);
    }
    if ((bits & STEP_COMMIT) != 0u) {
        kept.last = wide_max(kept.last, proposed);
        proposed = WIDE_MOST;
    }
}

// Collectives. They leave the survivors ready to draw from, and if `measured` their total in `totals`.
DEVICE void workgroup_filter(bool measured) {
    proposed = WIDE_MOST;
    decided = false;
    bool drawing = false;
    [[dont_unroll]] for (uint at = CHAIN_AT; !drawing; at++) {
        uint bits = record[at], op = bits & OP_BITS;
        veil = bits >> 31;
        drawing = op == OP_DRAW;
        if (op == OP_TOSS && !xtc_applies()) at += 3u;
        workgroup_step(bits, measured || !drawing);
    }
    veil = 0u;
}

// For stages in the usual order. With the steps as constants, most of their branches fold away.
DEVICE void subgroup_filter(bool measured) {
    proposed = WIDE_MOST;
    decided = false;
    if ((row_usual_stages & 1u) != 0u) {  // temperature
        subgroup_step(3u, true);
    }
    if ((row_usual_stages & 2u) != 0u) {  // top_k
        subgroup_step(32774u, true);
    }
    if ((row_usual_stages & 4u) != 0u) {  // top_p
        subgroup_step(512u, true);
        subgroup_step(32775u, true);
    }
    if ((row_usual_stages & 8u) != 0u) {  // min_p
        subgroup_step(32776u, true);
    }
    if ((row_usual_stages & 16u) != 0u && xtc_applies()) {  // xtc
        subgroup_step(12u, true);
        subgroup_step(768u, true);
        subgroup_step(20749u, true);
        subgroup_step(14u, true);
    }
    if ((row_usual_stages & 32u) != 0u) {  // temperature
        subgroup_step(3u, true);
    }
    if ((row_usual_stages & 64u) != 0u) {  // first
        subgroup_step(32770u, true);
    }
    if (measured) subgroup_step(513u, true);
}
// The Gumbel draw, and the test of a drafted token. It mirrors gpusample/reference/draw.py.

struct Winner { uint value; uvec2 rank; };  // the value is ordered(z + noise), or 0 if nobody won

SHARED uint leading_values[2u * MOST_SUBGROUPS];
SHARED uvec2 shared_draft;

DEVICE Winner winner_of(uint value, uvec2 rank) {
    Winner winner;
    winner.value = value;
    winner.rank = rank;
    return winner;
}

DEVICE Winner better_of(Winner a, Winner b) {
    bool first = a.value > b.value || (a.value == b.value && wide_less(b.rank, a.rank));
    return winner_of(first ? a.value : b.value, first ? a.rank : b.rank);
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
        [[dont_unroll]] for (uint i = lane_id() + subgroup_width(); i < subgroup_count(); i += subgroup_width())
            leader = better_of(leader, winner_of(leading_values[partials_at + i], partials[partials_at + i]));
    }
    return subgroup_winner(leader);
}

// The column that the draft proposes here. It is outside the vocabulary if the draft has ended.
DEVICE uint drafted_column() {
    return draft_index() + 1u < positions ? given_token(draft_index()) - vocab_start : NO_TOKEN;
}

DEVICE float draft_probability(uint column) {
    uint row = group_y() * (positions - 1u) + draft_index();
    return max(sanitize(draft_probs[draft_probs_at + row * draft_probs_stride + column]), 0.0f);
}

DEVICE bool tests_draft() { return FULL != 0u && has_option(OPTION_DRAFT_PROBS) && drafted_column() < vocab; }
DEVICE Dice drawing_dice() { return row_dice(tests_draft() ? STREAM_RESIDUAL : STREAM_DRAW); }
DEVICE float noise_of(Dice dice, uvec2 rank) { return gumbel(noise_bits(dice, vocab_start + ~rank.x)); }
DEVICE uint perturbed(float z, float noise) { return ordered(saturate(add(z, noise))); }

// The draft's key, and as float bits the probability that it must exceed.
DEVICE uvec2 read_draft() {
    uint column = drafted_column(), logit = one_of_logits(column);
    float needed = saturate(mul(coin(STREAM_ACCEPT), draft_probability(column)));
    return uvec2(key_from(logit, column, NO_ENTRY), floatBitsToUint(needed));
}

// By all subgroups but the first, which meanwhile filters. The list of chunks has served, and takes the noise.
DEVICE void roll_for_candidates() {
    [[dont_unroll]] for (uint i = thread_id() - subgroup_width(); i < ranked_count; i += WORKGROUP_SIZE - subgroup_width())
        chunk_list[i] = floatBitsToUint(noise_of(drawing_dice(), candidate(i)));
    if (thread_id() == WORKGROUP_SIZE - 1u && tests_draft()) shared_draft = read_draft();
}

// The high word bounds a token's noise, so few need the low word and the logarithms.
DEVICE bool may_reach(float least, float z, uint high_word) {
    return z + LN_2 * (32.0f - noise_depth(high_word)) + 0.001f >= least;
}

// With `inverse_total`, the draw is from what the target has in excess of the drafter.
DEVICE void contend(INOUT(Winner) leader, uvec2 rank, float noise, float inverse_total) {
    float z = z_of(rank.y);
    if (FULL != 0u && inverse_total != 0.0f) {
        float excess = saturate(sub(probability_of(rank.y, inverse_total), draft_probability(~rank.x)));
        if (excess <= 0.0f) return;
        z = exact_log(excess);
    }
    leader = better_of(leader, winner_of(perturbed(z, noise), rank));
}

// This thread's best among the survivors in the raw row. The whole workgroup calls it.
DEVICE Winner contend_raw(Dice dice, float least, float inverse_total) {
    Winner leader = winner_of(0u, WIDE_ZERO);
    Sweep sweep = sweep_over(kept);
    [[dont_unroll]] for (uint first = sweep.begin; first < sweep.end; first += WORKGROUP_SIZE) {
        if (first + thread_id() < sweep.end) {
            Pack pack = read_item(sweep, first + thread_id());
            HighWords high = high_words(dice, vocab_start + pack.column);
            uint hopeful = 0u;
            UNROLL for (uint i = 0u; i < PACK; i++) {
                // The slack covers the scores that count as 0.
                float gap = sub(min(uintBitsToFloat(pack.scores.bits[i]), HUGE), score_of(best_key)) + 4e-38f;
                if (may_reach(least, max(gap * scale, -HUGE), high.word[i])) hopeful |= 1u << i;
            }
            if (hopeful != 0u) hopeful &= members_of(pack, kept);
            [[dont_unroll]] for (; hopeful != 0u; hopeful &= hopeful - 1u) {
                uvec2 rank = rank_in(pack, lowest_bit(hopeful));
                contend(leader, rank, noise_of(dice, rank), inverse_total);
            }
        }
        least = score_of(max(ordered(least), lanes_max(leader.value)));
    }
    return leader;
}

// Collectives: the survivor with the largest z + noise.
DEVICE Winner workgroup_draw(float inverse_total) {
    Dice dice = drawing_dice();
    float least = inverse_total != 0.0f ? -HUGE : LEAST_NOISE;  // the winner reaches this
    if (!is_ranked(kept.last)) return workgroup_winner(contend_raw(dice, least, inverse_total));
    Winner leader = winner_of(0u, WIDE_ZERO);
    [[dont_unroll]] for (uint i = thread_id(), run = 1u; i < ranked_count; i += WORKGROUP_SIZE) {
        uvec2 rank = ranked(i);
        if (wide_less(rank, kept.last)) break;
        if (wide_less(kept.first, rank)) continue;
        if (z_of(rank.y) + MOST_NOISE < least) break;
        contend(leader, rank, noise_of(dice, rank), inverse_total);
    }
    return workgroup_winner(leader);
}

// After roll_for_candidates.
DEVICE Winner subgroup_draw(float inverse_total) {
    Winner leader = winner_of(0u, WIDE_ZERO);
    [[dont_unroll]] for (uint i = lane_id(), run = 1u; i < ranked_count; i += subgroup_width()) {
        uvec2 rank = candidate(i);
        if (wide_less(rank, kept.last)) break;
        if (wide_less(kept.first, rank)) continue;
        contend(leader, rank, uintBitsToFloat(chunk_list[i]), inverse_total);
    }
    return subgroup_winner(leader);
}

// A collective: draws from the survivors. With the drafter's probabilities the draft is tested first.
DEVICE uvec2 workgroup_choose(INOUT(bool) passed) {
    float inverse_total = 0.0f;
    if (tests_draft()) {
        inverse_total = reciprocal(total_weight());
        uvec2 draft = read_draft(), rank = rank_of(draft.x, drafted_column());
        passed = holds(kept, rank) && uintBitsToFloat(draft.y) < probability_of(rank.y, inverse_total);
        if (passed) return rank;
    }
    if (decided) return kept.last;
    [[dont_unroll]] while (true) {
        Winner winner = workgroup_draw(inverse_total);
        if (FULL == 0u || winner.value != 0u || inverse_total == 0.0f) return winner.rank;
        inverse_total = 0.0f;  // the target exceeds the drafter nowhere
    }
}

// A collective: draws from the survivors. With the drafter's probabilities the draft is tested first.
DEVICE uvec2 subgroup_choose(INOUT(bool) passed) {
    float inverse_total = 0.0f;
    if (tests_draft()) {
        inverse_total = reciprocal(total_weight());
        uvec2 draft = shared_draft, rank = rank_of(draft.x, drafted_column());
        passed = holds(kept, rank) && uintBitsToFloat(draft.y) < probability_of(rank.y, inverse_total);
        if (passed) return rank;
    }
    if (decided || wide_equal(kept.last, candidate(0u))) return kept.last;
    [[dont_unroll]] while (true) {
        Winner winner = subgroup_draw(inverse_total);
        if (FULL == 0u || winner.value != 0u || inverse_total == 0.0f) return winner.rank;
        inverse_total = 0.0f;  // the target exceeds the drafter nowhere
    }
}


// The shortcut for rows whose filters give no bound. `prepare` has bounded each chunk's best perturbed
// score, so the unfiltered winner lies in a few chunks. Top-p then only has to be tested on it: if it
// lies outside the nucleus, so does everything behind it, and the race is run again among those ahead.
// That gives the token that filtering first would. Whatever the bounds leave open goes to the exact path.

#define RACE_MARGIN 2.0f
#define RACE_ROUNDS 16u
#define INSIDE 0u
#define OUTSIDE 1u
#define UNDECIDED 2u

DEVICE uint race_bounds() { return scratch_at() + MAXIMA_AT + chunks + most_loose; }
DEVICE uint race_masses() { return race_bounds() + chunks + most_loose; }
DEVICE float rough_weight(float score) { return rough_exp2(sub(score, score_of(best_key)) * (row_mass_scale * LOG2_E)); }

// This thread's share of the weight ahead of a token, and of the rest, in the chunks that reach it.
DEVICE uvec2 weigh_around(uvec2 tested) {
    Sweep sweep = sweep_over(span_of(WIDE_MOST, tested));
    uint tying = least_order(tested.y), beating = least_order(tested.y + 1u);
    float ahead = 0.0f, rest = 0.0f;
    [[dont_unroll]] for (uint item = thread_id(); item < sweep.end; item += WORKGROUP_SIZE) {
        Pack pack = read_item(sweep, item);
        drop_nans(pack.scores);
        float pack_ahead = 0.0f, pack_rest = 0.0f;
        UNROLL for (uint i = 0u; i < PACK; i++) {
            float weight = rough_weight(uintBitsToFloat(pack.scores.bits[i]));
            bool is_ahead = order_of(pack.scores.bits[i]) >= (pack.column + i < ~tested.x ? tying : beating);
            if (is_ahead) pack_ahead += weight; else pack_rest += weight;
        }
        ahead += pack_ahead;
        rest += pack_rest;
    }
    return floats(ahead, rest);
}

// A collective: whether less than top_p of the mass is ranked ahead of this token.
DEVICE uint test_nucleus(uvec2 tested) {
    float error = 4e-5f + 6e-8f * float(vocab / (PACK * WORKGROUP_SIZE));
    float dust = float(vocab) * 9.094947e-13f;  // the exact masses are rounded
    float inner = float(row_top_p) * 2.3283064e-10f, outer = (float(~row_top_p) + 1.0f) * 2.3283064e-10f;
    float weight = rough_weight(score_of(tested.y));
    float behind = float(PACK << chunk_shift) * weight;  // the most that a chunk can have behind it
    float reaching = 0.0f, others = 0.0f, least = 0.0f;
    [[dont_unroll]] for (uint lot = 0u; lot < chunk_count; lot += LOT_SPAN) {
        ChunkWords keys = neighbouring_words(maxima, lot), relative = neighbouring_words(race_masses(), lot);
        float firsts[CHUNKS_AT_ONCE], sum = 0.0f;
        UNROLL for (uint i = 0u; i < CHUNKS_AT_ONCE; i++) {
            firsts[i] = rough_weight(score_or_least(keys.word[i]));
            sum += firsts[i] * uintBitsToFloat(relative.word[i]);
        }
        if (lot_maximum(keys) >= tested.y) {  // in few subgroups
            sum = 0.0f;
            UNROLL for (uint i = 0u; i < CHUNKS_AT_ONCE; i++) {
                float mass = firsts[i] * uintBitsToFloat(relative.word[i]);
                if (keys.word[i] >= tested.y) reaching += mass; else sum += mass;
                if (keys.word[i] > tested.y) least += max(firsts[i], mass - behind);
            }
        }
        others += sum;
    }
    float total = reaching + others;
    uvec2 margins = workgroup_sum_floats(floats(reaching - (inner - error) * total, least - (inner + error) * total));
    if (uintBitsToFloat(margins.x) < weight) return INSIDE;
    if (uintBitsToFloat(margins.y) > 0.0f) return OUTSIDE;

    // Both sides are sums of their own, so their errors are relative to these and not to the total.
    list_chunks(own_maxima(), tested.y);
    uvec2 sums = weigh_around(tested);
    sums = workgroup_sum_floats(add_floats(sums, floats(0.0f, listed_bound != NO_BOUND ? others : 0.0f)));
    float against = uintBitsToFloat(sums.x) * outer, towards = uintBitsToFloat(sums.y) * inner;
    return abs(against - towards) <= error * (against + towards) + dust ? UNDECIDED : against < towards ? INSIDE : OUTSIDE;
}

// A collective: the winner among the listed chunks' survivors that can reach `least`. A thread takes one
// token, and rolls its noise while the logit is on its way.
DEVICE Winner draw_listed(float least) {
    Dice dice = row_dice(STREAM_DRAW);
    Winner leader = winner_of(0u, WIDE_ZERO);
    uint tokens_each = PACK << chunk_shift;
    [[dont_unroll]] for (uint item = thread_id(); item < listed_count * tokens_each; item += WORKGROUP_SIZE) {
        uint chunk = chunk_list[item / PACK >> chunk_shift], part = item & (tokens_each - 1u);
        uint column = column_at(chunk, part);
        if (is_loose(chunk)) column = part == 0u ? loose_column(chunk) : vocab;
        if (column >= vocab) continue;
        uint logit = one_of_logits(column);
        uvec2 noise = noise_bits(dice, vocab_start + column);
        uvec2 rank = rank_of(key_from(logit, column, NO_ENTRY), column);
        float z = z_of(rank.y);
        if (holds(kept, rank) && may_reach(least, z, noise.y)) leader = better_of(leader, winner_of(perturbed(z, gumbel(noise)), rank));
    }
    return workgroup_winner(leader);
}

// A collective: the winner's rank, or zero.
DEVICE uvec2 race(OwnWords bounds, uint top_bound) {
    float best = score_of(best_key), top = score_of(top_bound), margin = RACE_MARGIN;
    if (abs(best) > 1e9f) return WIDE_ZERO;
    apply(OP_TEMPERATURE);
    [[dont_unroll]] for (uint turn = 0u; turn < RACE_ROUNDS; turn++) {
        // No token of an unlisted chunk can reach `least`, whatever the rounding of its bound.
        float threshold = top - margin * temperature - abs(top) * 2e-6f;
        float least = (threshold - best) * scale + (abs(threshold) + abs(best)) * 5e-7f * scale + 0.002f;
        list_chunks(bounds, ordered(threshold));
        if (listed_bound == NO_BOUND) break;
        listed_bound = NO_BOUND;  // the list is not by score
        Winner winner = draw_listed(least);
        if (winner.value < ordered(least)) {
            margin += RACE_MARGIN;
            continue;
        }
        uint verdict = row_has(FLAG_NUCLEUS) ? test_nucleus(winner.rank) : INSIDE;
        if (verdict != OUTSIDE) return verdict == INSIDE ? winner.rank : WIDE_ZERO;
        kept.last = just_ahead_of(winner.rank);
    }
    return WIDE_ZERO;
}
// What raw logprobs need before the drawn token is known: the row's total, and its first ranks. Every function
// with a barrier is a collective of the workgroup.

#define MAX_LOGPROBS 256u
#define SCOUTED_HEAD 4u
#define LIKELY_RANKS 32u  // the drawn token is mostly among them

DEVICE uint wanted_ranks() { return max(row_logprobs, LIKELY_RANKS); }

// Makes the logits as read the survivors, and returns their total. It mirrors gpusample/reference/logprobs.py.
DEVICE float open_raw_row() {
    open_source(true, false, 0u);
    own_best = own_maximum(first_words(maxima));
    keep_everything(workgroup_max_each(uvec2(own_best, 0u)).x);
    uvec2 mass = WIDE_ZERO;
    [[dont_unroll]] for (uint lot = 0u; lot < chunk_count; lot += LOT_SPAN) {
        ChunkWords keys = neighbouring_words(maxima, lot), sums = neighbouring_words(maxima + chunks, lot);
        UNROLL for (uint i = 0u; i < CHUNKS_AT_ONCE; i++) {
            float weight = short_exp(sub(score_or_least(keys.word[i]), score_of(best_key)));
            mass = wide_add(mass, to_fixed(mul(uintBitsToFloat(sums.word[i]), weight)));
        }
    }
    return from_fixed(workgroup_sum(mass));
}

// A quad of (best key, total, count, unused), then the ranks.
DEVICE uint scouted_quad() { return scratch_at() + raw_at + 2u * chunks >> 2; }
DEVICE uint scouted_ranks_quad() { return scouted_quad() + SCOUTED_HEAD / 4u; }

// Where launches cannot overlap, this runs beside finish, and saves the logprobs kernel most of its work.
DEVICE void scout() {
    open_row();
    await_previous();
    if (!row_has(FLAG_RAW_LOGPROBS)) return;
    float total = open_raw_row();
    if (best_key != 0u) {
        OwnWords own = own_maxima();
        narrow(own, down_to(bound_for_count(own, wanted_ranks())), false);
    }
    uint count = min(ranked_count, MAX_LOGPROBS), i = 2u * thread_id();
    if (i == 0u) scratch_quads[scouted_quad()] = uvec4(best_key, floatBitsToUint(total), count, 0u);
    if (i < count)
        scratch_quads[scouted_ranks_quad() + thread_id()] = uvec4(candidate(i).x, candidate(i).y, candidate(i + 1u).x, candidate(i + 1u).y);
}

// Takes over from the scout. False if it has too few ranks.
DEVICE bool resume_scouted(INOUT(float) total) {
    uvec4 head = scratch_quads[scouted_quad()];
    if (thread_id() < MAX_LOGPROBS) candidates[thread_id()] = scratch_pair(2u * scouted_ranks_quad() + thread_id());
    barrier();
    if (head.z < max(row_logprobs, 1u)) return false;
    open_source(true, false, 0u);
    keep_everything(head.x);
    own_best = head.x;  // too high, which costs a listing only time
    ranked_count = head.z;
    ranked_last = candidate(ranked_count - 1u);
    total = uintBitsToFloat(head.y);
    return true;
}
// Writing results. gpusample/result.py has their layout.

DEVICE uint result_row() { return first_row + group_y(); }
DEVICE uint result_index(uint position) { return result_row() * positions + position; }

DEVICE void publish(uint at, uint value) {
    results[at] = value;
    mirror_word(at, value);
}

DEVICE void publish_row(uint status, uint count) {
    publish(status_at + result_row(), status);
    publish(counts_at + result_row(), count);
}

// status_at is also the number of draws in the call.
DEVICE void write_logprob(uint position, uint bits, uint rank) {
    results[logprobs_at + result_index(position)] = bits;
    results[logprobs_at + status_at + result_index(position)] = rank;
}
DEVICE void write_top(uint position, uint i, uint token, uint bits) {
    uint at = logprobs_at + 2u * status_at + result_index(position) * top_n + i;
    results[at] = token;
    results[at + status_at * top_n] = bits;
}

// By the whole workgroup.
DEVICE void pad_logprobs(uint position) {
    if (thread_id() == 0u) write_logprob(position, MINUS_INFINITY_BITS, ALL_BITS);
    [[dont_unroll]] for (uint i = thread_id(); i < top_n; i += WORKGROUP_SIZE) write_top(position, i, NO_TOKEN, MINUS_INFINITY_BITS);
}
// One workgroup per row runs the filters and draws. For a plain step it also pushes the token. A second
// workgroup, if there is one, scouts for the logprobs kernel.

#define FEW_CANDIDATES 256u

SHARED uvec4 shared_progress;

struct Outcome { uint token; uint status; uint key; bool passed; };  // the key is 0 unless a token was drawn

// min_tokens yields when nothing else is allowed. Each thread mends the maxima that it alone reads.
DEVICE void release_stops() {
    holding = false;
    open_source(false, false, 0u);
    own_best = 0u;
    [[dont_unroll]] for (uint chunk = thread_id(); chunk < chunks; chunk += WORKGROUP_SIZE) {
        uint most = 0u;
        [[dont_unroll]] for (uint j = 0u; j < 1u << chunk_shift; j++) {
            Values keys = read_keys(chunk + j * chunks);
            UNROLL for (uint i = 0u; i < PACK; i++) most = max(most, keys.bits[i]);
        }
        scratch[maxima + chunk] = most;
        own_best = max(own_best, most);
    }
}

// Drops what the row's first filter is sure to drop, and makes the rest the candidates if they fit.
DEVICE void narrow_for_first_filter(OwnWords own) {
    if (row_first_count != 0u) kept.last = down_to(bound_for_count(own, row_first_count));
    narrow(own, kept.last, false);
}

// The row's best key and largest race bound. `own` has a racing row's bounds, and any other's maxima.
struct Prepared { uint best; uint bound; OwnWords own; bool has_nan; };

DEVICE bool may_race() { return has_option(OPTION_RACE) && row_has(FLAG_RACES); }

// A collective, which reads the row's record and progress, and prepare's output, in one round of loads.
DEVICE Prepared await_prepared() {
    uint record_word = find_row();
    await_progress();
    release_next();
    open_source(false, has_option(OPTION_SORTED), count_loose());
    uint nans = scratch_if(thread_id() * PREPARE_WORKGROUP < chunks, scratch_at() + nans_at + thread_id(), 0u);
    Prepared prepared;
    prepared.own = first_words(maxima);
    OwnWords bounds = prepared.own;
    if (has_option(OPTION_RACE)) {
        bounds = first_words(race_bounds());
        bounds.most = own_maximum(bounds);
    }
    prepared.own.most = own_best = own_maximum(prepared.own);
    [[dont_unroll]] for (uint i = thread_id() + WORKGROUP_SIZE; i * PREPARE_WORKGROUP < chunks; i += WORKGROUP_SIZE)
        nans |= scratch[scratch_at() + nans_at + i];

    // Through shared memory, the progress becomes the same for all threads in the compiler's eyes too.
    if (thread_id() == 0u) shared_progress = progress;
    share_record(record_word);
    // The flag rides along with the bound, which a row without a race leaves as garbage.
    uvec2 top = workgroup_max_each(uvec2(own_best, nans != 0u ? ALL_BITS : min(bounds.most, ALL_BITS - 1u)));
    progress = shared_progress;
    chunk_count = chunks + count_loose();
    prepared.best = top.x;
    prepared.has_nan = top.y == ALL_BITS;
    prepared.bound = prepared.has_nan ? workgroup_max_each(uvec2(bounds.most, 0u)).x : top.y;
    if (may_race()) prepared.own = bounds;
    return prepared;
}

DEVICE void decide(INOUT(Outcome) outcome, Prepared prepared) {
    bool measured = has_option(OPTION_MEASURED) || row_has(FLAG_PROCESSED_LOGPROBS), racing = may_race();
    if (prepared.has_nan) outcome.status = STATUS_NAN;
    if (FULL != 0u && prepared.best == 0u && holding) {
        release_stops();
        racing = false;
        prepared.own = own_maxima();
        prepared.best = workgroup_max_each(uvec2(own_best, 0u)).x;
    }
    if (prepared.best == 0u) {
        outcome.status |= STATUS_EMPTY;
        return;
    }

    start_afresh();
    keep_everything(prepared.best);
    bool narrows = !whole_row && row_has(FLAG_BOUNDED), passed = true;
    if ((racing || narrows) && row_has(FLAG_MIN_P_BOUNDS)) kept.last = min_p_end();
    uvec2 rank = WIDE_ZERO;
    if (racing) {
        rank = race(prepared.own, prepared.bound);
        if (rank.y == 0u) keep_everything(prepared.best);
    } else if (narrows) {
        narrow_for_first_filter(prepared.own);
        if (ranked_count == 1u && !has_option(OPTION_SUMMARY) && !measured) {
            rank = candidate(0u);
        } else if (is_ranked(kept.last) && ranked_count <= FEW_CANDIDATES && row_usual_stages != 0u) {
            // For a few candidates one subgroup is faster than all: it needs no barriers.
            if (in_first_subgroup()) subgroup_filter(measured); else roll_for_candidates();
            barrier();
            if (!in_first_subgroup()) return;
            rank = subgroup_choose(passed);
        }
    }
    if (rank.y == 0u) {
        start_afresh();
        workgroup_filter(measured);
        rank = workgroup_choose(passed);
    }
    outcome.token = vocab_start + ~rank.x;
    outcome.key = rank.y;
    if (is_stop(outcome.token)) outcome.status |= STATUS_STOP;
    else outcome.passed = passed && ~rank.x == drafted_column();
}

DEVICE void write_summary(Outcome outcome) {
    uint at = scratch_at();
    scratch[at + SUMMARY_TOKEN] = outcome.token;
    scratch[at + SUMMARY_STATUS] = outcome.status;
    scratch[at + SUMMARY_PASSED] = uint(outcome.passed);
    scratch[at + SUMMARY_WINNER_KEY] = outcome.key;
    scratch[at + SUMMARY_HOLDING] = uint(holding);
    scratch[at + SUMMARY_LOOSE] = chunk_count - chunks;
    scratch[at + SUMMARY_BEST] = best_key;
    scratch[at + SUMMARY_SCALE] = floatBitsToUint(scale);
    scratch[at + SUMMARY_TOTAL] = floatBitsToUint(total_weight());
    scratch[at + SUMMARY_FIRST_ID] = kept.first.x;
    scratch[at + SUMMARY_FIRST_KEY] = kept.first.y;
    scratch[at + SUMMARY_LAST_ID] = kept.last.x;
    scratch[at + SUMMARY_LAST_KEY] = kept.last.y;
}

DEVICE void push_token(Outcome outcome) {
    state[block + row_history_at + row_length] = outcome.token;
    state[block + FIELD_LENGTH] = row_length + 1u;
    if ((outcome.status & STATUS_STOP) != 0u) state[block + FIELD_STOPPED] = outcome.token + 1u;
    if (FULL != 0u) slide_window(outcome.token);
}

DEVICE void run() {
    open_workgroup();
    clear_counters();
    clear_histogram();
    if (FULL != 0u && has_option(OPTION_SCOUTED) && group_x() != 0u) {
        scout();
        return;
    }
    keep_everything(0u);
    totals = no_totals();
    centre = 0.0f;
    everyone = 0u;
    Prepared prepared = await_prepared();
    hold_stops_if_early();

    Outcome outcome;
    outcome.token = row_stopped - 1u;
    outcome.status = row_stopped != 0u ? STATUS_STOP : STATUS_OK;
    outcome.key = 0u;
    outcome.passed = false;
    if (row_has(FLAG_LIVE) && row_stopped == 0u) {
        if (history_length() < row_capacity) decide(outcome, prepared);
        else outcome.status = STATUS_FULL;
    }
    if (thread_id() != 0u) return;
    if (has_option(OPTION_PUBLISH)) {
        publish(result_index(0u), outcome.token);
        publish_row(outcome.status, uint(outcome.token != NO_TOKEN));
        if (has_option(OPTION_PUSH) && outcome.key != 0u) push_token(outcome);
    }
    if (has_option(OPTION_SUMMARY)) write_summary(outcome);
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
