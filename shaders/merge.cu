// Generated from templates/kernels/merge.jinja by `python -m gpusample.codegen`. Do not edit.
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
#define SIGN 0x80000000u
#define ALL_BITS 0xffffffffu
#define SMALLEST_BITS 0x00800000u
#define WIDE_ZERO uvec2(0u, 0u)
#define WIDE_MOST uvec2(ALL_BITS, ALL_BITS)
#define LOWEST_KEY 1u
#define INFINITE_KEY (floatBitsToUint(HUGE) | SIGN)
#define MAXIMA_AT 32u
#define SHARED_WORDS 96u
#define row_mass_scale uintBitsToFloat(record[31u])
#define SHARPNESS 1.0e+01f
#define INVERSE_WIDTH 3.3333333e+00f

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

struct Scalars { uint vocab, positions, blocks_at, turn, chunks, scratch_stride, sorted_at, merged_at, run_length; };

struct Shared {
    uvec2 partials[2u * MOST_SUBGROUPS];
    uint record[SHARED_WORDS];
    uvec2 tile[CAPACITY];
    uint splits[2];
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
decltype(Shared::tile)& tile = shared.tile;
decltype(Shared::splits)& splits = shared.splits;
TableView blocks;
uint* state;
uint* scratch;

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

// Shifts are below 64.
DEVICE uvec2 wide_shifted(uint value, uint left) {
    return left >= 32u ? uvec2(0u, value << (left & 31u)) : uvec2(value << left, value >> 1 >> (31u - left));
}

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

DEVICE uvec2 from_limbs(uint low, uint middle, uint high) {
    return wide_add(uvec2(low, high), uvec2(middle << 16, middle >> 16));
}

DEVICE uvec2 subgroup_sum(uvec2 wide) {
    return from_limbs(lanes_sum(wide.x & 0xffffu), lanes_sum(wide.x >> 16), lanes_sum(wide.y));
}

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

DEVICE uint draft_index() { return turn + group_z(); }

DEVICE uint logit_row() { return group_y() * positions + draft_index(); }

DEVICE uint scratch_at() { return logit_row() * scratch_stride; }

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

DEVICE uvec2 mass_of(Survivors kept, uint key) { return to_fixed(exact_exp(z_of(kept, key))); }

// Sorted rows lie in scratch, two ranks to a quad.
DEVICE uvec2 stored_rank(uint run_at, uint i) { return scratch_pairs[(scratch_at() + run_at >> 1) + i]; }

// Where the last merge leaves each tile's mass.
DEVICE uint tile_masses_at() { return MAXIMA_AT + chunks; }

// Spreads the network's strides over the banks. It distributes over ^.
DEVICE uint tile_slot(uint i) { return i ^ (i >> 3 & 15u); }

// Needs a barrier before it.
DEVICE void store_tile(uint run_at) {
    uint quads = (run_at >> 2) + group_x() * (CAPACITY / 2u) + thread_id();
    UNROLL for (uint j = 0u; j < 4u; j++) {
        uint slot = tile_slot(2u * thread_id()) ^ tile_slot(2u * j * WORKGROUP_SIZE);
        uvec2 a = tile[slot], b = tile[slot ^ 1u];
        scratch_quads[quads + j * WORKGROUP_SIZE] = uvec4(a.x, a.y, b.x, b.y);
    }
}

struct Runs { uint left; uint left_count; uint right_count; };  // the right run follows the left

// Whether the first `taken` ranks of the merge include the left run's i-th.
DEVICE bool takes_left(Runs runs, uint taken, uint i) {
    uvec2 right = stored_rank(sorted_at, runs.left + runs.left_count + taken - 1u - i);
    return wide_less(right, stored_rank(sorted_at, runs.left + i));
}

// By one subgroup: how many of the left run are among the first `taken` ranks of the merge.
DEVICE uint split_runs(Runs runs, uint taken) {
    uint low = max(taken, runs.right_count) - runs.right_count, high = min(taken, runs.left_count);
    ROLLED while (low < high) {
        uint stride = (high - low) / subgroup_width() + 1u, probe = low + (lane_id() + 1u) * stride - 1u;
        bool inside = probe < high, left = takes_left(runs, taken, min(probe, high - 1u));
        low += lanes_sum(uint(inside && left)) * stride;
        high = min(high, low + stride - 1u);
    }
    return low;
}

DEVICE uvec2 tile_rank(uint i, uint end) { return either_wide(i < end, tile[tile_slot(i & CAPACITY - 1u)], WIDE_ZERO); }

DEVICE void run() {
    bool last_pass = 2u * run_length >= vocab;
    if (last_pass) open_record();
    await_previous();
    release_next();
    uint first = group_x() * CAPACITY, row_end = groups_x() * CAPACITY;
    Runs runs;
    runs.left = first & ~(2u * run_length - 1u);
    runs.left_count = min(run_length, row_end - runs.left);
    runs.right_count = min(run_length, row_end - runs.left - runs.left_count);
    uint taken = first - runs.left;
#ifdef UNIFORM_FLOW
    uvec2 lefts = uvec2(split_runs(runs, taken), split_runs(runs, taken + CAPACITY));
#else
    ROLLED for (uint end = subgroup_id(); end < 2u; end += subgroup_count()) {
        uint split = split_runs(runs, taken + end * CAPACITY);
        if (lane_id() == 0u) splits[end] = split;
    }
    barrier();
    uvec2 lefts = uvec2(splits[0], splits[1]);
#endif

    uint middle = lefts.y - lefts.x, right_at = runs.left_count + taken - lefts.x - middle;
    uvec2 ranks[8];
    UNROLL for (uint j = 0u; j < 8u; j++) {
        uint i = thread_id() + j * WORKGROUP_SIZE;
        // lefts.x below the middle, else right_at, with no branch between the loads.
        ranks[j] = stored_rank(sorted_at, runs.left + i + right_at + (lefts.x - right_at) * (i - middle >> 31));
    }
    UNROLL for (uint j = 0u; j < 8u; j++) tile[tile_slot(thread_id()) ^ tile_slot(j * WORKGROUP_SIZE)] = ranks[j];
    barrier();

    uint mine = 8u * thread_id(), left = max(mine + middle, CAPACITY) - CAPACITY;
    ROLLED for (uint high = min(mine, middle); left < high;) {
        uint i = (left + high) >> 1;
        bool taken_too = wide_less(tile[tile_slot(middle + mine - 1u - i)], tile[tile_slot(i)]);
        left = either(taken_too, i + 1u, left);
        high = either(taken_too, high, i);
    }
    uint right = middle + mine - left;
    uvec2 a = tile_rank(left, middle), b = tile_rank(right, CAPACITY);
    UNROLL for (uint j = 0u; j < 8u; j++) {
        bool from_left = wide_less(b, a);
        ranks[j] = either_wide(from_left, a, b);
        left += uint(from_left);
        right = middle + mine + j + 1u - left;
        uvec2 next = tile_rank(either(from_left, left, right), either(from_left, middle, CAPACITY));
        a = either_wide(from_left, next, a);
        b = either_wide(from_left, b, next);
    }
    barrier();
    UNROLL for (uint j = 0u; j < 8u; j++) tile[tile_slot(mine) ^ j] = ranks[j];
    barrier();
    store_tile(scratch_at() + merged_at);

    // The whole row's mass is too long a sum for the one workgroup that draws.
    if (last_pass) {
        Survivors kept = everything_from(max(stored_rank(sorted_at, 0u).y, stored_rank(sorted_at, run_length).y));
        kept.scale = row_mass_scale;
        uvec2 mass = WIDE_ZERO;
        UNROLL for (uint j = 0u; j < 8u; j++) if (ranks[j].y != 0u) mass = wide_add(mass, mass_of(kept, ranks[j].y));
        mass = workgroup_sum(mass);
        uint at = scratch_at() + tile_masses_at() + 2u * group_x();
        if (thread_id() < 2u) scratch[at + thread_id()] = thread_id() == 0u ? mass.x : mass.y;
    }
}
};

extern "C" __global__ void __launch_bounds__(WORKGROUP_SIZE, RESIDENT_GROUPS) gpusample_merge(
    const Table blocks,
    uint** state,
    uint* scratch,
    const Scalars scalars
) {
    Body body;
    static_cast<Scalars&>(body) = scalars;
    body.blocks = {&blocks};
    body.state = *state;
    __builtin_assume(__isGlobal(body.state));
    body.scratch = scratch;
    body.run();
}
