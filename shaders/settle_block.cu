// Generated from templates/kernels/settle_block.jinja by `python -m gpusample.codegen`. Do not edit.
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

#define HUGE 1.0e+30f
#define LARGEST_SCORE 9.9999994e+29f
#define LOG2_E 1.442695e+00f
#define LN_2 6.931472e-01f
#define SIGN 0x80000000u
#define ALL_BITS 0xffffffffu
#define SMALLEST_BITS 0x00800000u
#define WIDE_ZERO uvec2(0u, 0u)
#define WIDE_MOST uvec2(ALL_BITS, ALL_BITS)
#define LOWEST_KEY 1u
#define INFINITE_KEY (floatBitsToUint(HUGE) | SIGN)
#define OPTION_WIDE_TOKENS 16u
#define OPTION_TREE 4194304u
#define OPTION_DEPTHS 33554432u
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
#define SUMMARY_GIVEN_TOKEN 23u
#define SUMMARY_GIVEN_KEY 24u
#define SUMMARY_ENDING_TOKEN 27u
#define SUMMARY_ENDING_KEY 28u
#define FLAG_MIROSTAT 32768u
#define FLAG_ADAPTIVE_P 65536u
#define STATUS_NAN 2u
#define STATUS_STOP 4u
#define MAX_DRAFT 64u
#define SHARED_WORDS 96u
#define row_prompt_length record[4u]
#define row_capacity record[5u]
#define row_running_at record[12u]
#define row_stops_at record[13u]
#define row_flags record[27u]
#define row_stop_count record[32u]
#define row_min_tokens read_in_place(record[64u])
#define row_running_first uintBitsToFloat(read_in_place(record[70u]))
#define row_running_second uintBitsToFloat(read_in_place(record[71u]))
#define row_running_goal uintBitsToFloat(read_in_place(record[72u]))
#define row_running_rate uintBitsToFloat(read_in_place(record[73u]))
#define NO_TOKEN ALL_BITS
#define FORCED_KEY ALL_BITS  // as a summary's winner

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

struct Scalars { uint positions, options, blocks_at, tokens_at, tokens_stride, turn, scratch_stride; };

struct Shared {
    uvec2 partials[2u * MOST_SUBGROUPS];
    uint record[SHARED_WORDS];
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
uint* tokens;
TableView blocks;
uint* state;
uint* scratch;

#define tokens_quads ((uvec4*)tokens)
#define tokens_pairs ((uvec2*)tokens)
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

// Computing both sides costs less than a branch.
DEVICE float either_float(bool first, float a, float b) {
    return uintBitsToFloat(either(first, floatBitsToUint(a), floatBitsToUint(b)));
}

// A computed value, finite, and +0 wherever a device might have flushed it.
DEVICE float limited(float value, float limit) {
    uint bits = floatBitsToUint(value);
    uint magnitude = min(bits & ~SIGN, floatBitsToUint(limit));
    return uintBitsToFloat(magnitude <= SMALLEST_BITS ? 0u : magnitude | (bits & SIGN));
}

DEVICE float saturate(float value) { return limited(value, LARGEST_SCORE); }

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

DEVICE float score_of(uint key) { return uintBitsToFloat(key ^ (uint(int(~key) >> 31) | SIGN)); }

// The ranks from `first` down to `last`.
struct Span { uvec2 first; uvec2 last; };

DEVICE Span span_of(uvec2 first, uvec2 last) {
    Span span;
    span.first = first;
    span.last = last;
    return span;
}

// The last rank that has this key.
DEVICE uvec2 down_to(uint key) { return uvec2(0u, key); }

uint partials_at = 0u;

DEVICE uvec2 max_each(uvec2 a, uvec2 b) { return uvec2(max(a.x, b.x), max(a.y, b.y)); }

DEVICE uvec2 subgroup_max_each(uvec2 pair) { return uvec2(lanes_max(pair.x), lanes_max(pair.y)); }

// Pairs of floats travel as their bits. Their sums depend on the order, so they serve for bounds only.
DEVICE uvec2 floats(float a, float b) { return uvec2(floatBitsToUint(a), floatBitsToUint(b)); }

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

DEVICE bool in_tree() { return PATHS != 0 && has_option(OPTION_TREE); }

DEVICE bool has_depths() { return PATHS != 0 && has_option(OPTION_DEPTHS); }

DEVICE uint draft_depth() { return in_tree() ? summary(SUMMARY_DEPTH) : has_depths() ? given_token(MAX_DRAFT) : draft_index(); }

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

DEVICE bool has_running_value() { return row_has(FLAG_MIROSTAT | FLAG_ADAPTIVE_P); }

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

// A collective, which awaits the previous kernel. The row gets the scores that its draw saw.
DEVICE Row open_drawn_row() {
    Row row = open_row();
    release_next();
    row.holds_stops = summary(SUMMARY_HOLDS_STOPS) != 0u;
    return row;
}

// By one thread: the running value after a forced token, or after the survivor with this key.
DEVICE void advance_by_certainty(Row row) { advance_value(row, value_before(row), 0.0f, 1.0f, probability_of(0.0f, reciprocal(1.0f))); }

DEVICE void advance_by_survivor(Row row, uint key) {
    Survivors kept = summarised_survivors();
    float z = z_by_score(kept, key);
    advance_value(row, value_before(row), z, summarised_total(), probability_of(z, kept.inverse_total));
}

// Ends a block at the last position where weigh_block allows it. Before that, the drafts take the place of what was drawn.
// One workgroup per position.
DEVICE void run() {
    Row row = open_drawn_row();
    uint mine = min(thread_id(), positions - 1u), at = scratch_at();
    uint last = workgroup_max_each(uvec2(either_if_any(summary_at(mine, SUMMARY_ENDING_KEY), mine, 0u), 0u)).x;
    if (thread_id() != 0u || draft_index() > last || summary(SUMMARY_GIVEN_TOKEN) == NO_TOKEN) return;
    bool ends = draft_index() == last;
    uint token = summary(ends ? SUMMARY_ENDING_TOKEN : SUMMARY_GIVEN_TOKEN), key = summary(ends ? SUMMARY_ENDING_KEY : SUMMARY_GIVEN_KEY);
    bool stops = is_stop(row, token);
    scratch[at + SUMMARY_TOKEN] = token;
    scratch[at + SUMMARY_WINNER_KEY] = key;
    scratch[at + SUMMARY_STATUS] = summary(SUMMARY_STATUS) & STATUS_NAN | either(stops, STATUS_STOP, 0u);
    scratch[at + SUMMARY_PASSED] = uint(!ends && !stops);
    if (!ends || !has_running_value()) return;
    if (key == FORCED_KEY) advance_by_certainty(row); else advance_by_survivor(row, key);
}
};

extern "C" __global__ void __launch_bounds__(WORKGROUP_SIZE, RESIDENT_GROUPS) gpusample_settle_block(
    uint* tokens,
    const Table blocks,
    uint** state,
    uint* scratch,
    const Scalars scalars
) {
    Body body;
    static_cast<Scalars&>(body) = scalars;
    body.tokens = tokens;
    body.blocks = {&blocks};
    body.state = *state;
    __builtin_assume(__isGlobal(body.state));
    body.scratch = scratch;
    body.run();
}
