#version 450
// Generated from templates/kernels/prepare.jinja by `python -m gpusample.codegen`. Do not edit.
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_EXT_control_flow_attributes : require

layout(constant_id = 0) const uint WORKGROUP_SIZE = 256u;
layout(constant_id = 1) const uint CAPACITY = 1024u;
layout(constant_id = 2) const uint COUNTS_LOOPS = 0u;
layout(local_size_x_id = 0) in;

layout(binding = 0) readonly buffer logits_as_uint { uint logits[]; };
layout(binding = 0) readonly buffer logits_as_uvec4 { uvec4 logits_quads[]; };
layout(binding = 1) readonly buffer unconditional_as_uint { uint unconditional[]; };
layout(binding = 1) readonly buffer unconditional_as_uvec4 { uvec4 unconditional_quads[]; };
layout(binding = 2) readonly buffer mask_as_uint { uint mask[]; };
layout(binding = 3) readonly buffer tokens_as_uint { uint tokens[]; };
layout(binding = 4) readonly buffer blocks_as_uint { uint blocks[]; };
layout(binding = 5) readonly buffer state_as_uint { uint state[]; };
layout(binding = 5) readonly buffer state_as_uvec4 { uvec4 state_quads[]; };
layout(binding = 6) buffer scratch_as_uint { uint scratch[]; };
layout(binding = 6) buffer scratch_as_uvec4 { uvec4 scratch_quads[]; };
layout(binding = 7) buffer to_the_host { uint loops_were_cut, always_one, next_is_demanded; };
layout(push_constant) uniform Scalars { uint vocab, vocab_start, positions, options, blocks_at, logits_at, logits_stride, unconditional_at, unconditional_stride, mask_at, mask_stride, tokens_at, tokens_stride, turn, chunks, chunk_shift, most_singles, scratch_stride, nans_at, raw_at, matches_at; };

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
#define STREAM_DRAW 0u
#define OPTION_FLOAT16 1u
#define OPTION_BFLOAT16 2u
#define OPTION_MASK_WORDS 4u
#define OPTION_MASK_BYTES 8u
#define OPTION_WIDE_TOKENS 16u
#define OPTION_RACE 64u
#define OPTION_PACK_MAXIMA 128u
#define OPTION_TREE 4194304u
#define OPTION_DEPTHS 33554432u
#define SUMMARY_DEPTH 20u
#define FLAG_GUIDED 2u
#define FLAG_ROUNDED 4u
#define FLAG_COMPOUNDS 8u
#define FLAG_REPETITION_SEES_PROMPT 16u
#define FLAG_FREQUENCY_SEES_PROMPT 32u
#define FLAG_SEARCHES 64u
#define FLAG_RACES 128u
#define FLAG_NUCLEUS 256u
#define FLAG_RAW_LOGPROBS 4096u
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
#define row_mass_scale uintBitsToFloat(record[31u])
#define row_stop_count record[32u]
#define row_temperature uintBitsToFloat(read_in_place(record[37u]))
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
#define PACKS 4u
#define HELD (PACKS * PACK)
#define BIAS_BY_CONTEXT 2139095040u
#define BEFORE_POSITION 2147483648u

shared uint record[SHARED_WORDS];
shared uint any_nan;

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

DEVICE uint ordered(float value) {
    uint bits = floatBitsToUint(value);
    return bits ^ (uint(int(bits) >> 31) | SIGN);
}

DEVICE uint key_of(uint bits) {
    float score = sanitize(bits);
    return score == -HUGE ? 0u : ordered(score);
}

DEVICE float score_of(uint key) { return uintBitsToFloat(key ^ (uint(int(~key) >> 31) | SIGN)); }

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

// The noise is at most -ln(u), so at most LN_2 * (32 - noise_depth(the high word)).
DEVICE float noise_depth(uint word) { return rough_log2(float(word) + 1.1641532e-10f); }

struct Dice { uvec2 seed; uint position; uint stream; };

DEVICE uvec4 roll(Dice dice, uint quad, uint word) {
    return philox(uvec4(quad, word, dice.position, dice.stream), dice.seed);
}

DEVICE uint high_word_of(Dice dice, uint token) { return pick_word(roll(dice, token >> 2, 0u), token); }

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
DEVICE uvec4 quad_of_logits(uint at) { return streamed(logits_quads[at]); }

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

// Only prepare holds several packs, and it reads each once.
DEVICE uvec4 quad_of_unconditional(uint at) { return streamed(unconditional_quads[at]); }

// No branch lies between the loads, so all are in flight at once. A 16-bit element goes to the upper half, which for
// bfloat16 is its float32.
DEVICE Values load_unconditional(uint pack) {
    Values values;
    uint start = unconditional_at + logit_row() * unconditional_stride, whole_packs = vocab / PACK;
    bool aligned = (start & (has_halves() ? 7u : 3u)) == 0u && whole_packs != 0u;
    bool at_edge = pack + (PACKS - 1u) * chunks >= whole_packs;
    UNROLL for (uint i = 0u; i < HELD; i++) values.bits[i] = 0u;
    if (aligned && has_halves()) {
        UNROLL for (uint j = 0u; j < PACKS; j++) {
            uvec4 quad = quad_of_unconditional((start >> 3) + min(pack + j * chunks, whole_packs - 1u));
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
            uvec4 quad = quad_of_unconditional((start >> 2) + 2u * min(pack + (j >> 1) * chunks, whole_packs - 1u) + (j & 1u));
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
                values.bits[i] = half_at(unconditional, at) << 16;
            }
        } else if (singly) {
            UNROLL for (uint i = 0u; i < HELD; i++) values.bits[i] = unconditional[start + min(column_at(pack, i), vocab - 1u)];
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

DEVICE float pack_maximum(Values values, uint j) {
    float best = -HUGE;
    UNROLL for (uint i = j * PACK; i < (j + 1u) * PACK; i++) best = max(best, uintBitsToFloat(values.bits[i]));
    return best;
}

// The best score of each pack, as bits.
DEVICE uvec4 pack_maxima(Values values) {
    return uvec4(floatBitsToUint(pack_maximum(values, 0u)), floatBitsToUint(pack_maximum(values, 1u)), floatBitsToUint(pack_maximum(values, 2u)), floatBitsToUint(pack_maximum(values, 3u)));
}

DEVICE float largest(uvec4 bits) {
    return max(max(uintBitsToFloat(bits.x), uintBitsToFloat(bits.y)), max(uintBitsToFloat(bits.z), uintBitsToFloat(bits.w)));
}

// For raw logprobs. Here a chunk is exactly what a thread holds, and the sum's order is the reference's.
DEVICE void write_raw_sum(INOUT(Values) values, uint chunk) {
    uint bits = floatBitsToUint(largest(pack_maxima(values))), key = key_of(bits);
    float best = sanitize(bits), sum = 0.0f;
    if (best == HUGE) {
        UNROLL for (uint i = 0u; i < HELD; i++) values.bits[i] = floatBitsToUint(min(uintBitsToFloat(values.bits[i]), HUGE));
    }
    UNROLL for (uint i = 0u; i < HELD; i++) sum = add(sum, short_exp(sub(uintBitsToFloat(values.bits[i]), best)));
    if (chunk >= chunks) return;
    scratch[scratch_at() + raw_at + chunk] = key;
    scratch[scratch_at() + raw_at + chunks + chunk] = floatBitsToUint(sum);
}

DEVICE void guide_and_round(INOUT(Values) values, uint pack) {
    UNROLL for (uint i = 0u; i < HELD; i++) values.bits[i] = floatBitsToUint(sanitize(values.bits[i]));
    if (row_has(FLAG_GUIDED)) {
        Values base = load_unconditional(pack);
        float scale = row_guidance;
        UNROLL for (uint i = 0u; i < HELD; i++)
            values.bits[i] = floatBitsToUint(guided(uintBitsToFloat(values.bits[i]), sanitize(base.bits[i]), scale));
    }
    if (row_has(FLAG_ROUNDED)) {
        UNROLL for (uint i = 0u; i < HELD; i++) values.bits[i] = floatBitsToUint(rounded_to_bfloat16(uintBitsToFloat(values.bits[i])));
    }
}

// A chunk so far. Only a race has the last two: the largest of score + temperature * noise's bound, short of
// a constant, and the mass relative to the best score.
struct Digest { float best; float bound; float mass; };

DEVICE Digest empty_digest() {
    Digest digest;
    digest.best = digest.bound = -HUGE;
    digest.mass = 0.0f;
    return digest;
}

DEVICE bool races() { return has_option(OPTION_RACE) && row_has(FLAG_RACES); }

DEVICE float perturbed_bound(float score, float temperature, uint high_word) { return -LN_2 * temperature * noise_depth(high_word) + score; }

DEVICE float relative_weight(float score, float best) { return rough_exp2((score - best) * (row_mass_scale * LOG2_E)); }

DEVICE void take_values(Row row, INOUT(Digest) digest, Values values, uint pack, float best) {
    float last_best = digest.best;
    digest.best = max(last_best, best);
#if RACE
    if (!races()) return;
    Dice dice = dice_of(row, STREAM_DRAW);
    float temperature = row_temperature;
    UNROLL for (uint j = 0u; j < PACKS; j++) {
        HighWords high = high_words(dice, vocab_start + column_at(pack, j * PACK));
        UNROLL for (uint i = 0u; i < PACK; i++)
            digest.bound = max(digest.bound, perturbed_bound(uintBitsToFloat(values.bits[j * PACK + i]), temperature, high.word[i]));
    }
    if (!row_has(FLAG_NUCLEUS)) return;
    digest.mass *= relative_weight(last_best, digest.best);
    UNROLL for (uint i = 0u; i < HELD; i++) digest.mass += relative_weight(uintBitsToFloat(values.bits[i]), digest.best);
#endif
}

// For the few tokens with rules of their own. `entry` is as for key_from.
DEVICE void take_token(Row row, INOUT(Digest) digest, uint column, uvec4 entry) {
    uint key = key_from(row, one_of_logits(column), column, entry);
    if (key == 0u) return;
    float score = score_of(key), best = max(digest.best, score);
#if RACE
    if (races()) {
        uint high_word = high_word_of(dice_of(row, STREAM_DRAW), vocab_start + column);
        digest.bound = max(digest.bound, perturbed_bound(score, row_temperature, high_word));
        digest.mass = digest.mass * relative_weight(digest.best, best) + relative_weight(score, best);
    }
#endif
    digest.best = best;
}

DEVICE void write_chunk(uint chunk, Digest digest) {
    uint at = scratch_at() + MAXIMA_AT + chunk;
    scratch[at] = key_of(floatBitsToUint(digest.best));
#if RACE
    if (!races()) return;
    uint stride = chunks + most_singles;
    scratch[at + stride] = key_of(floatBitsToUint(digest.bound + 32.0f * LN_2 * row_temperature));
    if (row_has(FLAG_NUCLEUS)) scratch[at + 2u * stride] = floatBitsToUint(digest.mass);
#endif
}

// Returns whether the chunk held a NaN.
DEVICE bool prepare_chunk(Row row, uint chunk) {
    Digest digest = empty_digest();
    bool found_nan = false;
    ROLLED for (uint done = 0u; done < 1u << chunk_shift; done += PACKS) {
        uint pack = min(chunk, chunks - 1u) + done * chunks;
#if RULES
        Bitmaps bitmaps = load_bitmaps(row, pack);
#endif
        Values values = load_logits(pack);
        found_nan = drop_nans(values) || found_nan;
#if RULES
        Selection selection = select_values(pack, bitmaps, count_singles(row) != 0u);
        uint special = (selection.counted | selection.matched) & selection.allowed;
#if RAW_SUMS
        if (row_has(FLAG_RAW_LOGPROBS)) write_raw_sum(values, chunk);
#endif
#if RARE_RULES
        if (changes_every_score()) guide_and_round(values, pack);
#endif
        if ((selection.allowed ^ special) != ALL_BITS) ban_all_but(values, selection.allowed ^ special);
#endif
        uvec4 maxima = pack_maxima(values);
        take_values(row, digest, values, pack, largest(maxima));
#if RULES
        ROLLED for (; special != 0u; special &= special - 1u) {
            uint column = column_at(pack, lowest_bit(special));
            if (column < vocab) take_token(row, digest, column, NO_ENTRY);
        }
#elif !RACE
        if (has_option(OPTION_PACK_MAXIMA) && chunk < chunks)  // here too a chunk is exactly what a thread holds
            scratch_quads[pack_maxima_quad(chunk)] = uvec4(key_of(maxima.x), key_of(maxima.y), key_of(maxima.z), key_of(maxima.w));
#endif
    }
    if (chunk < chunks) write_chunk(chunk, digest);
    return found_nan;
}

// Singles go to the last workgroups first. A small batch has spare ones, which have no chunks.
DEVICE void prepare_singles(Row row) {
    uint first = (groups_x() - 1u - group_x()) * WORKGROUP_SIZE + thread_id();
    ROLLED for (uint index = first; index < count_singles(row); index += groups_x() * WORKGROUP_SIZE) {
        Digest digest = empty_digest();
        uint listed = listed_word(row, index);
        take_token(row, digest, state[listed], state_quads[entry_word(row, state[listed + 1u]) >> 2]);
        write_chunk(chunks + index, digest);
    }
}

DEVICE void run() {
    release_next();
    if (thread_id() == 0u) any_nan = 0u;
#if RULES || RACE
    Row row = open_row();
#else
    Row row = no_row();
    barrier();
    await_previous();
#endif
    bool has_chunks = group_x() * WORKGROUP_SIZE < chunks;
    if (has_chunks && prepare_chunk(row, group_x() * WORKGROUP_SIZE + thread_id())) atomicOr(any_nan, 1u);
#if RULES
    prepare_singles(row);
#endif
    if (!has_chunks) return;
    barrier();
    if (thread_id() == 0u) scratch[scratch_at() + nans_at + group_x()] = any_nan;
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
