// Generated from templates/kernels/race.jinja by `python -m gpusample.codegen`. Do not edit.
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
#define OPTION_FLOAT16 1u
#define OPTION_BFLOAT16 2u
#define OPTION_MASK_WORDS 4u
#define OPTION_MASK_BYTES 8u
#define OPTION_WIDE_TOKENS 16u
#define OPTION_DRAFT_PROBS 32u
#define OPTION_PUBLISH 256u
#define OPTION_APPEND 512u
#define OPTION_SUMMARY 2048u
#define OPTION_TWO_SHORTCUTS 16384u
#define OPTION_BESIDE 32768u
#define OPTION_TREE 4194304u
#define OPTION_DEPTHS 33554432u
#define SUMMARY_DEFERRED 0u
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
#define FLAG_LIVE 1u
#define FLAG_GUIDED 2u
#define FLAG_ROUNDED 4u
#define FLAG_COMPOUNDS 8u
#define FLAG_REPETITION_SEES_PROMPT 16u
#define FLAG_FREQUENCY_SEES_PROMPT 32u
#define FLAG_SEARCHES 64u
#define FLAG_RACES 128u
#define FLAG_NUCLEUS 256u
#define FLAG_MIN_P_BOUNDS 1024u
#define FLAG_MIN_P_AFTER_TEMPERATURE 2048u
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
#define row_contexts_at record[24u]
#define row_history_at record[26u]
#define row_flags record[27u]
#define row_mass_scale uintBitsToFloat(record[31u])
#define row_stop_count record[32u]
#define row_scale uintBitsToFloat(read_in_place(record[36u]))
#define row_temperature uintBitsToFloat(read_in_place(record[37u]))
#define row_top_p read_in_place(record[44u])
#define row_log_min_p uintBitsToFloat(read_in_place(record[45u]))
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
#define ASK_COUNT 256u
#define NO_CUT 0u
#define DRAFT_PASSED INFINITE_KEY  // above every other value
#define RACE_MARGIN 2.0f
#define RACE_ROUNDS 16u
#define INSIDE 0u
#define OUTSIDE 1u
#define UNDECIDED 2u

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

struct Scalars { uint vocab, vocab_start, positions, options, blocks_at, logits_at, logits_stride, unconditional_at, unconditional_stride, mask_at, mask_stride, tokens_at, tokens_stride, turn, first_row, status_at, token_counts_at, chunks, chunk_shift, most_singles, scratch_stride, nans_at, matches_at; };

struct Shared {
    uvec2 partials[2u * MOST_SUBGROUPS];
    uint record[SHARED_WORDS];
    uint chunk_list[CAPACITY];
    uint claims[2];  // of chunk_list, and of candidates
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
decltype(Shared::chunk_list)& chunk_list = shared.chunk_list;
decltype(Shared::claims)& claims = shared.claims;
decltype(Shared::leading_values)& leading_values = shared.leading_values;
uint* logits;
uint* unconditional;
uint* mask;
uint* tokens;
TableView blocks;
uint* state;
uint* scratch;
uint* results;
uint* mirror;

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
#define mirror_quads ((uvec4*)mirror)
#define mirror_pairs ((uvec2*)mirror)
#define half_at(buffer, at) uint(((unsigned short*)buffer)[at])
#define byte_at(buffer, at) uint(((unsigned char*)buffer)[at])
#define word_if(wanted, buffer, at, offset) ((wanted) ? (buffer + (at))[offset] : 0u)
#define write_if_bound(buffer, at, value) if (buffer) *(volatile uint*)(buffer + (at)) = value

const uint thread = thread_number();
DEVICE uint thread_id() { return thread; }
DEVICE uint lane_id() { return thread & 31u; }
DEVICE uint subgroup_id() { return thread >> 5; }

DEVICE uvec2 either_wide(bool first, uvec2 a, uvec2 b) { return uvec2(either(first, a.x, b.x), either(first, a.y, b.y)); }

DEVICE uvec2 wide_not(uvec2 a) { return uvec2(~a.x, ~a.y); }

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

DEVICE uvec2 workgroup_sum_floats(uvec2 value) {
    partials_at ^= MOST_SUBGROUPS;
    value = subgroup_sum_floats(value);
    if (lane_id() == 0u) partials[partials_at + subgroup_id()] = value;
    barrier();
    value = lane_id() < subgroup_count() ? partials[partials_at + lane_id()] : WIDE_ZERO;
    if (subgroup_count() > subgroup_width()) {
        ROLLED for (uint i = lane_id() + subgroup_width(); i < subgroup_count(); i += subgroup_width())
            value = add_floats(value, partials[partials_at + i]);
    }
    return subgroup_sum_floats(value);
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

DEVICE uint running_pair(Row row, uint place) { return (row.block + row_running_at >> 1) + place; }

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
        UNROLL for (uint i = 0u; i < HELD; i++) values.bits[i] = either(is_nan(values.bits[i]), MINUS_INFINITY_BITS, values.bits[i]);
    }
    return found;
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

DEVICE float total_weight(Totals totals) { return from_fixed(totals.mass); }

DEVICE void min_p_end(Row row, INOUT(Stage) stage) { stage.end = down_to(key_above(stage.kept, row_log_min_p)); }

DEVICE void temperature_set(Row row, INOUT(Stage) stage) {
    stage.kept.scale = row_scale;
    stage.kept.temperature = row_temperature;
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

DEVICE uint perturbed(float z, float noise) { return ordered(saturate(add(z, noise))); }

// The high word bounds a token's noise, so few need the low word and the logarithms.
DEVICE bool may_reach(float least, float z, uint high_word) {
    return z + LN_2 * (32.0f - noise_depth(high_word)) + 0.001f >= least;
}

// What prepare found. A row's `bounds` are loaded only for the race, and `top_bound` is the largest of them.
struct Prepared { Row row; uint best; bool has_nan; ChunkWords maxima; ChunkWords bounds; uint top_bound; };

DEVICE uint race_bounds() { return scratch_at() + MAXIMA_AT + chunks + most_singles; }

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

// Where min-p ends the survivors, if no stage before it moves the best token.
DEVICE Survivors bounded_by_min_p(Row row, uint best) {
    Survivors kept = everything_from(best);
    if (!row_has(FLAG_MIN_P_BOUNDS)) return kept;
    Stage stage = first_stage(kept);
    if (row_has(FLAG_MIN_P_AFTER_TEMPERATURE)) temperature_set(row, stage);
    min_p_end(row, stage);
    kept.span.last = stage.end;
    return kept;
}

DEVICE uint race_masses() { return race_bounds() + chunks + most_singles; }

DEVICE float rough_weight(uint best, float score) { return rough_exp2(sub(score, score_of(best)) * (row_mass_scale * LOG2_E)); }

// This thread's share of the weight ahead of a token, and of the rest, in the packs of a sweep.
DEVICE uvec2 weigh_around(Prepared prepared, Sweep packs, uvec2 tested) {
    uint tying = least_order(tested.y), beating = least_order(tested.y + 1u);
    float ahead = 0.0f, rest = 0.0f;
    ROLLED for (uint item = thread_id(); item < packs.end; item += WORKGROUP_SIZE) {
        Pack pack = read_pack(prepared.row, packs, item);
        if (prepared.has_nan) drop_nans(pack.scores);
        float pack_ahead = 0.0f, pack_rest = 0.0f;
        UNROLL for (uint i = 0u; i < PACK; i++) {
            float weight = rough_weight(prepared.best, uintBitsToFloat(pack.scores.bits[i]));
            bool is_ahead = order_of(pack.scores.bits[i]) >= (pack.column + i < ~tested.x ? tying : beating);
            if (is_ahead) pack_ahead += weight; else pack_rest += weight;
        }
        ahead += pack_ahead;
        rest += pack_rest;
    }
    return floats(ahead, rest);
}

// Whether less than top_p of the mass is ranked ahead of this token.
DEVICE uint test_nucleus(Prepared prepared, INOUT(Listing) listing, uvec2 tested) {
    uint best = prepared.best, maxima = prepared.maxima.array, chunk_count = prepared.maxima.count, top_p = row_top_p;
    float error = 4e-5f + 6e-8f * float(vocab / (PACK * WORKGROUP_SIZE));
    float dust = float(vocab) * 9.094947e-13f;  // the exact masses are rounded
    float inner = float(top_p) * 2.3283064e-10f, outer = (float(~top_p) + 1.0f) * 2.3283064e-10f;
    float weight = rough_weight(best, score_of(tested.y));
    float behind = float(PACK << chunk_shift) * weight;  // the most that a chunk can have behind it
    float reaching = 0.0f, others = 0.0f, least = 0.0f;
    ROLLED for (uint lot = 0u; lot < chunk_count; lot += LOT_SPAN) {
        Neighbours both = load_keys_and_words(maxima, race_masses(), chunk_count, lot);
        Lot keys = both.keys, relative = both.words;
        float firsts[CHUNKS_AT_ONCE], sum = 0.0f;
        UNROLL for (uint i = 0u; i < CHUNKS_AT_ONCE; i++) {
            firsts[i] = rough_weight(best, score_or_least(keys.word[i]));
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
    list_chunks(listing, start_loading(maxima, chunk_count), tested.y);
    Sweep packs = covering(sweep_of_list(listing, maxima, chunk_count, false), listing, span_of(WIDE_MOST, tested));
    uvec2 sums = weigh_around(prepared, packs, tested);
    sums = workgroup_sum_floats(add_floats(sums, floats(0.0f, packs.listed ? others : 0.0f)));
    float against = uintBitsToFloat(sums.x) * outer, towards = uintBitsToFloat(sums.y) * inner;
    return abs(against - towards) <= error * (against + towards) + dust ? UNDECIDED : against < towards ? INSIDE : OUTSIDE;
}

// The winner among the listed chunks' survivors that can reach `least`. A thread takes one token, and rolls its noise
// while the logit is on its way.
DEVICE Winner draw_listed(Row row, Survivors kept, uint listed, float least) {
    Dice dice = dice_of(row, STREAM_DRAW);
    Winner leader = no_winner();
    uint tokens_each = PACK << chunk_shift;
    ROLLED for (uint item = thread_id(); item < listed * tokens_each; item += WORKGROUP_SIZE) {
        uint chunk = chunk_list[item / PACK >> chunk_shift], part = item & (tokens_each - 1u);
        uint column = column_at(chunk, part);
        if (is_single(chunk)) column = part == 0u ? single_column(row, chunk) : vocab;
        if (column >= vocab) continue;
        uint logit = one_of_logits(column);
        uvec2 noise = noise_bits(dice, vocab_start + column);
        uvec2 rank = rank_of(key_from(row, logit, column, NO_ENTRY), column);
        float z = z_of(kept, rank.y);
        if (holds(kept.span, rank) && may_reach(least, z, noise.y)) leader = better_of(leader, winner_of(perturbed(z, gumbel(noise)), rank));
    }
    return workgroup_winner(leader);
}

DEVICE Winner race(Prepared prepared, Listing listing, Survivors kept) {
    float best = score_of(kept.best), top = score_of(prepared.top_bound), margin = RACE_MARGIN;
    if (abs(best) > 1e9f) return no_winner();
    ROLLED for (uint turn = 0u; turn < RACE_ROUNDS; turn++) {
        // No token of an unlisted chunk can reach `least`, whatever the rounding of its bound.
        float threshold = top - margin * kept.temperature - abs(top) * 2e-6f;
        float least = (threshold - best) * kept.scale + (abs(threshold) + abs(best)) * 5e-7f * kept.scale + 0.002f;
        list_chunks(listing, prepared.bounds, ordered(threshold));
        if (listing.bound == NO_BOUND) break;
        Winner winner = draw_listed(prepared.row, kept, listing.count, least);
        if (winner.value < ordered(least)) {
            margin += RACE_MARGIN;
            continue;
        }
        uint verdict = row_has(FLAG_NUCLEUS) ? test_nucleus(prepared, listing, winner.rank) : INSIDE;
        if (verdict == INSIDE) return winner;
        if (verdict == UNDECIDED) break;
        kept.span.last = just_ahead_of(winner.rank);
    }
    return no_winner();
}

DEVICE void run() {
    Listing listing = no_listing();
    Prepared prepared = await_prepared(true);
    if (has_option(OPTION_TWO_SHORTCUTS) && !row_has(FLAG_RACES)) return;
    Stage stage = first_stage(everything_from(prepared.best));
    Winner winner = no_winner();
    if (is_drawing(prepared.row) && prepared.best != 0u && row_has(FLAG_RACES)) {
        stage.kept = bounded_by_min_p(prepared.row, prepared.best);
        temperature_set(prepared.row, stage);
        winner = race(prepared, listing, stage.kept);
    }
    if (thread_id() == 0u) conclude_or_defer(prepared, stage, winner);
}
};

extern "C" __global__ void __launch_bounds__(WORKGROUP_SIZE, RESIDENT_GROUPS) gpusample_race(
    uint* logits,
    uint* unconditional,
    uint* mask,
    uint* tokens,
    const Table blocks,
    uint** state,
    uint* scratch,
    uint* results,
    uint* mirror,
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
    body.mirror = mirror;
    body.run();
}
