// Generated from templates/kernels/commit.jinja by `python -m gpusample.codegen`. Do not edit.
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

struct Scalars { uint vocab, vocab_start, positions, options, blocks_at, turn, first_row, status_at, token_counts_at, logprobs_at, top_n, id_n, path_at, scratch_stride; };

struct Shared {
    uint record[SHARED_WORDS];
    uvec2 outcomes[MAX_DRAFT + 1u];  // token and status
    uint next_positions[MAX_DRAFT + 1u];  // their complements, so that the earliest wins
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
decltype(Shared::record)& record = shared.record;
decltype(Shared::outcomes)& outcomes = shared.outcomes;
decltype(Shared::next_positions)& next_positions = shared.next_positions;
TableView blocks;
uint* scratch;
uint* state;
uint* results;
uint* mirror;

#define scratch_quads ((uvec4*)scratch)
#define scratch_pairs ((uvec2*)scratch)
#define state_quads ((uvec4*)state)
#define state_pairs ((uvec2*)state)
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
};

extern "C" __global__ void __launch_bounds__(WORKGROUP_SIZE, RESIDENT_GROUPS) gpusample_commit(
    const Table blocks,
    uint* scratch,
    uint** state,
    uint* results,
    uint* mirror,
    const Scalars scalars
) {
    Body body;
    static_cast<Scalars&>(body) = scalars;
    body.blocks = {&blocks};
    body.scratch = scratch;
    body.state = *state;
    __builtin_assume(__isGlobal(body.state));
    body.results = results;
    body.mirror = mirror;
    body.run();
}
