// Generated from templates/kernels/long_pass.jinja by `python -m gpusample.codegen`. Do not edit.
typedef unsigned int uint;
typedef unsigned long long u64;
#define DEVICE __device__ __forceinline__
#define INOUT(type) type&
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define MOST_SUBGROUPS (WORKGROUP_SIZE / 32u)
#define EVERY_LANE 0xffffffffu

struct __align__(8) uvec2 {
    uint x, y;
    uvec2() = default;
    DEVICE uvec2(uint x, uint y) : x(x), y(y) {}
};
struct __align__(16) uvec4 {
    uint x, y, z, w;
    uvec4() = default;
    DEVICE uvec4(uint x, uint y, uint z, uint w) : x(x), y(y), z(z), w(w) {}
};

DEVICE bool in_first_subgroup() { return __any_sync(EVERY_LANE, threadIdx.x == 0u); }  // visibly uniform
DEVICE uint subgroup_width() { return 32u; }
DEVICE uint subgroup_count() { return MOST_SUBGROUPS; }
DEVICE uint group_x() { return blockIdx.x; }
DEVICE uint group_y() { return blockIdx.y; }
DEVICE uint group_z() { return blockIdx.z; }
DEVICE uint groups_x() { return gridDim.x; }

// Hides that an address is the same for all threads. A load from it is then waited for only when used.
DEVICE uint unforeseen_zero() { return threadIdx.y; }

// Written as ?:, a chain of these would become branches. Testing bits through a bool would cost two more steps.
DEVICE uint either_if_any(uint bits, uint a, uint b) {
    uint chosen;
    asm("{ .reg .pred p; setp.ne.u32 p, %3, 0; selp.b32 %0, %1, %2, p; }" : "=r"(chosen) : "r"(a), "r"(b), "r"(bits));
    return chosen;
}
DEVICE uint either(bool first, uint a, uint b) { return either_if_any(first, a, b); }

// A loop with rare branches would otherwise load and prepare all their operands ahead of its first turn.
DEVICE uint read_in_place(const uint& word) { return *(const volatile uint*)&word; }

// For data that is read once. The cache then drops it first, and keeps the kernels' code and the sequences' state.
DEVICE uvec4 streamed(const uvec4& quad) {
    uint4 words = __ldcs((const uint4*)&quad);
    return uvec4(words.x, words.y, words.z, words.w);
}

DEVICE void barrier() { __syncthreads(); }
DEVICE void buffer_barrier() { __syncthreads(); }

// From Hopper on, a kernel may start while earlier ones run. It must not touch their output before
// await_previous, and lets the next one start at release_next. To read earlier what is known to be
// complete, it first drops what this multiprocessor has cached.
#if __CUDA_ARCH__ >= 900
DEVICE void refresh_cache() { __threadfence(); }
DEVICE void await_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void release_next() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
#else
DEVICE void refresh_cache() {}
DEVICE void await_previous() {}
DEVICE void release_next() {}
#endif

// The host does not wait for kernels here, so it launches them all.
DEVICE void demand_next() {}

#define BUTTERFLY(value, fold) \
    UNROLL for (int mask = 16; mask > 0; mask >>= 1) { \
        auto other = __shfl_xor_sync(EVERY_LANE, value, mask); \
        value = fold; \
    }
#if __CUDA_ARCH__ >= 800
DEVICE uint lanes_max(uint value) { return __reduce_max_sync(EVERY_LANE, value); }
DEVICE uint lanes_sum(uint value) { return __reduce_add_sync(EVERY_LANE, value); }
#else
DEVICE uint lanes_max(uint value) { BUTTERFLY(value, max(value, other)) return value; }
DEVICE uint lanes_sum(uint value) { BUTTERFLY(value, value + other) return value; }
#endif
DEVICE float lanes_sum(float value) { BUTTERFLY(value, value + other) return value; }
DEVICE uint lanes_running_sum(uint value) {
    UNROLL for (uint back = 1u; back < 32u; back <<= 1) {
        uint other = __shfl_up_sync(EVERY_LANE, value, back);
        if ((threadIdx.x & 31u) >= back) value += other;
    }
    return value;
}

#define atomicAdd(word, value) atomicAdd(&(word), value)
#define atomicMax(word, value) atomicMax(&(word), value)
#define atomicAnd(word, value) atomicAnd(&(word), value)
#define atomicOr(word, value) atomicOr(&(word), value)
#define atomicCompSwap(word, expected, value) atomicCAS(&(word), expected, value)

DEVICE uint floatBitsToUint(float value) { return __float_as_uint(value); }
DEVICE float uintBitsToFloat(uint bits) { return __uint_as_float(bits); }
DEVICE uint bit_length(uint value) { return 32u - __clz(value); }
DEVICE uint bit_count(uint value) { return __popc(value); }
DEVICE uint lowest_bit(uint value) { return __ffs(value) - 1u; }
DEVICE uint widen_half(uint bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return __float_as_uint(value);
}

// Rounded once each, never fused.
DEVICE float add(float a, float b) { return __fadd_rn(a, b); }
DEVICE float sub(float a, float b) { return __fsub_rn(a, b); }
DEVICE float mul(float a, float b) { return __fmul_rn(a, b); }

// These differ between devices, so they serve for bounds only.
DEVICE float rough_exp2(float power) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
    return power;
}
DEVICE float rough_log2(float value) { return __log2f(value); }

// A wide is a 64-bit integer in a uvec2, low word first.
DEVICE u64 joined(uvec2 wide) { return u64(wide.y) << 32 | wide.x; }
DEVICE uvec2 parted(u64 value) { return uvec2(uint(value), uint(value >> 32)); }
DEVICE uvec2 wide_add(uvec2 a, uvec2 b) { return parted(joined(a) + joined(b)); }
DEVICE uvec2 wide_sub(uvec2 a, uvec2 b) { return parted(joined(a) - joined(b)); }
DEVICE uvec2 wide_product(uint a, uint b) { return parted(u64(a) * b); }
DEVICE bool wide_less(uvec2 a, uvec2 b) { return joined(a) < joined(b); }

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
#define STREAM_ACCEPT 2u
#define STREAM_RESIDUAL 3u
#define LEAST_NOISE -3.9f
#define OPTION_FLOAT16 1u
#define OPTION_BFLOAT16 2u
#define OPTION_MASK_WORDS 4u
#define OPTION_MASK_BYTES 8u
#define OPTION_WIDE_TOKENS 16u
#define OPTION_DRAFT_PROBS 32u
#define OPTION_TREE 4194304u
#define OPTION_DEPTHS 33554432u
#define SUMMARY_DEFERRED 0u
#define SUMMARY_ASKS 1u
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
#define FLAG_GUIDED 2u
#define FLAG_ROUNDED 4u
#define FLAG_COMPOUNDS 8u
#define FLAG_REPETITION_SEES_PROMPT 16u
#define FLAG_FREQUENCY_SEES_PROMPT 32u
#define FLAG_SEARCHES 64u
#define FLAG_MIROSTAT 32768u
#define FLAG_ADAPTIVE_P 65536u
#define MAX_DRAFT 64u
#define SHARED_WORDS 96u
#define row_prompt_length record[4u]
#define row_seed_low read_in_place(record[6u])
#define row_seed_high read_in_place(record[7u])
#define row_counted_bitmap_at record[9u]
#define row_counts_at record[10u]
#define row_count_bits record[11u]
#define row_stops_at record[13u]
#define row_allowed_at record[17u]
#define row_protected_at record[18u]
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
#define ASK_COUNT 256u
#define ASK_MASS 512u
#define ASK_DEPTH 1024u
#define ASK_SPREAD 2048u
#define ASK_ENDS 4096u
#define ASK_NEAR 8192u
#define ASK_PROPOSED 16384u
#define ASK_CUT 32768u
#define ASK_PROTECTED 131072u
#define FUNCTION_BITS 255u
#define ENDS_STAGE 16777216u
#define DRAWS 33554432u
#define SPREAD_BITS 20u
#define NO_CUT 0u
#define DRAFT_PASSED INFINITE_KEY  // above every other value
#define WEIGHTLESS -80.0f  // a z whose mass and depth round to 0
#define PART_WORDS 12u
#define POSTPONED 2u  // as SUMMARY_DEFERRED

// Words that only the host writes: in memory, or else in the launch itself.
struct Table { const uint* memory; uint words[64]; };
struct TableView {
    const Table* table;
    DEVICE uint operator[](uint at) const {
        uint word = table->words[at % 64u];
        if (table->memory) word = __ldca(table->memory + at);
        return word;
    }
};

struct Scalars { uint vocab, vocab_start, positions, options, blocks_at, logits_at, logits_stride, unconditional_at, unconditional_stride, mask_at, mask_stride, tokens_at, tokens_stride, draft_probs_at, draft_probs_stride, turn, chunks, scratch_stride, matches_at, parts_at, gathered_at, most_gathered, parts, splits_done; };

struct Shared {
    uvec2 partials[2u * MOST_SUBGROUPS];
    uint record[SHARED_WORDS];
    uint leading_values[2u * MOST_SUBGROUPS];
};

// On Hopper the compiler would read a slow special register for this address at nearly every use.
DEVICE Shared& shared_memory() {
    __shared__ Shared shared;
    return *(Shared*)__cvta_shared_to_generic(lanes_max(uint(__cvta_generic_to_shared(&shared))));
}

// The same goes for this number.
DEVICE uint thread_number() {
    uint number;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
    __builtin_assume(number < WORKGROUP_SIZE);
    return number;
}

// The arguments are members, so that the kernel's functions see them by name, as in GLSL.
struct Body : Scalars {
Shared& shared = shared_memory();
decltype(Shared::partials)& partials = shared.partials;
decltype(Shared::record)& record = shared.record;
decltype(Shared::leading_values)& leading_values = shared.leading_values;
uint* logits;
uint* unconditional;
uint* mask;
uint* tokens;
uint* draft_probs;
TableView blocks;
uint* state;
uint* scratch;

#define logits_quads ((uvec4*)logits)
#define logits_pairs ((uvec2*)logits)
#define unconditional_quads ((uvec4*)unconditional)
#define unconditional_pairs ((uvec2*)unconditional)
#define mask_quads ((uvec4*)mask)
#define mask_pairs ((uvec2*)mask)
#define tokens_quads ((uvec4*)tokens)
#define tokens_pairs ((uvec2*)tokens)
#define draft_probs_quads ((uvec4*)draft_probs)
#define draft_probs_pairs ((uvec2*)draft_probs)
#define state_quads ((uvec4*)state)
#define state_pairs ((uvec2*)state)
#define scratch_quads ((uvec4*)scratch)
#define scratch_pairs ((uvec2*)scratch)
#define half_at(buffer, at) uint(((unsigned short*)buffer)[at])
#define byte_at(buffer, at) uint(((unsigned char*)buffer)[at])
#define word_if(wanted, buffer, at, offset) ((wanted) ? (buffer + (at))[offset] : 0u)
#define write_if_bound(buffer, at, value) if (buffer) *(volatile uint*)(buffer + (at)) = value

const uint thread = thread_number();
DEVICE uint thread_id() { return thread; }
DEVICE uint lane_id() { return thread & 31u; }
DEVICE uint subgroup_id() { return thread >> 5; }

DEVICE uvec2 either_wide(bool first, uvec2 a, uvec2 b) { return uvec2(either(first, a.x, b.x), either(first, a.y, b.y)); }

DEVICE uvec2 wide_max(uvec2 a, uvec2 b) { return wide_less(a, b) ? b : a; }

DEVICE uvec2 wide_min(uvec2 a, uvec2 b) { return wide_less(a, b) ? a : b; }

DEVICE uvec2 wide_not(uvec2 a) { return uvec2(~a.x, ~a.y); }

DEVICE uvec2 wide_times(uvec2 a, uint factor) { return wide_add(wide_product(a.x, factor), uvec2(0u, a.y * factor)); }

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

DEVICE uint ordered(float value) {
    uint bits = floatBitsToUint(value);
    return bits ^ (uint(int(bits) >> 31) | SIGN);
}

DEVICE uint key_of(uint bits) {
    float score = sanitize(bits);
    return score == -HUGE ? 0u : ordered(score);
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

DEVICE uint high_word_of(Dice dice, uint token) { return pick_word(roll(dice, token >> 2, 0u), token); }

DEVICE uvec2 noise_bits(Dice dice, uint token) { return uvec2(pick_word(roll(dice, token >> 2, 1u), token), high_word_of(dice, token)); }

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

// (column + 1, count in the window, count among accepted tokens, bias). Unless `searching`, it is `entry` as given.
DEVICE uvec4 find_entry(Row row, uint column, uvec4 entry, bool searching) {
    ROLLED for (uint slot = home_slot(column, max(row_count_bits, 1u)); searching; slot = next_slot(slot, row_count_bits)) {
        entry = state_quads[entry_word(row, slot) >> 2];
        searching = entry.x != 0u && entry.x != column + 1u;
    }
    return entry;
}

DEVICE bool has_running_value() { return row_has(FLAG_MIROSTAT | FLAG_ADAPTIVE_P); }

// Each of such a row's positions has a launch of its own. Any other row takes the first, which alone spans all positions.
DEVICE bool is_in_turn() { return turn == either(has_running_value(), draft_index(), 0u); }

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

DEVICE uint pack_count() { return (vocab + PACK - 1u) / PACK; }

struct Pack { uint column; Values scores; };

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

DEVICE Totals no_totals() {
    Totals totals;
    totals.count = 0u;
    totals.mass = totals.depth = totals.squares = totals.ends = WIDE_ZERO;
    return totals;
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

DEVICE bool is_protected(uint block, uint column) {
    return is_listed(vocab_start + column, block + row_protected_at + 1u, state[block + row_protected_at]);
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

// Radix selection narrows a range of places: what a token is in its cut's order, where the larger one comes first.
struct Selecting { Span range; uvec2 origin; uint shift; };

// The places that a thread has seen, and its latest bin. Neighbours often share a bin, and then an atomic.
struct Binned { Span seen; uint bin; uvec2 weight; };

// `asks` has ASK_ bits, or DRAWS. The winner of a draw reaches `least`.
struct Pass { uint asks; Span span; Totals totals; Selecting selecting; Binned binned; float inverse_total; Winner leader; float least; };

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

// A bit for each token whose noise might let it win.
DEVICE uint hopefuls_of(Pack pack, Survivors kept, Draw draw, float least) {
    HighWords high = high_words(draw.dice, vocab_start + pack.column);
    uint hopefuls = either(draw.draft - pack.column < PACK, 1u << (draw.draft - pack.column & 7u), 0u);
    UNROLL for (uint i = 0u; i < PACK; i++) {
        // The slack covers the scores that count as 0.
        float gap = sub(min(uintBitsToFloat(pack.scores.bits[i]), HUGE), score_of(kept.best)) + 4e-38f;
        if (is_attracted(kept)) gap = 0.0f;
        hopefuls |= either(may_reach(least, max(gap * kept.scale, -HUGE), high.word[i]), 1u << i, 0u);
    }
    return hopefuls;
}

DEVICE void draw_members(Row row, Stage stage, INOUT(Pass) pass, Pack pack, uint members) {
    Draw draw = draw_of(row, pass.inverse_total);
    members &= hopefuls_of(pack, stage.kept, draw, pass.least);
    ROLLED for (; members != 0u; members &= members - 1u) {
        uvec2 rank = rank_in(pack, lowest_bit(members));
        contend(pass.leader, draw, rank, z_of(stage.kept, rank.y), ticket_of(draw, ~rank.x));
    }
}

// A collective of a subgroup, after a turn of a draw: fewer tokens remain hopeful.
DEVICE void raise_least(INOUT(Pass) pass) { pass.least = score_of(max(ordered(pass.least), lanes_max(pass.leader.value))); }

// There is a loop for each kind, since a branch for each token would cost as much as its work.
DEVICE void total_members(Stage stage, INOUT(Pass) pass, Pack pack, uint members, uint run) {
    if ((pass.asks & ASK_MASS) != 0u) ROLLED for (; members != 0u; members &= members - 1u) {
        uvec2 rank = rank_in(pack, lowest_bit(members));
        add_mass(pass.totals, stage, pass.asks, rank, run);
    }
    else if ((pass.asks & ASK_SPREAD) != 0u) ROLLED for (; members != 0u; members &= members - 1u) {
        uvec2 rank = rank_in(pack, lowest_bit(members));
        add_spread(pass.totals, stage, rank, run);
    }
    else ROLLED for (; members != 0u; members &= members - 1u) {
        uvec2 rank = rank_in(pack, lowest_bit(members));
        add_ends(pass.totals, stage, pass.asks, rank, run);
    }
}

DEVICE float member_or(Pack pack, uint members, uint i, float otherwise) {
    return uintBitsToFloat(either_if_any(members & 1u << i, pack.scores.bits[i], floatBitsToUint(otherwise)));
}

// Under such a factor, a gap that is saturated weighs nothing, and one near the subnormals counts as none.
DEVICE bool is_moderate(float factor) { return factor >= 9.094947e-13f && factor <= 1.0995116e+12f; }

// Sums of to_fixed, for values below 64: of their multiples of 2^-16, and of what is left, which may be negative.
struct Limbs { uint high; int low; };

DEVICE void add_to_limbs(INOUT(Limbs) limbs, float value) {
    float shifted = add(value, 192.0f), rest = sub(value, sub(shifted, 192.0f));
    limbs.high += floatBitsToUint(shifted) - floatBitsToUint(192.0f);
    limbs.low += int(floor(mul(rest, 2.1990233e+12f))) + 1 >> 1;
}

DEVICE uvec2 joined_limbs(Limbs limbs) {
    return wide_add(wide_shifted(limbs.high, 24u), uvec2(uint(limbs.low), uint(limbs.low >> 31)));
}

DEVICE void add_pack_mass(INOUT(Totals) totals, Stage stage, uint asks, Pack pack, uint members) {
    Limbs mass, depth;
    mass.high = depth.high = 0u;
    mass.low = depth.low = 0;
    float z[PACK], weights[PACK];
    z[0] = mul(sub(member_or(pack, members, 0u, -HUGE), score_of(stage.kept.best)), stage.kept.scale);
    z[0] = max(z[0], WEIGHTLESS);
    weights[0] = moderate_exp2(mul(z[0], LOG2_E));
    add_to_limbs(mass, weights[0]);
    z[1] = mul(sub(member_or(pack, members, 1u, -HUGE), score_of(stage.kept.best)), stage.kept.scale);
    z[1] = max(z[1], WEIGHTLESS);
    weights[1] = moderate_exp2(mul(z[1], LOG2_E));
    add_to_limbs(mass, weights[1]);
    z[2] = mul(sub(member_or(pack, members, 2u, -HUGE), score_of(stage.kept.best)), stage.kept.scale);
    z[2] = max(z[2], WEIGHTLESS);
    weights[2] = moderate_exp2(mul(z[2], LOG2_E));
    add_to_limbs(mass, weights[2]);
    z[3] = mul(sub(member_or(pack, members, 3u, -HUGE), score_of(stage.kept.best)), stage.kept.scale);
    z[3] = max(z[3], WEIGHTLESS);
    weights[3] = moderate_exp2(mul(z[3], LOG2_E));
    add_to_limbs(mass, weights[3]);
    z[4] = mul(sub(member_or(pack, members, 4u, -HUGE), score_of(stage.kept.best)), stage.kept.scale);
    z[4] = max(z[4], WEIGHTLESS);
    weights[4] = moderate_exp2(mul(z[4], LOG2_E));
    add_to_limbs(mass, weights[4]);
    z[5] = mul(sub(member_or(pack, members, 5u, -HUGE), score_of(stage.kept.best)), stage.kept.scale);
    z[5] = max(z[5], WEIGHTLESS);
    weights[5] = moderate_exp2(mul(z[5], LOG2_E));
    add_to_limbs(mass, weights[5]);
    z[6] = mul(sub(member_or(pack, members, 6u, -HUGE), score_of(stage.kept.best)), stage.kept.scale);
    z[6] = max(z[6], WEIGHTLESS);
    weights[6] = moderate_exp2(mul(z[6], LOG2_E));
    add_to_limbs(mass, weights[6]);
    z[7] = mul(sub(member_or(pack, members, 7u, -HUGE), score_of(stage.kept.best)), stage.kept.scale);
    z[7] = max(z[7], WEIGHTLESS);
    weights[7] = moderate_exp2(mul(z[7], LOG2_E));
    add_to_limbs(mass, weights[7]);
    totals.mass = wide_add(totals.mass, joined_limbs(mass));
    if ((asks & ASK_DEPTH) == 0u) return;
    add_to_limbs(depth, abs(mul(weights[0], sub(stage.centre, z[0]))));
    add_to_limbs(depth, abs(mul(weights[1], sub(stage.centre, z[1]))));
    add_to_limbs(depth, abs(mul(weights[2], sub(stage.centre, z[2]))));
    add_to_limbs(depth, abs(mul(weights[3], sub(stage.centre, z[3]))));
    add_to_limbs(depth, abs(mul(weights[4], sub(stage.centre, z[4]))));
    add_to_limbs(depth, abs(mul(weights[5], sub(stage.centre, z[5]))));
    add_to_limbs(depth, abs(mul(weights[6], sub(stage.centre, z[6]))));
    add_to_limbs(depth, abs(mul(weights[7], sub(stage.centre, z[7]))));
    totals.depth = wide_add(totals.depth, joined_limbs(depth));
}

DEVICE void add_pack_spread(INOUT(Totals) totals, Stage stage, Pack pack, uint members) {
    float best = score_of(stage.kept.best), unit = spread_unit(stage.kept);
    uint sum = 0u, steps;
    steps = uint(add(mul(sub(best, member_or(pack, members, 0u, best)), unit), 0.5f));
    sum += steps;
    totals.squares = wide_add(totals.squares, wide_product(steps, steps));
    steps = uint(add(mul(sub(best, member_or(pack, members, 1u, best)), unit), 0.5f));
    sum += steps;
    totals.squares = wide_add(totals.squares, wide_product(steps, steps));
    steps = uint(add(mul(sub(best, member_or(pack, members, 2u, best)), unit), 0.5f));
    sum += steps;
    totals.squares = wide_add(totals.squares, wide_product(steps, steps));
    steps = uint(add(mul(sub(best, member_or(pack, members, 3u, best)), unit), 0.5f));
    sum += steps;
    totals.squares = wide_add(totals.squares, wide_product(steps, steps));
    steps = uint(add(mul(sub(best, member_or(pack, members, 4u, best)), unit), 0.5f));
    sum += steps;
    totals.squares = wide_add(totals.squares, wide_product(steps, steps));
    steps = uint(add(mul(sub(best, member_or(pack, members, 5u, best)), unit), 0.5f));
    sum += steps;
    totals.squares = wide_add(totals.squares, wide_product(steps, steps));
    steps = uint(add(mul(sub(best, member_or(pack, members, 6u, best)), unit), 0.5f));
    sum += steps;
    totals.squares = wide_add(totals.squares, wide_product(steps, steps));
    steps = uint(add(mul(sub(best, member_or(pack, members, 7u, best)), unit), 0.5f));
    sum += steps;
    totals.squares = wide_add(totals.squares, wide_product(steps, steps));
    totals.depth = wide_add(totals.depth, uvec2(sum, 0u));
}

DEVICE void add_pack_ends(INOUT(Totals) totals, Pack pack, uint members) {
    float most = -HUGE, least = HUGE;
    most = max(most, member_or(pack, members, 0u, -HUGE));
    least = min(least, member_or(pack, members, 0u, HUGE));
    most = max(most, member_or(pack, members, 1u, -HUGE));
    least = min(least, member_or(pack, members, 1u, HUGE));
    most = max(most, member_or(pack, members, 2u, -HUGE));
    least = min(least, member_or(pack, members, 2u, HUGE));
    most = max(most, member_or(pack, members, 3u, -HUGE));
    least = min(least, member_or(pack, members, 3u, HUGE));
    most = max(most, member_or(pack, members, 4u, -HUGE));
    least = min(least, member_or(pack, members, 4u, HUGE));
    most = max(most, member_or(pack, members, 5u, -HUGE));
    least = min(least, member_or(pack, members, 5u, HUGE));
    most = max(most, member_or(pack, members, 6u, -HUGE));
    least = min(least, member_or(pack, members, 6u, HUGE));
    most = max(most, member_or(pack, members, 7u, -HUGE));
    least = min(least, member_or(pack, members, 7u, HUGE));
    totals.ends = max_each(totals.ends, uvec2(key_of(floatBitsToUint(most)), ~key_of(floatBitsToUint(least))));
}

DEVICE bool adds_whole_packs(Stage stage, uint asks) {
    bool moderate = is_moderate((asks & ASK_SPREAD) != 0u ? spread_unit(stage.kept) : stage.kept.scale);
    return moderate && stage.kept.best != INFINITE_KEY && !is_attracted(stage.kept);
}

// For a pack that has members.
DEVICE void add_pack(INOUT(Totals) totals, Stage stage, uint asks, Pack pack, uint members) {
    totals.count += bit_count(members);
    if ((asks & ASK_MASS) != 0u) add_pack_mass(totals, stage, asks, pack, members);
    else if ((asks & ASK_SPREAD) != 0u) add_pack_spread(totals, stage, pack, members);
    else add_pack_ends(totals, pack, members);
}

DEVICE uint part_quad(uint split, uint part) { return scratch_at() + parts_at + (split * parts + part) * PART_WORDS >> 2; }

// A pass that gathers has no parts. In their place are the number of ranks so far, and the key that these must reach.
DEVICE uint tally_word(uint split) { return part_quad(split, 0u) << 2; }

DEVICE uint gathered_pair(uint slot) { return (scratch_at() + gathered_at >> 1) + slot; }

// The ranks of a pack's members take the slots ahead of `end`, unless that lies past the room for them.
DEVICE void store_gathered(Pack pack, uint members, uint end) {
    ROLLED for (members = either(end <= most_gathered, members, 0u); members != 0u; members &= members - 1u)
        scratch_pairs[gathered_pair(end - bit_count(members))] = rank_in(pack, lowest_bit(members));
}

// By one thread, once the workgroup has added up or compared its own.
DEVICE void store_part(Totals totals, Winner leader) {
    uint at = part_quad(splits_done, group_x());
    scratch_quads[at] = uvec4(totals.count, leader.value, leader.rank.x, leader.rank.y);
    scratch_quads[at + 1u] = uvec4(totals.mass.x, totals.mass.y, totals.depth.x, totals.depth.y);
    scratch_quads[at + 2u] = uvec4(totals.squares.x, totals.squares.y, totals.ends.x, totals.ends.y);
}

DEVICE Pack pack_at(Row row, uint index) {
    Pack pack;
    pack.column = index * PACK;
    pack.scores = read_scores(row, index, false, false);
    return pack;
}

DEVICE void take_totals(Row row, Stage stage, INOUT(Pass) pass) {
    bool at_once = adds_whole_packs(stage, pass.asks);
    ROLLED for (uint index = group_x() * WORKGROUP_SIZE + thread_id(); index < pack_count(); index += parts * WORKGROUP_SIZE) {
        Pack pack = pack_at(row, index);
        uint members = members_of(pack, pass.span);
        if (members != 0u && at_once) add_pack(pass.totals, stage, pass.asks, pack, members);
        else total_members(stage, pass, pack, members, 1u);
    }
}

// A collective of a subgroup.
DEVICE void take_draw(Row row, Stage stage, INOUT(Pass) pass) {
    ROLLED for (uint first = group_x() * WORKGROUP_SIZE; first < pack_count(); first += parts * WORKGROUP_SIZE) {
        if (first + thread_id() < pack_count()) {
            Pack pack = pack_at(row, first + thread_id());
            uint members = members_of(pack, pass.span);
            if (members != 0u) draw_members(row, stage, pass, pack, members);
        }
        raise_least(pass);
    }
}

// A collective of a subgroup, which claims room for all its lanes at once. Ranks that find none are only counted.
DEVICE void take_ranks(Row row) {
    uint tally = tally_word(splits_done), bound = scratch[tally + 1u];
    ROLLED for (uint first = group_x() * WORKGROUP_SIZE; first < pack_count(); first += parts * WORKGROUP_SIZE) {
        Pack pack = pack_at(row, min(first + thread_id(), pack_count() - 1u));
        uint members = either(first + thread_id() < pack_count(), members_between(pack, INFINITE_KEY, bound), 0u);
        uint through = lanes_running_sum(bit_count(members)), claimed = 0u;
        if (lane_id() == subgroup_width() - 1u && through != 0u) claimed = atomicAdd(scratch[tally], through);
        store_gathered(pack, members, lanes_max(claimed) + through);
    }
}

DEVICE void run() {
    release_next();  // the kernel before this one has awaited prepare
    Row row = open_row();
    Stage stage = first_stage(summarised_survivors());
    uint asks = summary(SUMMARY_ASKS);
    if (summary(SUMMARY_DEFERRED) != POSTPONED || asks == 0u || !is_in_turn()) return;
    if (asks == ASK_CUT) {
        take_ranks(row);
        return;
    }
    Pass pass = begin_pass(stage, asks, summarised_total());
    if (asks == DRAWS) take_draw(row, stage, pass); else take_totals(row, stage, pass);
    end_pass(pass, stage);
    if (thread_id() == 0u) store_part(pass.totals, pass.leader);
}
};

extern "C" __global__ void __launch_bounds__(WORKGROUP_SIZE, RESIDENT_GROUPS) gpusample_long_pass(
    uint* logits,
    uint* unconditional,
    uint* mask,
    uint* tokens,
    uint* draft_probs,
    const Table blocks,
    uint** state,
    uint* scratch,
    const Scalars scalars
) {
    Body body;
    static_cast<Scalars&>(body) = scalars;
    body.logits = logits;
    body.unconditional = unconditional;
    body.mask = mask;
    body.tokens = tokens;
    body.draft_probs = draft_probs;
    body.blocks = {&blocks};
    body.state = *state;
    __builtin_assume(__isGlobal(body.state));
    body.scratch = scratch;
    body.run();
}
