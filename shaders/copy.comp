#version 450
// Generated from templates/kernels/copy.jinja by `python -m gpusample.codegen`. Do not edit.
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_EXT_control_flow_attributes : require

layout(constant_id = 0) const uint WORKGROUP_SIZE = 256u;
layout(constant_id = 1) const uint CAPACITY = 256u;
layout(constant_id = 2) const uint DTYPE = 0u;
layout(constant_id = 3) const uint FULL = 0u;
layout(constant_id = 4) const uint RACE = 0u;
layout(constant_id = 5) const uint ABSENT = 0u;
layout(constant_id = 6) const uint RESIDENT_GROUPS = 0u;
layout(constant_id = 7) const uint COUNTS_LOOPS = 0u;
layout(local_size_x_id = 0) in;

layout(binding = 0) readonly buffer logits_by_word { uint logits[]; };
layout(binding = 0) readonly buffer logits_by_quad { uvec4 logits_quads[]; };
layout(binding = 1) readonly buffer unconditional_by_word { uint unconditional[]; };
layout(binding = 1) readonly buffer unconditional_by_quad { uvec4 unconditional_quads[]; };
layout(binding = 2) readonly buffer mask_by_word { uint mask[]; };
layout(binding = 2) readonly buffer mask_by_quad { uvec4 mask_quads[]; };
layout(binding = 3) readonly buffer tokens_by_word { uint tokens[]; };
layout(binding = 3) readonly buffer tokens_by_quad { uvec4 tokens_quads[]; };
layout(binding = 4) readonly buffer draft_probs_by_word { uint draft_probs[]; };
layout(binding = 4) readonly buffer draft_probs_by_quad { uvec4 draft_probs_quads[]; };
layout(binding = 5) readonly buffer blocks_by_word { uint blocks[]; };
layout(binding = 5) readonly buffer blocks_by_quad { uvec4 blocks_quads[]; };
layout(binding = 6) buffer state_by_word { uint state[]; };
layout(binding = 6) buffer state_by_quad { uvec4 state_quads[]; };
layout(binding = 7) buffer scratch_by_word { uint scratch[]; };
layout(binding = 7) buffer scratch_by_quad { uvec4 scratch_quads[]; };
layout(binding = 7) buffer scratch_by_pair { uvec2 scratch_pairs[]; };
layout(binding = 8) buffer results_by_word { uint results[]; };
layout(binding = 8) buffer results_by_quad { uvec4 results_quads[]; };
layout(binding = 9) buffer expanded_by_word { uint expanded[]; };
layout(binding = 9) buffer expanded_by_quad { uvec4 expanded_quads[]; };
layout(binding = 10) buffer loop_report { uint loops_were_cut; };
layout(push_constant) uniform Scalars {
    uint vocab, vocab_start, positions, options, action, blocks_at, logits_at, logits_stride, unconditional_at, unconditional_stride, mask_at, mask_stride, tokens_at, tokens_stride, tokens_width, draft_probs_at, draft_probs_stride, first_row, status_at, counts_at, logprobs_at, top_n, chunks, chunk_shift, most_loose, scratch_stride, nans_at, raw_at, marks_at, sorted_at, merged_at, run_length;
};

#define DEVICE
#define SHARED shared
#define INOUT(type) inout type
#define UNROLL [[unroll]]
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
void mirror_word(uint at, uint value) {}

// What cuda.jinja needs for speed, and explains.
uint unforeseen_zero() { return 0u; }
uint either(bool first, uint a, uint b) { return mix(b, a, first); }
uint either_if_any(uint bits, uint a, uint b) { return mix(b, a, bits != 0u); }
uvec4 streamed(uvec4 quad) { return quad; }
uvec2 scratch_pair(uint at) { return scratch_pairs[at]; }
uint scratch_if(bool wanted, uint at, uint offset) { return either(wanted, scratch[either(wanted, at + offset, 0u)], 0u); }
void start_afresh() {}

uint logits_half(uint at) { return logits[at >> 1] >> (at & 1u) * 16u & 0xffffu; }
uint unconditional_half(uint at) { return unconditional[at >> 1] >> (at & 1u) * 16u & 0xffffu; }
uint mask_byte(uint at) { return mask[at >> 2] >> (at & 3u) * 8u & 0xffu; }

uint bit_length(uint value) { return uint(findMSB(value) + 1); }
uint bit_count(uint value) { return uint(bitCount(value)); }
uint lowest_bit(uint value) { return uint(findLSB(value)); }

// By hand, since unpackHalf2x16 may flush subnormals and lose NaN.
uint widen_half(uint bits) {
    uint magnitude = bits & 0x7fffu;
    uint wide = (magnitude << 13) + (magnitude >= 0x7c00u ? 0x70000000u : 0x38000000u);
    if (magnitude < 0x400u) wide = floatBitsToUint(float(magnitude) * uintBitsToFloat(0x33800000u));
    return wide | (bits & 0x8000u) << 16;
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

// Copies words from `tokens` to `results`: the first tokens_width, or if that is 0 the stretch that
// `blocks` gives as (from, to, count), so that one recording serves every copy between two buffers.
DEVICE void run() {
    uvec4 order = uvec4(0u, 0u, tokens_width, 0u);
    if (tokens_width == 0u) order = blocks_quads[0];
    uint from = order.x, to = order.y, count = order.z;
    uint worker = group_x() * WORKGROUP_SIZE + thread_id(), workers = groups_x() * WORKGROUP_SIZE;
    uint quads = ((from | to) & 3u) == 0u ? count >> 2 : 0u;
    [[dont_unroll]] for (uint i = worker; i < quads; i += workers) results_quads[(to >> 2) + i] = tokens_quads[(from >> 2) + i];
    [[dont_unroll]] for (uint i = 4u * quads + worker; i < count; i += workers) results[to + i] = tokens[from + i];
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
