// Generated from templates/kernels/branch.jinja by `python -m gpusample.codegen`. Do not edit.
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
#define OPTION_WIDE_TOKENS 16u
#define OPTION_WIDE_PARENTS 8388608u
#define SUMMARY_DEPTH 20u
#define SUMMARY_PARENT 21u
#define SUMMARY_DRAFT 22u
#define MAX_DRAFT 64u
#define NO_TOKEN ALL_BITS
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

struct Scalars { uint vocab, vocab_start, positions, options, tokens_at, tokens_stride, parents_at, parents_stride, scratch_stride; };

struct Shared {
    uvec2 links[MAX_DRAFT + 1u];  // the parent's position, and the draft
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
decltype(Shared::links)& links = shared.links;
uint* tokens;
uint* parents;
uint* scratch;

#define tokens_quads ((uvec4*)tokens)
#define tokens_pairs ((uvec2*)tokens)
#define parents_quads ((uvec4*)parents)
#define parents_pairs ((uvec2*)parents)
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
};

extern "C" __global__ void __launch_bounds__(WORKGROUP_SIZE, RESIDENT_GROUPS) gpusample_branch(
    uint* tokens,
    uint* parents,
    uint* scratch,
    const Scalars scalars
) {
    Body body;
    static_cast<Scalars&>(body) = scalars;
    body.tokens = tokens;
    body.parents = parents;
    body.scratch = scratch;
    body.run();
}
