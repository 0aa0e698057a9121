// Generated from templates/kernels/search.jinja by `python -m gpusample.codegen`. Do not edit.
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
#define WIDE_ZERO uvec2(0u, 0u)
#define OPTION_WIDE_TOKENS 16u
#define OPTION_CLEAR 131072u
#define OPTION_SEARCH 262144u
#define OPTION_TREE 4194304u
#define OPTION_DEPTHS 33554432u
#define SUMMARY_DEPTH 20u
#define FLAG_SEARCHES 64u
#define MAX_DRAFT 64u
#define SHARED_WORDS 96u
#define row_prompt_length record[4u]
#define row_breakers_at record[14u]
#define row_long_breakers_at record[15u]
#define row_words_at record[16u]
#define row_history_at record[26u]
#define row_flags record[27u]
#define row_breaker_count record[33u]
#define row_word_count record[34u]
#define row_penalty_window read_in_place(record[58u])
#define row_dry_allowed read_in_place(record[61u])
#define row_dry_window read_in_place(record[62u])
#define row_ngram read_in_place(record[63u])
#define row_min_tokens read_in_place(record[64u])
#define NO_TOKEN ALL_BITS
#define HASH_MULTIPLIER 2654435761u
#define MATCHES_HEAD 4u
#define MATCH_BITS 10u
#define MATCH_BAN ((1u << MATCH_BITS) - 1u)
#define MAX_MATCH 256u
#define SEARCHED_AT_ONCE 32u
#define QUADS_AT_ONCE 4u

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

struct Scalars { uint vocab, vocab_start, positions, options, blocks_at, tokens_at, tokens_stride, turn, scratch_stride, matches_at; };

struct Shared {
    uvec2 partials[2u * MOST_SUBGROUPS];
    uint record[SHARED_WORDS];
    uint suffix[MAX_MATCH];  // last token first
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
decltype(Shared::suffix)& suffix = shared.suffix;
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

DEVICE uint word_of(uvec4 quad, uint i) { return i < 2u ? (i == 0u ? quad.x : quad.y) : (i == 2u ? quad.z : quad.w); }

uint partials_at = 0u;

DEVICE uvec2 max_each(uvec2 a, uvec2 b) { return uvec2(max(a.x, b.x), max(a.y, b.y)); }

DEVICE uvec2 subgroup_max_each(uvec2 pair) { return uvec2(lanes_max(pair.x), lanes_max(pair.y)); }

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

DEVICE uint history_word(Row row, uint place) { return row.block + row_history_at + place; }

DEVICE uint stored_token(Row row, uint place) { return state[history_word(row, place)]; }

// With the drafts before this position counted in.
DEVICE uint token_at(Row row, uint place) {
    return place < row.stored ? stored_token(row, place) : path_token(place - row.stored);
}

DEVICE uint window_start(uint length, uint window) { return length - min(length, window); }

DEVICE uint home_slot(uint column, uint bits) { return column * HASH_MULTIPLIER >> (32u - bits); }

DEVICE uint next_slot(uint slot, uint bits) { return (slot + 1u) & ((1u << bits) - 1u); }

DEVICE bool row_has_matches() { return row_has(FLAG_SEARCHES) || (draft_depth() != 0u && row_penalty_window != 0u); }

DEVICE uint matches_bitmap() { return scratch_at() + matches_at; }

DEVICE uint matches_bits_at() { return matches_bitmap() + ((vocab + 127u) >> 7 << 2); }

DEVICE uint matches_table() { return matches_bits_at() + MATCHES_HEAD; }

DEVICE void add_match(uint table_bits, uint token, uint value) {
    uint column = token - vocab_start;
    if (column >= vocab) return;
    uint slot = home_slot(column, table_bits), entry = (column + 1u) << MATCH_BITS | value;
    ROLLED while (true) {
        uint owner = atomicCompSwap(scratch[matches_table() + slot], 0u, entry) >> MATCH_BITS;
        if (owner == column + 1u) atomicMax(scratch[matches_table() + slot], entry);
        if (owner == 0u || owner == column + 1u) break;
        slot = next_slot(slot, table_bits);
    }
    atomicOr(scratch[matches_bitmap() + (column >> 5)], 1u << (column & 31u));
}

DEVICE bool is_breaker(Row row, uint token) { return is_listed(token, row.block + row_breakers_at, row_breaker_count); }

DEVICE uint token_back(Row row, uint back) { return back < min(history_length(row), MAX_MATCH) ? token_at(row, history_length(row) - 1u - back) : NO_TOKEN; }

DEVICE uint searched_places(Row row) { return row_ngram != 0u ? history_length(row) : min(history_length(row), row_dry_window); }

// Whether a breaker of several tokens ends this far back, within DRY's window. gpusample/layout/lists.py has their table.
DEVICE bool ends_long_breaker(Row row, uint back, uint token) {
    uint table = row.block + row_long_breakers_at, bits = state[table], list = table + 2u + (1u << bits);
    uint end = history_length(row) - back, room = min(history_length(row), row_dry_window) - back;
    uint bucket = table + 1u + home_slot(token * HASH_MULTIPLIER + token_at(row, max(end, 2u) - 2u), bits);
    bool found = false;
    ROLLED for (uint low = state[bucket], high = state[bucket + 1u]; low < high && !found;) {
        uint middle = (low + high) >> 1, first = list + state[list + middle], length = list + state[list + middle + 1u] - first;
        uint matched = 0u;
        ROLLED while (matched < min(length, room) && token_at(row, end - 1u - matched) == state[first + matched]) matched++;
        found = matched == length;
        if (matched < min(length, room) && state[first + matched] < token_at(row, end - 1u - matched)) low = middle + 1u; else high = middle;
    }
    return found;
}

DEVICE uint own_quad(Row row, uint i) {
    return (history_length(row) - searched_places(row) >> 2) + (group_x() * (SEARCHED_AT_ONCE / 4u) + i) * WORKGROUP_SIZE + thread_id();
}

// A bit for each of this thread's places that may hold the history's last token. Few do. Drafts are not stored,
// so they all may; and an n-gram of one token needs no match.
DEVICE uint promising_places(Row row, uint last_token) {
    uint promising = 0u, sure_from = row_ngram == 1u ? 0u : draft_depth() != 0u ? row.stored >> 2 : ALL_BITS;
    ROLLED for (uint first = 0u; 4u * first < SEARCHED_AT_ONCE && 4u * own_quad(row, first) < history_length(row); first += QUADS_AT_ONCE) {
        UNROLL for (uint i = 0u; i < QUADS_AT_ONCE; i++) {
            uint quad = own_quad(row, first + i), bits = either(quad >= sure_from, 15u, 0u);
            uvec4 stored = state_quads[(history_word(row, 0u) >> 2) + (min(4u * quad, max(row.stored, 1u) - 1u) >> 2)];
            UNROLL for (uint j = 0u; j < 4u; j++) bits |= either(word_of(stored, j) == last_token, 1u << j, 0u);
            promising |= either(4u * quad < history_length(row), bits, 0u) << 4u * (first + i);
        }
    }
    return promising;
}

// A collective: fills `suffix`, and returns how much of it DRY may match, and the most promising places that
// any thread has.
DEVICE uvec2 share_suffix(Row row, uint token, uint promising) {
    uint back = thread_id(), unbroken = min(MAX_MATCH, min(history_length(row), row_dry_window));
    if (back < MAX_MATCH) suffix[back] = token;
    if (back < unbroken && is_breaker(row, token)) unbroken = back;
    if (back < unbroken && row_long_breakers_at != 0u && ends_long_breaker(row, back, token)) unbroken = back;
    uvec2 most = workgroup_max_each(uvec2(~unbroken, bit_count(promising)));
    return uvec2(~most.x, most.y);
}

DEVICE void examine(Row row, uint table_bits, uint place, uint unbroken) {
    uint context = row_ngram - 1u, longest = min(row_ngram != 0u ? max(unbroken, context) : unbroken, place);
    uint length = 0u;
    ROLLED while (length < longest && token_at(row, place - 1u - length) == suffix[length]) length++;
    uint start = window_start(history_length(row), row_dry_window);
    uint repeat = min(min(length, unbroken), max(place, start) - start), value = 0u;
    if (row_ngram != 0u && length >= context) value = MATCH_BAN;
    else if (repeat >= row_dry_allowed && !is_breaker(row, token_at(row, place))) value = repeat;
    if (value != 0u) add_match(table_bits, token_at(row, place), value);
}

DEVICE void search_history(Row row, uint table_bits, uint promising, uint unbroken) {
    if (row_ngram == 0u && unbroken < row_dry_allowed) return;
    ROLLED for (; promising != 0u; promising &= promising - 1u) {
        uint bit = lowest_bit(promising), place = 4u * own_quad(row, bit >> 2) + (bit & 3u) + uint(row_ngram != 1u);
        if (place < history_length(row)) examine(row, table_bits, place, unbroken);
    }
}

DEVICE void clear_words(uint begin, uint end, uint worker, uint workers) {
    ROLLED for (uint i = (begin >> 2) + worker; i < end >> 2; i += workers) scratch_quads[i] = uvec4(0u, 0u, 0u, 0u);
}

DEVICE void ban_words(Row row, uint table_bits, uint worker, uint workers) {
    uint words = row.block + row_words_at;
    ROLLED for (uint word = worker; word < row_word_count; word += workers) {
        uint last = state[words + word + 1u] - 1u, context = last - state[words + word], length = 0u;
        ROLLED while (length < context && state[words + last - 1u - length] == suffix[length]) length++;
        if (length == context) add_match(table_bits, state[words + last], MATCH_BAN);
    }
}

DEVICE void run() {
    release_next();
    Row row = open_row();
    if (!row_has_matches()) return;
    uint worker = group_x() * WORKGROUP_SIZE + thread_id(), workers = groups_x() * WORKGROUP_SIZE;
    if (has_option(OPTION_CLEAR)) clear_words(matches_bitmap(), matches_bits_at(), worker, workers);
    uint promising = 0u;
    uvec2 found = WIDE_ZERO;
    if (has_option(OPTION_SEARCH)) {
        uint own_token = token_back(row, thread_id());
        promising = promising_places(row, token_back(row, 0u));
        found = share_suffix(row, own_token, promising);
    }

    // Every step clears the table, so it is no larger than this step can fill.
    uint places = groups_x() == 1u ? min(searched_places(row), found.y * WORKGROUP_SIZE) : searched_places(row);
    uint table_bits = bit_length(min(vocab, places + row_word_count + 2u * draft_depth()) | 1u) + 1u;
    if (has_option(OPTION_CLEAR)) {
        clear_words(matches_table(), matches_table() + (1u << table_bits), worker, workers);
        if (worker == 0u) scratch[matches_bits_at()] = table_bits;
    }
    if (!has_option(OPTION_SEARCH)) return;
    buffer_barrier();  // a lone workgroup clears and searches in one launch
    search_history(row, table_bits, promising, found.x);
    ban_words(row, table_bits, worker, workers);
    if (row_penalty_window != 0u && worker < 2u * draft_depth()) {
        uint place = row.stored + (worker >> 1), back = (worker & 1u) * row_penalty_window;
        if (place >= back) add_match(table_bits, token_at(row, place - back), 0u);
    }
}
};

extern "C" __global__ void __launch_bounds__(WORKGROUP_SIZE, RESIDENT_GROUPS) gpusample_search(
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
