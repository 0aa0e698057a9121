// Generated from templates/kernels/amend.jinja by `python -m gpusample.codegen`. Do not edit.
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
#define OPTION_MASK_WORDS 4u
#define OPTION_MASK_BYTES 8u
#define OPTION_WIDE_TOKENS 16u
#define OPTION_PUBLISH 256u
#define OPTION_APPEND 512u
#define OPTION_TREE 4194304u
#define OPTION_DEPTHS 33554432u
#define OPTION_ANY_TURN 67108864u
#define SUMMARY_TOKEN 3u
#define SUMMARY_STATUS 4u
#define SUMMARY_PASSED 5u
#define SUMMARY_WINNER_KEY 7u
#define SUMMARY_RUNNING_FIRST 18u
#define SUMMARY_RUNNING_SECOND 19u
#define SUMMARY_DEPTH 20u
#define SUMMARY_PARENT 21u
#define FLAG_LIVE 1u
#define FLAG_MIROSTAT 32768u
#define FLAG_ADAPTIVE_P 65536u
#define STATUS_NAN 2u
#define STATUS_STOP 4u
#define STATUS_LOOP 16u
#define MAX_DRAFT 64u
#define SHARED_WORDS 96u
#define FIELD_LENGTH 0u
#define FIELD_STOPPED 1u
#define FIELD_COUNTED 3u
#define row_prompt_length record[4u]
#define row_capacity record[5u]
#define row_counted_list_at record[8u]
#define row_counted_bitmap_at record[9u]
#define row_counts_at record[10u]
#define row_count_bits record[11u]
#define row_running_at record[12u]
#define row_stops_at record[13u]
#define row_forced_at record[19u]
#define row_markers_at record[20u]
#define row_history_at record[26u]
#define row_flags record[27u]
#define row_stop_count record[32u]
#define row_penalty_window read_in_place(record[58u])
#define row_thinking_budget read_in_place(record[65u])
#define row_loop_max_period read_in_place(record[66u])
#define row_loop_min_period read_in_place(record[67u])
#define row_loop_count read_in_place(record[68u])
#define row_loop_min_tokens read_in_place(record[69u])
#define row_running_first uintBitsToFloat(read_in_place(record[70u]))
#define row_running_second uintBitsToFloat(read_in_place(record[71u]))
#define row_running_goal uintBitsToFloat(read_in_place(record[72u]))
#define row_running_rate uintBitsToFloat(read_in_place(record[73u]))
#define NO_TOKEN ALL_BITS
#define FORCED_KEY ALL_BITS  // as a summary's winner
#define HASH_MULTIPLIER 2654435761u
#define MARKER_START 0u
#define MARKER_END 1u
#define MARKER_CLOSING 2u
#define QUADS_AT_ONCE 8u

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

struct Scalars { uint vocab, vocab_start, positions, options, blocks_at, mask_at, mask_stride, tokens_at, tokens_stride, turn, first_row, status_at, token_counts_at, scratch_stride; };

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
uint* mask;
uint* tokens;
TableView blocks;
uint* state;
uint* scratch;
uint* results;
uint* mirror;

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

DEVICE uint word_of(uvec4 quad, uint i) { return i < 2u ? (i == 0u ? quad.x : quad.y) : (i == 2u ? quad.z : quad.w); }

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

// How many of a sorted list are below a value.
DEVICE uint place_in_list(uint value, uint list, uint count) {
    uint low = 0u;
    ROLLED for (uint high = count; low < high;) {
        uint middle = (low + high) >> 1;
        if (state[list + middle] < value) low = middle + 1u; else high = middle;
    }
    return low;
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

DEVICE uint mask_row() { return mask_at + logit_row() * mask_stride; }

DEVICE float probability_of(float z, float inverse_total) { return saturate(mul(exact_exp(z), inverse_total)); }

// By one thread: the running value after a forced token, or after the survivor with this key.
DEVICE void advance_by_certainty(Row row) { advance_value(row, value_before(row), 0.0f, 1.0f, probability_of(0.0f, reciprocal(1.0f))); }

// The column that the draft proposes here. It is outside the vocabulary if the draft has ended.
DEVICE uint drafted_column() { return draft_index() + 1u < positions ? given_token(draft_index()) - vocab_start : NO_TOKEN; }

// Whether a token is to be drawn: the row is not idle, stopped or full.
DEVICE bool is_drawing(Row row) { return row_has(FLAG_LIVE) && row.stopped == 0u && history_length(row) < row_capacity; }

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

DEVICE uint listed_for_position(Row row) {
    uint list = row.block + row_forced_at + 1u, count = state[list - 1u], position = position_of(row);
    uint index = place_in_list(position, list, count);
    return index < count && state[list + index] == position ? state[list + count + index] : NO_TOKEN;
}

struct Marker { uint at; uint size; };

DEVICE Marker marker_of(Row row, uint which) {
    uint list = row.block + row_markers_at;
    Marker marker;
    marker.at = list + state[list + which];
    marker.size = state[list + which + 1u] - state[list + which];
    return marker;
}

// Whether the marker's first `length` tokens lie just ahead of the place `end`.
DEVICE bool lies_before(Row row, Marker marker, uint length, uint end) {
    uint matched = 0u;
    ROLLED while (matched < min(length, end) && token_at(row, end - 1u - matched) == state[marker.at + length - 1u - matched]) matched++;
    return matched == length;
}

// The places that follow the last start marker and the last end marker, or 0. Only what follows a start counts, so the
// search goes backwards until it has one.
DEVICE uvec2 find_markers(Row row) {
    Marker start = marker_of(row, MARKER_START), end = marker_of(row, MARKER_END);
    uint start_token = state[start.at + start.size - 1u], end_token = state[end.at + end.size - 1u];
    uint length = history_length(row), last_stored = max(row.stored, 1u) - 1u >> 2;
    uvec2 found = WIDE_ZERO;
    ROLLED for (uint left = length + 3u >> 2; left != 0u && found.x == 0u; left -= min(left, QUADS_AT_ONCE * WORKGROUP_SIZE)) {
        uint promising = 0u;
        UNROLL for (uint i = 0u; i < QUADS_AT_ONCE; i++) {
            uint back = i * WORKGROUP_SIZE + thread_id(), quad = left - 1u - back;
            uvec4 stored = state_quads[(history_word(row, 0u) >> 2) + min(quad, last_stored)];
            uint bits = either(quad >= row.stored >> 2, 15u, 0u);  // drafts are not stored
            UNROLL for (uint j = 0u; j < 4u; j++) {
                bool starts = word_of(stored, j) == start_token, ends = word_of(stored, j) == end_token;
                bits |= either(starts || ends, 1u << j, 0u);
            }
            promising |= either(back < left, bits, 0u) << 4u * i;
        }
        ROLLED for (; promising != 0u; promising &= promising - 1u) {
            uint bit = lowest_bit(promising), after = 4u * (left - 1u - (bit >> 2) * WORKGROUP_SIZE - thread_id()) + (bit & 3u) + 1u;
            if (after > found.x && after <= length && lies_before(row, start, start.size, after)) found.x = after;
            if (after > found.y && after <= length && lies_before(row, end, end.size, after)) found.y = after;
        }
        found = workgroup_max_each(found);
    }
    return found;
}

DEVICE uint closing_token(Row row) {
    uvec2 found = find_markers(row);
    uint thought = history_length(row) - found.x;
    bool ended = found.y >= found.x + marker_of(row, MARKER_END).size;
    if (found.x == 0u || ended || thought < row_thinking_budget) return NO_TOKEN;
    Marker closing = marker_of(row, MARKER_CLOSING);
    uint begun = thread_id();
    if (begun >= closing.size || begun > thought || !lies_before(row, closing, begun, history_length(row))) begun = 0u;
    return state[closing.at + workgroup_max_each(uvec2(begun, 0u)).x];
}

DEVICE bool is_masked(uint column) {
    if (has_option(OPTION_MASK_BYTES)) return (byte_at(mask, mask_row() + column) & 1u) == 0u;
    return has_option(OPTION_MASK_WORDS) && (mask[mask_row() + (column >> 5)] >> (column & 31u) & 1u) == 0u;
}

DEVICE uint forced_token(Row row) {
    uint token = row_forced_at != 0u ? listed_for_position(row) : NO_TOKEN;
    if (token == NO_TOKEN && row_markers_at != 0u) token = closing_token(row);
    return token != NO_TOKEN && is_masked(token - vocab_start) ? NO_TOKEN : token;
}

// Thread i has the period i + 1. Returns the one token that would complete a loop of that period, if there is one.
DEVICE uint looping_token(Row row) {
    uint period = thread_id() + 1u, length = history_length(row);
    uint accepted = either(length >= row_prompt_length, position_of(row), 0u) + 1u;  // a stateless row has none
    bool in_range = period >= row_loop_min_period && period <= row_loop_max_period;
    if (!in_range || period * row_loop_count > accepted || position_of(row) + 1u < row_loop_min_tokens) return NO_TOKEN;
    uint needed = period * (row_loop_count - 1u) - 1u, matched = 0u;
    ROLLED while (matched < needed && token_at(row, length - 1u - matched) == token_at(row, length - 1u - matched - period)) matched++;
    return matched == needed ? token_at(row, length - period) : NO_TOKEN;
}

DEVICE void run() {
    release_next();
    refresh_cache();
    uint block = open_record();
    Row row = row_at(block, progress_of(block));
    bool in_turn = is_in_turn() || has_option(OPTION_ANY_TURN), draws = in_turn && is_drawing(row);
    uint forced = NO_TOKEN, looping = NO_TOKEN;
    if (draws) {
        if (!has_option(OPTION_ANY_TURN)) forced = forced_token(row);
        looping = looping_token(row);
    }
    await_previous();
    if (!in_turn) return;

    uint token = summary(SUMMARY_TOKEN), status = summary(SUMMARY_STATUS), passed = summary(SUMMARY_PASSED);
    if (forced != NO_TOKEN) {
        token = forced;
        status = status & STATUS_NAN | either(is_stop(row, token), STATUS_STOP, 0u);
        passed = uint(token - vocab_start == drafted_column());
    }
    status |= workgroup_max_each(uvec2(either(token == looping && token != NO_TOKEN, STATUS_LOOP, 0u), 0u)).x;
    if (thread_id() != 0u) return;
    if (forced != NO_TOKEN) {
        scratch[scratch_at() + SUMMARY_WINNER_KEY] = FORCED_KEY;
        if (has_running_value()) advance_by_certainty(row);
    }
    scratch[scratch_at() + SUMMARY_TOKEN] = token;
    scratch[scratch_at() + SUMMARY_STATUS] = status;
    scratch[scratch_at() + SUMMARY_PASSED] = either_if_any(status & (STATUS_STOP | STATUS_LOOP), 0u, passed);
    if (has_option(OPTION_PUBLISH)) publish_token(row, token, status, draws && token != NO_TOKEN);
}
};

extern "C" __global__ void __launch_bounds__(WORKGROUP_SIZE, RESIDENT_GROUPS) gpusample_amend(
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
