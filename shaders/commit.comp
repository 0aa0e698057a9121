#version 450
// Generated from templates/kernels/commit.jinja by `python -m gpusample.codegen`. Do not edit.
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_EXT_control_flow_attributes : require

layout(constant_id = 0) const uint WORKGROUP_SIZE = 256u;
layout(constant_id = 1) const uint CAPACITY = 1024u;
layout(constant_id = 2) const uint COUNTS_LOOPS = 0u;
layout(local_size_x_id = 0) in;

layout(binding = 0) readonly buffer blocks_as_uint { uint blocks[]; };
layout(binding = 1) readonly buffer scratch_as_uint { uint scratch[]; };
layout(binding = 2) coherent buffer state_as_uint { uint state[]; };
layout(binding = 2) coherent buffer state_as_uvec2 { uvec2 state_pairs[]; };
layout(binding = 2) coherent buffer state_as_uvec4 { uvec4 state_quads[]; };
layout(binding = 3) buffer results_as_uint { uint results[]; };
layout(binding = 4) buffer to_the_host { uint loops_were_cut, always_one, next_is_demanded; };
layout(push_constant) uniform Scalars { uint vocab, vocab_start, positions, options, blocks_at, turn, first_row, status_at, token_counts_at, logprobs_at, top_n, id_n, path_at, scratch_stride; };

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

#define ALL_BITS 0xffffffffu
#define MINUS_INFINITY_BITS 0xff800000u
#define OPTION_APPEND 512u
#define OPTION_LOGPROBS 4096u
#define OPTION_TREE 4194304u
#define OPTION_SCORING 16777216u
#define SUMMARY_TOKEN 3u
#define SUMMARY_STATUS 4u
#define SUMMARY_PASSED 5u
#define SUMMARY_RUNNING_FIRST 18u
#define SUMMARY_RUNNING_SECOND 19u
#define SUMMARY_PARENT 21u
#define SUMMARY_DRAFT 22u
#define SUMMARY_GIVEN_TOKEN 23u
#define FLAG_MIROSTAT 32768u
#define FLAG_ADAPTIVE_P 65536u
#define STATUS_NAN 2u
#define STATUS_STOP 4u
#define STATUS_LOOP 16u
#define MAX_DRAFT 64u
#define SHARED_WORDS 96u
#define FIELD_LENGTH 0u
#define FIELD_STOPPED 1u
#define FIELD_REWOUND 2u
#define FIELD_COUNTED 3u
#define row_prompt_length record[4u]
#define row_capacity record[5u]
#define row_counted_list_at record[8u]
#define row_counted_bitmap_at record[9u]
#define row_counts_at record[10u]
#define row_count_bits record[11u]
#define row_running_at record[12u]
#define row_stops_at record[13u]
#define row_fixed_entries record[25u]
#define row_history_at record[26u]
#define row_flags record[27u]
#define row_stop_count record[32u]
#define row_penalty_window read_in_place(record[58u])
#define row_min_tokens read_in_place(record[64u])
#define NO_TOKEN ALL_BITS
#define HASH_MULTIPLIER 2654435761u
#define NOWHERE ALL_BITS

shared uint record[SHARED_WORDS];
shared uvec2 outcomes[MAX_DRAFT + 1u];  // token and status
shared uint next_positions[MAX_DRAFT + 1u];  // their complements, so that the earliest wins

// Where the sequence begins in `state`; the words of it that kernels change, of which `stored` is the length of its history;
// and whether min_tokens bans its stop tokens.
struct Row { uint block; uint stored; uint stopped; uint rewound; uint counted; bool holds_stops; };

DEVICE bool has_option(uint bits) { return (options & bits) != 0u; }

DEVICE bool row_has(uint flags) { return (row_flags & flags) != 0u; }

DEVICE uint draft_index() { return turn + group_z(); }

DEVICE uint share_at(uint position) { return (group_y() * positions + position) * scratch_stride; }

DEVICE uint summary_at(uint position, uint field) { return scratch[share_at(position) + field]; }

DEVICE bool has_depths() { return false; }

DEVICE uint draft_depth() { return draft_index(); }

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

DEVICE uint window_start(uint length, uint window) { return length - min(length, window); }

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

// Takes the counts from one history length to another. By the whole workgroup.
DEVICE void move_window(Row row, uint from, uint to) {
    if (row_penalty_window == 0u) return;
    uint shorter = min(from, to), longer = max(from, to);
    uint early = window_start(shorter, row_penalty_window), late = window_start(longer, row_penalty_window);
    uint entering_at = max(shorter, late), entering = longer - entering_at, leaving = min(late, shorter) - early;
    ROLLED for (uint i = thread_id(); i < entering + leaving; i += WORKGROUP_SIZE) {
        uint place = i < entering ? entering_at + i : early + (i - entering);
        count_token(row, stored_token(row, place), place, (i < entering) == (from < to) ? 1u : ALL_BITS, false);
    }
}

// A collective. The fixed entries went in first, so the others can go without breaking a probe sequence.
DEVICE void clear_counts(Row row) {
    ROLLED for (uint i = thread_id(); i < row.counted; i += WORKGROUP_SIZE) {
        uint column = state[listed_word(row, i)], entry = entry_word(row, state[listed_word(row, i) + 1u]);
        state[entry + 1u] = 0u;
        state[entry + 2u] = 0u;
        if (i < row_fixed_entries) continue;
        state[entry] = 0u;
        atomicAnd(state[counted_bitmap_word(row, column)], ~(1u << (column & 31u)));
    }
    buffer_barrier();  // every thread has read the count
    if (thread_id() == 0u) state[row.block + FIELD_COUNTED] = row_fixed_entries;
}

// A collective: makes `length` the history's, given that the counts cover its first `covered` tokens.
DEVICE void set_length(Row row, uint covered, uint length) {
    if (length == covered) return;
    // Tokens that were taken back keep their entries, until there are too many of them.
    uint rewound = row.rewound + max(covered, length) - length;
    if (row_penalty_window != 0u && rewound > row_capacity / 4u) {
        clear_counts(row);
        covered = 0u;
        rewound = 0u;
    }
    buffer_barrier();
    move_window(row, covered, length);
    if (thread_id() != 0u) return;
    uint last = length > row_prompt_length ? stored_token(row, length - 1u) : NO_TOKEN;
    state[row.block + FIELD_LENGTH] = length;
    state[row.block + FIELD_STOPPED] = is_stop(row, last) ? last + 1u : 0u;
    state[row.block + FIELD_REWOUND] = rewound;
}

DEVICE bool has_running_value() { return row_has(FLAG_MIROSTAT | FLAG_ADAPTIVE_P); }

DEVICE uint running_pair(Row row, uint place) { return (row.block + row_running_at >> 1) + place; }

// In a tree, siblings have one place. So a draw leaves its value in its summary, and commit notes those that were walked.
DEVICE uvec2 summarised_value(uint position) {
    return uvec2(summary_at(position, SUMMARY_RUNNING_FIRST), summary_at(position, SUMMARY_RUNNING_SECOND));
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

// `count` tokens come of the walk, which visits `steps` positions. This thread's number is also a step, which visits
// `own_position`; and this workgroup's position is visited at `group_step`.
struct Walk { uint count; uint steps; uint status; uint own_position; uint group_step; };

// A collective.
DEVICE Walk take_walk() {
    uint mine = thread_id(), parent = NOWHERE, draft = NO_TOKEN;
    bool tree = has_option(OPTION_TREE);
    if (mine < positions) {
        uint token = summary_at(mine, has_option(OPTION_SCORING) ? SUMMARY_GIVEN_TOKEN : SUMMARY_TOKEN);
        outcomes[mine] = uvec2(token, summary_at(mine, SUMMARY_STATUS));
        next_positions[mine] = either(summary_at(mine, SUMMARY_PASSED) != 0u && !tree, ~(mine + 1u), 0u);
        if (tree) {
            parent = summary_at(mine, SUMMARY_PARENT);
            draft = summary_at(mine, SUMMARY_DRAFT);
        }
    }
    barrier();
    if (tree) {
        if (parent != NOWHERE && outcomes[parent].x == draft && (outcomes[parent].y & (STATUS_STOP | STATUS_LOOP)) == 0u)
            atomicMax(next_positions[parent], ~mine);
        barrier();
    }
    Walk walk;
    walk.count = walk.steps = walk.status = 0u;
    walk.own_position = walk.group_step = NOWHERE;
    ROLLED for (uint position = 0u; position < positions; position = ~next_positions[position]) {
        walk.own_position = either(walk.steps == mine, position, walk.own_position);
        walk.group_step = either(position == draft_index(), walk.steps, walk.group_step);
        walk.status = walk.status & STATUS_NAN | outcomes[position].y;
        walk.count += uint(outcomes[position].x != NO_TOKEN);
        walk.steps++;
    }
    return walk;
}

// Moves a tree's logprobs from their positions to their steps. No step is after its position, and a thread keeps to its columns.
DEVICE void gather_logprobs(uint count) {
    ROLLED for (uint step = 1u, position = ~next_positions[0]; step < count; position = ~next_positions[position]) {
        if (thread_id() == 0u) write_logprob(step, results[logprob_word(position)], results[logprob_word(position) + status_at]);
        ROLLED for (uint i = thread_id(); i < top_n; i += WORKGROUP_SIZE)
            write_top(step, i, results[top_word(position, i)], results[top_word(position, i) + status_at * top_n]);
        ROLLED for (uint i = thread_id(); i < id_n; i += WORKGROUP_SIZE) write_id_logprob(step, i, results[id_logprob_word(position, i)]);
        step++;
    }
}

DEVICE void run() {
    Row row = open_row();
    release_next();
    Walk walk = take_walk();
    uint mine = thread_id(), count = walk.count, token = mine < count ? outcomes[walk.own_position].x : NO_TOKEN;
    bool tree = has_option(OPTION_TREE);
    if (mine == 0u) publish_row(walk.status, count);
    if (mine < positions) publish(result_index(mine), token);
    if (tree && mine - 1u < positions - 1u)
        results[path_at + result_row() * (positions - 1u) + mine - 1u] = mine < walk.steps ? walk.own_position - 1u : ALL_BITS;
    if (has_option(OPTION_LOGPROBS)) {
        if (tree) gather_logprobs(count);
        ROLLED for (uint position = count; position < positions; position++) pad_logprobs(position);
    }
    if (row.stopped != 0u && !has_option(OPTION_SCORING)) return;
    if (tree && has_running_value() && mine < count) state_pairs[running_pair(row, row.stored + mine)] = summarised_value(walk.own_position);
    if (!has_option(OPTION_APPEND)) return;
    if (mine < count) state[history_word(row, row.stored + mine)] = token;
    set_length(row, row.stored, row.stored + count);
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
