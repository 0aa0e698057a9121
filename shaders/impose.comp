#version 450
// Generated from templates/kernels/impose.jinja by `python -m gpusample.codegen`. Do not edit.
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_EXT_control_flow_attributes : require

layout(constant_id = 0) const uint WORKGROUP_SIZE = 256u;
layout(constant_id = 1) const uint CAPACITY = 1024u;
layout(constant_id = 2) const uint COUNTS_LOOPS = 0u;
layout(local_size_x_id = 0) in;

layout(binding = 0) readonly buffer logits_as_uint { uint logits[]; };
layout(binding = 1) readonly buffer unconditional_as_uint { uint unconditional[]; };
layout(binding = 2) readonly buffer mask_as_uint { uint mask[]; };
layout(binding = 3) readonly buffer tokens_as_uint { uint tokens[]; };
layout(binding = 4) readonly buffer draft_probs_as_uint { uint draft_probs[]; };
layout(binding = 5) readonly buffer blocks_as_uint { uint blocks[]; };
layout(binding = 6) buffer state_as_uint { uint state[]; };
layout(binding = 6) buffer state_as_uvec2 { uvec2 state_pairs[]; };
layout(binding = 6) buffer state_as_uvec4 { uvec4 state_quads[]; };
layout(binding = 7) buffer scratch_as_uint { uint scratch[]; };
layout(binding = 8) buffer to_the_host { uint loops_were_cut, always_one, next_is_demanded; };
layout(push_constant) uniform Scalars { uint vocab, vocab_start, positions, options, blocks_at, logits_at, logits_stride, unconditional_at, unconditional_stride, mask_at, mask_stride, tokens_at, tokens_stride, draft_probs_at, draft_probs_stride, turn, chunks, scratch_stride, matches_at; };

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
#define OPTION_FLOAT16 1u
#define OPTION_BFLOAT16 2u
#define OPTION_MASK_WORDS 4u
#define OPTION_MASK_BYTES 8u
#define OPTION_WIDE_TOKENS 16u
#define OPTION_TREE 4194304u
#define OPTION_SCORING 16777216u
#define OPTION_DEPTHS 33554432u
#define SUMMARY_TOKEN 3u
#define SUMMARY_STATUS 4u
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
#define SUMMARY_GIVEN_P 25u
#define SUMMARY_GIVEN_Q 26u
#define FLAG_GUIDED 2u
#define FLAG_ROUNDED 4u
#define FLAG_COMPOUNDS 8u
#define FLAG_REPETITION_SEES_PROMPT 16u
#define FLAG_FREQUENCY_SEES_PROMPT 32u
#define FLAG_SEARCHES 64u
#define FLAG_MIROSTAT 32768u
#define FLAG_ADAPTIVE_P 65536u
#define STATUS_OK 0u
#define STATUS_EMPTY 1u
#define STATUS_NAN 2u
#define MAX_DRAFT 64u
#define SHARED_WORDS 96u
#define row_prompt_length record[4u]
#define row_capacity record[5u]
#define row_counted_bitmap_at record[9u]
#define row_counts_at record[10u]
#define row_count_bits record[11u]
#define row_running_at record[12u]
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
#define row_running_first uintBitsToFloat(read_in_place(record[70u]))
#define row_running_second uintBitsToFloat(read_in_place(record[71u]))
#define row_running_goal uintBitsToFloat(read_in_place(record[72u]))
#define row_running_rate uintBitsToFloat(read_in_place(record[73u]))
#define NO_TOKEN ALL_BITS
#define FORCED_KEY ALL_BITS  // as a summary's winner
#define HASH_MULTIPLIER 2654435761u
#define NO_ENTRY uvec4(0u, 0u, 0u, 0u)
#define MATCHES_HEAD 4u
#define MATCH_BITS 10u
#define MATCH_BAN ((1u << MATCH_BITS) - 1u)
#define PACKS 1u
#define BIAS_BY_CONTEXT 2139095040u
#define BEFORE_POSITION 2147483648u
#define SHARPNESS 1.0e+01f
#define INVERSE_WIDTH 3.3333333e+00f

shared uint record[SHARED_WORDS];

DEVICE uvec2 either_wide(bool first, uvec2 a, uvec2 b) { return uvec2(either(first, a.x, b.x), either(first, a.y, b.y)); }

DEVICE uvec2 wide_max(uvec2 a, uvec2 b) { return wide_less(a, b) ? b : a; }

DEVICE uvec2 wide_min(uvec2 a, uvec2 b) { return wide_less(a, b) ? a : b; }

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

DEVICE uint ordered(float value) {
    uint bits = floatBitsToUint(value);
    return bits ^ (uint(int(bits) >> 31) | SIGN);
}

DEVICE uint key_of(uint bits) {
    float score = sanitize(bits);
    return score == -HUGE ? 0u : ordered(score);
}

DEVICE float score_of(uint key) { return uintBitsToFloat(key ^ (uint(int(~key) >> 31) | SIGN)); }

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

// Pairs of floats travel as their bits. Their sums depend on the order, so they serve for bounds only.
DEVICE uvec2 floats(float a, float b) { return uvec2(floatBitsToUint(a), floatBitsToUint(b)); }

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

// A variant may be for one type of logits.
DEVICE bool has_any_type() { return ONLY_FLOAT32 + ONLY_FLOAT16 + ONLY_BFLOAT16 == 0; }

DEVICE bool has_halves() { return has_any_type() ? has_option(OPTION_FLOAT16 | OPTION_BFLOAT16) : ONLY_FLOAT32 == 0; }

DEVICE bool has_float16() { return has_any_type() ? has_option(OPTION_FLOAT16) : ONLY_FLOAT16 != 0; }

DEVICE uint one_of_logits(uint column) {
    uint at = logits_at + logit_row() * logits_stride + column;
    uint bits = has_halves() ? half_at(logits, at) : logits[at];
    return either(has_float16(), widen_half(bits & 0xffffu), bits << 16u * uint(has_halves()));
}

DEVICE uint one_of_unconditional(uint column) {
    uint at = unconditional_at + logit_row() * unconditional_stride + column;
    uint bits = has_halves() ? half_at(unconditional, at) : unconditional[at];
    return either(has_float16(), widen_half(bits & 0xffffu), bits << 16u * uint(has_halves()));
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

DEVICE float guided(float score, float base, float scale) {
    float mixed = saturate(add(base, bounded(mul(scale, bounded(sub(score, base))))));
    return either_float(is_finite(max(abs(score), abs(base))), mixed, score);
}

DEVICE float rounded_to_bfloat16(float score) {
    uint bits = floatBitsToUint(score);
    return either_float(is_finite(score), saturate(uintBitsToFloat((bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u)), score);
}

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

DEVICE void advance_by_survivor(Row row, uint key) {
    Survivors kept = summarised_survivors();
    float z = z_by_score(kept, key);
    advance_value(row, value_before(row), z, summarised_total(), probability_of(z, kept.inverse_total));
}

// The column that the draft proposes here. It is outside the vocabulary if the draft has ended.
DEVICE uint drafted_column() { return draft_index() + 1u < positions ? given_token(draft_index()) - vocab_start : NO_TOKEN; }

DEVICE float drafted_probability(uint column) {
    uint drafter_row = group_y() * (positions - 1u) + draft_index();
    return max(sanitize(draft_probs[draft_probs_at + drafter_row * draft_probs_stride + column]), 0.0f);
}

DEVICE uint key_among_survivors(Row row, uint column) {
    if (column >= vocab) return 0u;
    if (!drew_from_logits()) return either(vocab_start + column == summary(SUMMARY_TOKEN), summary(SUMMARY_WINNER_KEY), 0u);
    uint key = key_from(row, one_of_logits(column), column, NO_ENTRY);
    return either(holds(drawable(summarised_survivors()), rank_of(key, column)), key, 0u);
}

DEVICE void run() {
    Row row = open_drawn_row();
    if (thread_id() != 0u || !is_in_turn()) return;
    uint at = scratch_at(), token = NO_TOKEN;
    if (has_option(OPTION_SCORING)) {
        token = given_token(draft_depth());
        scratch[at + SUMMARY_STATUS] = either(token == NO_TOKEN, STATUS_OK, summary(SUMMARY_STATUS) & (STATUS_NAN | STATUS_EMPTY));
    } else if (summary(SUMMARY_WINNER_KEY) != 0u && drafted_column() < vocab) {
        token = vocab_start + drafted_column();
        scratch[at + SUMMARY_GIVEN_Q] = floatBitsToUint(drafted_probability(drafted_column()));
    }
    uint key = key_among_survivors(row, token - vocab_start);
    float p = key == FORCED_KEY ? 1.0f : 0.0f;
    if (key != 0u && key != FORCED_KEY) p = probability_of(z_of(summarised_survivors(), key), reciprocal(summarised_total()));
    scratch[at + SUMMARY_GIVEN_TOKEN] = token;
    scratch[at + SUMMARY_GIVEN_KEY] = key;
    scratch[at + SUMMARY_GIVEN_P] = floatBitsToUint(p);
    if (!has_running_value() || token == NO_TOKEN || key == FORCED_KEY) return;
    if (key != 0u) advance_by_survivor(row, key);
    else state_pairs[running_pair(row, history_length(row))] = value_before(row);  // as accept would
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
