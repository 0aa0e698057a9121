#version 450
// Generated from templates/kernels/merge.jinja by `python -m gpusample.codegen`. Do not edit.
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_EXT_control_flow_attributes : require

layout(constant_id = 0) const uint WORKGROUP_SIZE = 256u;
layout(constant_id = 1) const uint CAPACITY = 1024u;
layout(constant_id = 2) const uint COUNTS_LOOPS = 0u;
layout(local_size_x_id = 0) in;

layout(binding = 0) readonly buffer blocks_as_uint { uint blocks[]; };
layout(binding = 1) readonly buffer state_as_uint { uint state[]; };
layout(binding = 2) buffer scratch_as_uint { uint scratch[]; };
layout(binding = 2) buffer scratch_as_uvec2 { uvec2 scratch_pairs[]; };
layout(binding = 2) buffer scratch_as_uvec4 { uvec4 scratch_quads[]; };
layout(binding = 3) buffer to_the_host { uint loops_were_cut, always_one, next_is_demanded; };
layout(push_constant) uniform Scalars { uint vocab, positions, blocks_at, turn, chunks, scratch_stride, sorted_at, merged_at, run_length; };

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

shared uvec2 partials[2u * MOST_SUBGROUPS];
shared uint record[SHARED_WORDS];
shared uvec2 tile[CAPACITY];
shared uint splits[2];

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

void main() {
    run();
    if (COUNTS_LOOPS != 0u) {
        // After 65,535 iterations in all, lavapipe silently ends every loop at its first.
        uint turns = 0u;
        for (uint left = gl_NumWorkGroups.z | 2u; left != 0u; left >>= 1) turns++;
        if (turns < 2u) loops_were_cut = 1u;
    }
}
