// Generated from templates/kernels/logprobs.jinja by `python -m gpusample.codegen`. Do not edit.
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
#define OPTION_FLOAT16 1u
#define OPTION_BFLOAT16 2u
#define OPTION_MASK_WORDS 4u
#define OPTION_MASK_BYTES 8u
#define OPTION_WIDE_TOKENS 16u
#define OPTION_SURVEY_ONLY 524288u
#define OPTION_SURVEYED 1048576u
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
#define FLAG_GUIDED 2u
#define FLAG_ROUNDED 4u
#define FLAG_COMPOUNDS 8u
#define FLAG_REPETITION_SEES_PROMPT 16u
#define FLAG_FREQUENCY_SEES_PROMPT 32u
#define FLAG_SEARCHES 64u
#define FLAG_RAW_LOGPROBS 4096u
#define FLAG_PROCESSED_LOGPROBS 8192u
#define FLAG_ONLY_ID_LOGPROBS 16384u
#define FLAG_ADAPTIVE_P 65536u
#define MAXIMA_AT 32u
#define MAX_DRAFT 64u
#define SHARED_WORDS 96u
#define row_prompt_length record[4u]
#define row_counted_list_at record[8u]
#define row_counted_bitmap_at record[9u]
#define row_counts_at record[10u]
#define row_count_bits record[11u]
#define row_stops_at record[13u]
#define row_allowed_at record[17u]
#define row_reported_at record[22u]
#define row_contexts_at record[24u]
#define row_history_at record[26u]
#define row_flags record[27u]
#define row_logprobs record[28u]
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
#define RANKS_EACH 4u  // CAPACITY is at most this many workgroups
#define FEW_CANDIDATES 256u
#define COMPARED_AT_ONCE 8u
#define ASK_COUNT 256u
#define ASK_DEPTH 1024u
#define NO_CUT 0u
#define BY_RANK 1u
#define BY_SCORE 2u
#define BY_NEARNESS 3u
#define MAX_LOGPROBS 256u
#define SURVEY_HEAD 4u
#define LIKELY_RANKS 32u  // the drawn token is mostly among them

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

struct Scalars { uint vocab, vocab_start, positions, options, blocks_at, logits_at, logits_stride, unconditional_at, unconditional_stride, mask_at, mask_stride, tokens_at, tokens_stride, turn, first_row, status_at, logprobs_at, top_n, id_n, chunks, chunk_shift, most_singles, scratch_stride, raw_at, matches_at; };

struct Shared {
    uvec2 partials[2u * MOST_SUBGROUPS];
    uint record[SHARED_WORDS];
    uint histogram[2u * WORKGROUP_SIZE];  // all zeros between uses
    uvec4 crossing_point;
    uint chunk_list[CAPACITY];
    uint claims[2];  // of chunk_list, and of candidates
    uvec2 candidates[CAPACITY + COMPARED_AT_ONCE];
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
decltype(Shared::histogram)& histogram = shared.histogram;
decltype(Shared::crossing_point)& crossing_point = shared.crossing_point;
decltype(Shared::chunk_list)& chunk_list = shared.chunk_list;
decltype(Shared::claims)& claims = shared.claims;
decltype(Shared::candidates)& candidates = shared.candidates;
uint* logits;
uint* unconditional;
uint* mask;
uint* tokens;
TableView blocks;
uint* state;
uint* scratch;
uint* results;

#define logits_quads ((uvec4*)logits)
#define logits_pairs ((uvec2*)logits)
#define unconditional_quads ((uvec4*)unconditional)
#define unconditional_pairs ((uvec2*)unconditional)
#define mask_quads ((uvec4*)mask)
#define mask_pairs ((uvec2*)mask)
#define tokens_quads ((uvec4*)tokens)
#define tokens_pairs ((uvec2*)tokens)
#define state_quads ((uvec4*)state)
#define state_pairs ((uvec2*)state)
#define scratch_quads ((uvec4*)scratch)
#define scratch_pairs ((uvec2*)scratch)
#define results_quads ((uvec4*)results)
#define results_pairs ((uvec2*)results)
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

DEVICE uint key_of(uint bits) {
    float score = sanitize(bits);
    return score == -HUGE ? 0u : ordered(score);
}

DEVICE float score_of(uint key) { return uintBitsToFloat(key ^ (uint(int(~key) >> 31) | SIGN)); }

DEVICE float score_or_least(uint key) { return score_of(max(key, ordered(-HUGE))); }  // for a key that may be 0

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

// The same for an index that is not a constant.
DEVICE uint pick_word(uvec4 quad, uint i) {
    return either_if_any(i & 2u, either_if_any(i & 1u, quad.w, quad.z), either_if_any(i & 1u, quad.y, quad.x));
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

DEVICE Row no_row() { return row_at(0u, uvec4(0u, 0u, 0u, 0u)); }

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

DEVICE uint result_row() { return first_row + group_y(); }

DEVICE uint result_index(uint position) { return result_row() * positions + position; }

// status_at is also the number of draws in the call.
DEVICE uint logprob_word(uint position) { return logprobs_at + result_index(position); }

DEVICE uint top_word(uint position, uint i) { return logprobs_at + 2u * status_at + result_index(position) * top_n + i; }

DEVICE uint id_logprob_word(uint position, uint i) { return logprobs_at + 2u * status_at * (1u + top_n) + result_index(position) * id_n + i; }

DEVICE void write_logprob(uint position, uint bits, uint rank) {
    results[logprob_word(position)] = bits;
    results[logprob_word(position) + status_at] = rank;
}

DEVICE void write_top(uint position, uint i, uint token, uint bits) {
    uint at = top_word(position, i);
    results[at] = token;
    results[at + status_at * top_n] = bits;
}

DEVICE void write_id_logprob(uint position, uint i, uint bits) { results[id_logprob_word(position, i)] = bits; }

// By the whole workgroup.
DEVICE void pad_logprobs(uint position) {
    if (thread_id() == 0u) write_logprob(position, MINUS_INFINITY_BITS, ALL_BITS);
    ROLLED for (uint i = thread_id(); i < top_n; i += WORKGROUP_SIZE) write_top(position, i, NO_TOKEN, MINUS_INFINITY_BITS);
    ROLLED for (uint i = thread_id(); i < id_n; i += WORKGROUP_SIZE) write_id_logprob(position, i, MINUS_INFINITY_BITS);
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

DEVICE uint one_of_logits(uint column) {
    uint at = logits_at + logit_row() * logits_stride + column;
    uint bits = has_halves() ? half_at(logits, at) : logits[at];
    return either(has_float16(), widen_half(bits & 0xffffu), bits << 16u * uint(has_halves()));
}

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

// One token's key, from its logit. `entry` is its entry in the count table if the caller knows it, else zeros.
DEVICE uint key_from(Row row, uint logit, uint column, uvec4 entry) {
#if RULES
    Bitmaps bitmaps = load_bitmaps(row, column / PACK);
    uint bit = 1u << (column & 31u), allowed = bitmaps.masked[0] & bitmaps.allowed[0] & bit;
#if RARE_RULES
    if (has_option(OPTION_MASK_BYTES)) allowed *= byte_at(mask, mask_row() + column) & 1u;
#endif
    entry = find_entry(row, column, entry, entry.x == 0u && (bitmaps.counted[0] & bit) != 0u);
    float score = score_token(row, logit, column, entry, (bitmaps.matched[0] & bit) != 0u);
    return either_if_any(allowed, key_of(floatBitsToUint(score)), 0u);
#else
    return key_of(logit);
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

// Otherwise the row has no token, or a certain one: forced, or stopped on.
DEVICE bool drew_from_logits() { return summary(SUMMARY_WINNER_KEY) - 1u < FORCED_KEY - 1u; }

DEVICE uint logprob_bits(Survivors kept, float log_total, uint key) {
    float z = z_of(kept, key);
    return either(z <= -LARGEST_SCORE, MINUS_INFINITY_BITS, floatBitsToUint(saturate(sub(z, log_total))));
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

DEVICE uint neighbour_at(uint lot_start, uint turn) { return lot_start + turn * WORKGROUP_SIZE + 4u * thread_id(); }

// For sums, which any thread may take any chunk into: four neighbours come in one load, and on Vulkan
// with one bounds check.
DEVICE Lot load_neighbours(uint array, uint count, uint lot_start) {
    Lot lot;
    UNROLL for (uint turn = 0u; turn < CHUNKS_AT_ONCE; turn += 4u) {
        uvec4 quad = scratch_quads[array + min(neighbour_at(lot_start, turn), count - 1u) >> 2];
        lot.word[turn + 0u] = quad.x;
        lot.word[turn + 1u] = quad.y;
        lot.word[turn + 2u] = quad.z;
        lot.word[turn + 3u] = quad.w;
    }
    return lot;
}

// The chunks' keys, and a word about each.
struct Neighbours { Lot keys; Lot words; };

// Zeros past the last chunk. Only singles can end within a quad.
DEVICE Neighbours load_keys_and_words(uint keys, uint words, uint count, uint lot_start) {
    Neighbours both;
    both.keys = load_neighbours(keys, count, lot_start);
    both.words = load_neighbours(words, count, lot_start);
    // No load is then waited for until all are in flight.
    uint zero = unforeseen_zero();
    UNROLL for (uint turn = 0u; turn < CHUNKS_AT_ONCE; turn += 4u) zero &= both.keys.word[turn] & both.words.word[turn];
    UNROLL for (uint i = 0u; i < CHUNKS_AT_ONCE; i++) {
        bool present = neighbour_at(lot_start, i & ~3u) + (i & 3u) * uint(RULES) < count + zero;
        both.keys.word[i] = either(present, both.keys.word[i], 0u);
        both.words.word[i] = either(present, both.words.word[i], 0u);
    }
    return both;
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

DEVICE bool is_all_ties(Pack pack, uint members) {
    uint differences = members ^ 0xffu;
    UNROLL for (uint i = 1u; i < PACK; i++) differences |= pack.scores.bits[i] ^ pack.scores.bits[0];
    return differences == 0u;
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

struct Winner { uint value; uvec2 rank; };  // the value is ordered(z + noise), or 0 if nobody won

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

// The tokens reported on, the logarithm of their total, and how many of the first in rank are the candidates.
struct Survey { Survivors kept; float log_total; uint count; };

DEVICE float raw_total(Source source, uint best) {
    uvec2 mass = WIDE_ZERO;
    ROLLED for (uint lot = 0u; lot < chunks; lot += LOT_SPAN) {
        Neighbours sums = load_keys_and_words(source.maxima, source.maxima + chunks, chunks, lot);
        UNROLL for (uint i = 0u; i < CHUNKS_AT_ONCE; i++) {
            float weight = short_exp(sub(score_or_least(sums.keys.word[i]), score_of(best)));
            mass = wide_add(mass, to_fixed(mul(uintBitsToFloat(sums.words.word[i]), weight)));
        }
    }
    return from_fixed(workgroup_sum(mass));
}

// Makes the candidates the first `wanted` survivors or more, and returns their number. While they are too many, a round of
// radix selection moves the last of them up.
DEVICE uint gather_first(Row row, INOUT(Source) source, Survivors kept, Span span, uint wanted) {
    Stage stage = first_stage(kept);
    stage.cut = cut_at_count(BY_RANK, wanted);
    Pass pass;
    pass.selecting.range = places_of(stage, span, SIGN);
    bool selecting = false;
    ROLLED while (true) {
        if (selecting) begin_round(pass, stage);
        Sweep packs = plan_sweep(source, span);
        bool fits = true;
        ROLLED for (uint item = packs.begin + thread_id(); item < packs.end && fits; item += WORKGROUP_SIZE) {
            Pack pack = read_pack(row, packs, item);
            uint members = members_of(pack, span);
            if (selecting) {
                uint run = either(pass.selecting.shift >= 3u && is_all_ties(pack, members), PACK, 1u);
                ROLLED for (members = either(run == 1u, members, 1u); members != 0u; members &= members - 1u)
                    add_to_bins(pass, stage, true, rank_in(pack, lowest_bit(members)), run);
            } else {
                fits = add_candidates(source.listing, pack, members);
            }
        }
        if (selecting) {
            end_round(pass, stage.cut);
            span = span_of(first_rank(kept), pass.selecting.range.last);
        } else {
            uint count = count_candidates(source.listing);
            if (count <= CAPACITY) {
                sort_candidates(count, kept.best, span.last.y);
                return count;
            }
            span = pass.selecting.range;
        }
        selecting = !selecting;
    }
}

DEVICE Survey take_survey(Row row, INOUT(Source) source) {
    ChunkWords maxima = start_loading(source.maxima, source.chunk_count);
    find_own_maximum(maxima);
    Survey survey;
    float total;
    if (source.raw) {
        survey.kept = everything_from(workgroup_max_each(uvec2(maxima.most, 0u)).x);
        total = raw_total(source, survey.kept.best);
    } else {
        survey.kept = summarised_survivors();
        total = summarised_total();
    }
    survey.log_total = exact_log(total);
    survey.count = 0u;
    if (survey.kept.best == 0u || row_has(FLAG_ONLY_ID_LOGPROBS)) return survey;
    uint wanted = max(row_logprobs, LIKELY_RANKS), surely_kept = min(survey.kept.best, survey.kept.span.first.y - 1u);
    Span span = span_of(first_rank(survey.kept), wide_max(survey.kept.span.last, down_to(bound_for_count(maxima, surely_kept, wanted))));
    survey.count = gather_first(row, source, survey.kept, span, wanted);
    return survey;
}

// A quad of (best key, log_total, count, unused), then the ranks.
DEVICE uint survey_quad() { return scratch_at() + raw_at + 2u * chunks >> 2; }

DEVICE uint survey_pair(uint i) { return 2u * survey_quad() + SURVEY_HEAD / 2u + i; }

DEVICE void store_survey(Survey survey) {
    uint count = min(survey.count, MAX_LOGPROBS);
    if (thread_id() == 0u) scratch_quads[survey_quad()] = uvec4(survey.kept.best, floatBitsToUint(survey.log_total), count, 0u);
    if (thread_id() < count) scratch_pairs[survey_pair(thread_id())] = candidates[thread_id()];
}

DEVICE Survey load_survey() {
    uvec4 head = scratch_quads[survey_quad()];
    if (thread_id() < MAX_LOGPROBS) candidates[thread_id()] = scratch_pairs[survey_pair(thread_id())];
    barrier();
    Survey survey;
    survey.kept = everything_from(head.x);
    survey.log_total = uintBitsToFloat(head.y);
    survey.count = head.z;
    return survey;
}

DEVICE uint surveyed_logprob(Survey survey, uint key) { return logprob_bits(survey.kept, survey.log_total, key); }

DEVICE void report_top(Survey survey) {
    ROLLED for (uint i = thread_id(); i < top_n; i += WORKGROUP_SIZE) {
        if (i < min(row_logprobs, survey.count))
            write_top(draft_index(), i, vocab_start + ~candidates[i].x, surveyed_logprob(survey, candidates[i].y));
        else write_top(draft_index(), i, NO_TOKEN, MINUS_INFINITY_BITS);
    }
}

// Thread i has the row's i-th id, if it has so many.
DEVICE uint reported_column(Row row) {
    uint list = row.block + row_reported_at;
    return row_reported_at != 0u && thread_id() < state[list] ? state[list + 1u + thread_id()] - vocab_start : NO_TOKEN;
}

DEVICE void report_ids(Row row, Survey survey, bool raw) {
    uint column = reported_column(row), bits = MINUS_INFINITY_BITS;
    if (column != NO_TOKEN) {
        uint logit = one_of_logits(column), key = raw ? key_of(logit) : key_from(row, logit, column, NO_ENTRY);
        if (holds(survey.kept.span, rank_of(key, column))) bits = surveyed_logprob(survey, key);
    }
    write_id_logprob(draft_index(), thread_id(), bits);
}

// Over the padding, which the same threads wrote.
DEVICE void report_certainty(Row row, uint column) {
    if (thread_id() == 0u && !row_has(FLAG_ONLY_ID_LOGPROBS)) write_logprob(draft_index(), 0u, 1u);
    if (thread_id() == 0u && row_logprobs != 0u) write_top(draft_index(), 0u, vocab_start + column, 0u);
    if (reported_column(row) == column) write_id_logprob(draft_index(), thread_id(), 0u);
}

DEVICE void report_token(Row row, Source source, Survey survey, uvec2 rank) {
    uint bits = surveyed_logprob(survey, rank.y);
    if (!wide_less(rank, candidates[survey.count - 1u])) {
        ROLLED for (uint i = thread_id(); i < survey.count; i += WORKGROUP_SIZE)
            if (wide_equal(candidates[i], rank)) write_logprob(draft_index(), bits, i + 1u);
        return;
    }
    Span ahead = span_of(first_rank(survey.kept), rank);
    Sweep packs = plan_sweep(source, ahead);
    uint place = 0u;
    ROLLED for (uint item = packs.begin + thread_id(); item < packs.end; item += WORKGROUP_SIZE)
        place += bit_count(members_of(read_pack(row, packs, item), ahead));
    place += workgroup_count_ahead(place);
    if (thread_id() == WORKGROUP_SIZE - 1u) write_logprob(draft_index(), bits, place);
}

DEVICE void run() {
    refresh_cache();
    clear_histogram();
    Listing listing = no_listing();
    Row row = no_row();
    row.block = open_record();
    bool raw = row_has(FLAG_RAW_LOGPROBS), asked = raw;
    if (has_option(OPTION_SURVEY_ONLY) && !raw) return;
    Source source = source_of(raw, chunks, listing);
    if (!raw) {
        await_previous();
        row = row_at(row.block, progress_of(row.block));
        row.holds_stops = summary(SUMMARY_HOLDS_STOPS) != 0u;
        asked = row_has(FLAG_PROCESSED_LOGPROBS) && drew_from_logits();
        source = drawn_source(row, listing);
    }
    Survey survey;
    if (raw && has_option(OPTION_SURVEYED)) survey = load_survey();
    else if (asked) survey = take_survey(row, source);
    if (has_option(OPTION_SURVEY_ONLY)) {
        store_survey(survey);
        return;
    }
    if (asked) report_top(survey);
    if (asked && thread_id() < id_n) report_ids(row, survey, raw);
    await_previous();
    release_next();
    uint key = summary(SUMMARY_WINNER_KEY), column = summary(SUMMARY_TOKEN) - vocab_start;
    if (asked && key != 0u) {
        if (row_has(FLAG_ONLY_ID_LOGPROBS)) key = 0u;
        else if (raw) key = key_of(one_of_logits(column));  // a forced token's may be 0
        if (key != 0u) report_token(row, source, survey, rank_of(key, column));
        else if (thread_id() == 0u) write_logprob(draft_index(), MINUS_INFINITY_BITS, ALL_BITS);
    } else {
        pad_logprobs(draft_index());
        if (key == FORCED_KEY && row_has(FLAG_PROCESSED_LOGPROBS)) report_certainty(row, column);
    }
}
};

extern "C" __global__ void __launch_bounds__(WORKGROUP_SIZE, RESIDENT_GROUPS) gpusample_logprobs(
    uint* logits,
    uint* unconditional,
    uint* mask,
    uint* tokens,
    const Table blocks,
    uint** state,
    uint* scratch,
    uint* results,
    const Scalars scalars
) {
    Body body;
    static_cast<Scalars&>(body) = scalars;
    body.logits = logits;
    body.unconditional = unconditional;
    body.mask = mask;
    body.tokens = tokens;
    body.blocks = {&blocks};
    body.state = *state;
    __builtin_assume(__isGlobal(body.state));
    body.scratch = scratch;
    body.results = results;
    body.run();
}
