// The basics of the prelude: number formats, wide loads, reductions across threads, and the rows of a work item.

#define DEVICE __device__ __forceinline__
#define LAMBDA(...) [&](__VA_ARGS__) __attribute__((always_inline))

typedef long long int64;

constexpr int THREADS = 256;
constexpr int WARP = 32;
constexpr int WARPS = THREADS / WARP;
constexpr unsigned ALL_LANES = 0xffffffffu;

struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };

DEVICE int thread() { return threadIdx.x; }
DEVICE int lane() { return threadIdx.x % WARP; }
DEVICE int warp() { return threadIdx.x / WARP; }

__device__ constexpr int parts_of(int count, int size) { return (count + size - 1) / size; }
__device__ constexpr int padded(int count, int size) { return parts_of(count, size) * size; }
__device__ constexpr int lesser(int a, int b) { return a < b ? a : b; }
__device__ constexpr int greater(int a, int b) { return a < b ? b : a; }
__device__ constexpr int power_of_two_from(int least) { return least <= 1 ? 1 : 2 * power_of_two_from(parts_of(least, 2)); }

// Returns `x`, which must be the same in every lane. The assembler then knows that the warp stays together when it
// branches on it.
DEVICE int uniform(int x) { return __shfl_sync(ALL_LANES, x, 0); }

// Hides where a pointer comes from. The compiler would otherwise recompute each nearby address from its parts.
template <typename T>
DEVICE T* opaque(T* pointer) { asm("" : "+l"(pointer)); return pointer; }

DEVICE float from_lane(float x, int source) { return __shfl_sync(ALL_LANES, x, source); }

template <typename T>
DEVICE T* from_lane(T* pointer, int source) { return (T*)__shfl_sync(ALL_LANES, (int64)pointer, source); }

DEVICE float infinity() { return __uint_as_float(0x7f800000u); }

// The lower of the two as unsigned numbers, so a negative index counts as too large.
DEVICE int64 at_most(int64 index, int64 limit) {
  return (unsigned long long)index < (unsigned long long)limit ? index : limit;
}

// Unlike fmaxf and fminf, these let a NaN through.
DEVICE float maximum(float a, float b) { float r; asm("max.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r; }
DEVICE float minimum(float a, float b) { float r; asm("min.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r; }
DEVICE float sum(float a, float b) { return a + b; }

// Computes e^x by the very steps that the CPU takes, so that an expert's activation has the same bits on both.
DEVICE float exponential(float x) {
  constexpr float ROUNDER = 0x1.8p23f, LN_2_HIGH = 355.0f / 512, LN_2_LOW = 0.6931471805599453 - LN_2_HIGH;
  constexpr float SERIES[] = {1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  x = minimum(maximum(x, -104.0f), 89.0f);
  const float shifted = fmaf(x, 1.4426950408889634f, ROUNDER), n = shifted - ROUNDER;
  const float rest = fmaf(n, -LN_2_LOW, fmaf(n, -LN_2_HIGH, x));
  float power = SERIES[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) power = fmaf(power, rest, SERIES[i]);
  // 2^n is applied as two factors, because it may not be a normal number itself.
  const unsigned biased = __float_as_uint(shifted) - __float_as_uint(ROUNDER) + 2 * 127, half = biased >> 1;
  return __fmul_rn(__fmul_rn(power, __uint_as_float(half << 23)), __uint_as_float((biased - half) << 23));
}

DEVICE float widen(float x) { return x; }
DEVICE float widen(bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }
DEVICE float widen(f16 x) { float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(x.bits)); return r; }

DEVICE bf16 to_bf16(float x) { bf16 r; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(r.bits) : "f"(x)); return r; }
DEVICE f16 to_f16(float x) { f16 r; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r.bits) : "f"(x)); return r; }

DEVICE void unpack(const float*, unsigned word, float* to) { to[0] = __uint_as_float(word); }
DEVICE void unpack(const bf16*, unsigned word, float* to) {
  to[0] = __uint_as_float(word << 16);
  to[1] = __uint_as_float(word & 0xffff0000u);
}
DEVICE void unpack(const f16*, unsigned word, float* to) {
  to[0] = widen(f16{(unsigned short)word});
  to[1] = widen(f16{(unsigned short)(word >> 16)});
}

DEVICE unsigned narrow_pair(const bf16*, const float* pair) {
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pair[1]), "f"(pair[0]));
  return word;
}
DEVICE unsigned narrow_pair(const f16*, const float* pair) {
  unsigned word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pair[1]), "f"(pair[0]));
  return word;
}

// Computes a * b + c for pairs of bf16, with one rounding.
DEVICE unsigned multiply_add_pairs(unsigned a, unsigned b, unsigned c) {
  unsigned result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Multiplies two pairs of bf16. Adding -0 changes nothing, and sm_80 has no plain multiply.
DEVICE unsigned multiply_pairs(unsigned a, unsigned b) { return multiply_add_pairs(a, b, 0x80008000u); }

constexpr unsigned PAIR_OF_ONES = 0x3f803f80u;

// Four adjacent numbers, which one instruction loads or stores.
template <typename T>
struct alignas(4 * sizeof(T)) Vector {
  T numbers[4];

  DEVICE T& operator[](int nth) { return numbers[nth]; }
};

// The vector that starts with `first`, in any memory.
template <typename T>
DEVICE Vector<T>& vector_at(const T& first) { return *(Vector<T>*)&first; }

// The compiler often splits a vector access to global memory into scalar ones, so these functions use inline PTX.
template <typename T>
DEVICE Vector<T> load_global(const T& first) {
  Vector<T> vector;
  unsigned* const words = (unsigned*)&vector;
  if constexpr (sizeof(T) == 4) {
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(&first) : "memory");
  } else {
    asm volatile("ld.global.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(&first) : "memory");
  }
  return vector;
}

template <typename T>
DEVICE void store_global(T& first, const Vector<T> vector) {
  const unsigned* const words = (const unsigned*)&vector;
  if constexpr (sizeof(T) == 4) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 :: "l"(&first), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
  } else {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" :: "l"(&first), "r"(words[0]), "r"(words[1]) : "memory");
  }
}

// Reads N adjacent numbers: one, or whole aligned pieces of 16 bytes.
template <int N, typename T>
DEVICE void load(const T* from, float (&to)[N]) {
  if constexpr (N == 1) {
    to[0] = widen(*from);
  } else {
    constexpr int PER_WORD = 4 / sizeof(T);
#pragma unroll
    for (int i = 0; i < N; i += 4 * PER_WORD) {
      const uint4 words = *reinterpret_cast<const uint4*>(from + i);
      unpack(from, words.x, to + i);
      unpack(from, words.y, to + i + PER_WORD);
      unpack(from, words.z, to + i + 2 * PER_WORD);
      unpack(from, words.w, to + i + 3 * PER_WORD);
    }
  }
}

// Combines the lanes that differ only in the bits from LOW up to, but not including, HIGH. Each gets the result.
template <float combine(float, float), int LOW = 1, int HIGH = WARP>
DEVICE float across_lanes(float x) {
#pragma unroll
  for (int distance = HIGH / 2; distance >= LOW; distance /= 2) x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
  return x;
}

// Combines one number for each thread of a block, within a single warp. `strands` has the numbers of this lane of every
// warp. Each lane gets the result.
template <float combine(float, float)>
DEVICE float across_strands(const float (&strands)[WARPS]) {
  float x = strands[0];
#pragma unroll
  for (int i = 1; i < WARPS; ++i) x = combine(x, strands[i]);
  return across_lanes<combine>(x);
}

// Combines all threads of the block, in the order of `across_strands`. Each gets the result. `partial` has a number for
// each thread, and the block must synchronise before it is used again.
template <float combine(float, float)>
DEVICE float across_block(float x, float* partial) {
  partial[thread()] = x;
  __syncthreads();
  float strands[WARPS];
#pragma unroll
  for (int i = 0; i < WARPS; ++i) strands[i] = partial[i * WARP + lane()];
  return across_strands<combine>(strands);
}

// The sum of `x` over this lane and those before it.
DEVICE int sum_through_lane(int x) {
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const int before = __shfl_up_sync(ALL_LANES, x, distance);
    if (lane() >= distance) x += before;
  }
  return x;
}

// The sum of `x` over the threads before this one, and over all as `total`. The block synchronises before this returns.
DEVICE int sum_before(int x, int* partial, int& total) {
  const int through = sum_through_lane(x);
  if (lane() == WARP - 1) partial[warp()] = through;
  __syncthreads();
  const int of_warp = partial[lane() % WARPS];
  total = __reduce_add_sync(ALL_LANES, lane() < WARPS ? of_warp : 0);
  const int before = __reduce_add_sync(ALL_LANES, lane() < warp() ? of_warp : 0);
  __syncthreads();
  return before + through - x;
}

// The rows of one work item.
struct Block {
  int first_row, rows, group;
};

// Finds the `nth` block of `count` rows. Returns false if there are too few rows.
DEVICE bool find_block(int count, int rows_per_block, int nth, Block& block) {
  block = {nth * rows_per_block, min(rows_per_block, count - nth * rows_per_block), 0};
  return block.rows > 0;
}

// Finds the `nth` block of rows, where no block may cross any of the `groups + 1` starts. Each warp looks at 32 groups
// at a time.
DEVICE bool find_block(const int* starts, int groups, int rows_per_block, int nth, Block& block) {
  for (int first_group = 0; first_group < groups; first_group += WARP) {
    const int group = first_group + lane();
    const int start = group < groups ? starts[group] : 0;
    const int rows = group < groups ? starts[group + 1] - start : 0;
    const int blocks = (rows + rows_per_block - 1) / rows_per_block;
    const int through = sum_through_lane(blocks);
    const int owner = __popc(__ballot_sync(ALL_LANES, through <= nth));
    if (owner < WARP) {
      const int skipped = (nth - (through - blocks)) * rows_per_block;
      block.first_row = __shfl_sync(ALL_LANES, start + skipped, owner);
      block.rows = __shfl_sync(ALL_LANES, min(rows_per_block, rows - skipped), owner);
      block.group = first_group + owner;
      return true;
    }
    nth -= __shfl_sync(ALL_LANES, through, WARP - 1);
  }
  return false;
}

