#version 450
// Generated from templates/kernels/branch.jinja by `python -m gpusample.codegen`. Do not edit.
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_EXT_control_flow_attributes : require

layout(constant_id = 0) const uint WORKGROUP_SIZE = 256u;
layout(constant_id = 1) const uint CAPACITY = 1024u;
layout(constant_id = 2) const uint COUNTS_LOOPS = 0u;
layout(local_size_x_id = 0) in;

layout(binding = 0) readonly buffer tokens_as_uint { uint tokens[]; };
layout(binding = 1) readonly buffer parents_as_uint { uint parents[]; };
layout(binding = 2) buffer scratch_as_uint { uint scratch[]; };
layout(binding = 3) buffer to_the_host { uint loops_were_cut, always_one, next_is_demanded; };
layout(push_constant) uniform Scalars { uint vocab, vocab_start, positions, options, tokens_at, tokens_stride, parents_at, parents_stride, scratch_stride; };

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
#define OPTION_WIDE_TOKENS 16u
#define OPTION_WIDE_PARENTS 8388608u
#define SUMMARY_DEPTH 20u
#define SUMMARY_PARENT 21u
#define SUMMARY_DRAFT 22u
#define MAX_DRAFT 64u
#define NO_TOKEN ALL_BITS
#define NOWHERE ALL_BITS

shared uvec2 links[MAX_DRAFT + 1u];  // the parent's position, and the draft

DEVICE bool has_option(uint bits) { return (options & bits) != 0u; }

DEVICE uint share_at(uint position) { return (group_y() * positions + position) * scratch_stride; }

// Entry i of the row's `tokens`, as a signed wide.
DEVICE uvec2 one_of_tokens(uint i) {
    uint at = tokens_at + group_y() * tokens_stride + i, wide = uint(has_option(OPTION_WIDE_TOKENS));
    uint low = tokens[at << wide], high = tokens[(at << wide) + wide];
    return uvec2(low, either_if_any(wide, high, uint(int(low) >> 31)));
}

// Entry i of the row's `parents`, as a signed wide.
DEVICE uvec2 one_of_parents(uint i) {
    uint at = parents_at + group_y() * parents_stride + i, wide = uint(has_option(OPTION_WIDE_PARENTS));
    uint low = parents[at << wide], high = parents[(at << wide) + wide];
    return uvec2(low, either_if_any(wide, high, uint(int(low) >> 31)));
}

DEVICE uint given_token(uint i) {
    uvec2 given = one_of_tokens(i);
    return either_if_any(given.y | given.x >> 31, NO_TOKEN, given.x);
}

// In a tree, the branch kernel has put each draw's path at the end of its share of the scratch.
DEVICE uint path_word(uint position, uint i) { return share_at(position + 1u) - MAX_DRAFT + i; }

// A branch ends at a draft outside the vocabulary, or one whose parent is not earlier.
DEVICE uvec2 link_of(uint position) {
    if (position == 0u) return uvec2(NOWHERE, NO_TOKEN);
    uvec2 parent = wide_add(one_of_parents(position - 1u), uvec2(1u, 0u));
    uint draft = given_token(position - 1u);
    return uvec2(parent.y == 0u && parent.x < position && draft - vocab_start < vocab ? parent.x : NOWHERE, draft);
}

DEVICE void run() {
    release_next();
    await_previous();
    uint mine = thread_id();
    if (mine < positions) links[mine] = link_of(mine);
    barrier();
    if (mine >= positions) return;
    uint depth = 0u, top = mine;
    ROLLED for (; top != 0u && top != NOWHERE; top = links[top].x) depth++;
    if (top == NOWHERE) depth = 0u;
    scratch[share_at(mine) + SUMMARY_DEPTH] = depth;
    scratch[share_at(mine) + SUMMARY_PARENT] = depth != 0u ? links[mine].x : NOWHERE;
    scratch[share_at(mine) + SUMMARY_DRAFT] = links[mine].y;
    ROLLED for (uint position = mine; depth != 0u; position = links[position].x) {
        depth--;
        scratch[path_word(mine, depth)] = links[position].y;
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
