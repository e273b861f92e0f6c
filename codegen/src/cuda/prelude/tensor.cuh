// The instructions of tensor cores, and the copies that feed them. Of each 8 x 8 matrix, lane 4 g + t has the columns 2
// t and 2 t + 1 of row g.

DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Keeps the address of shared memory in a register. The assembler would otherwise read a special register for each use.
DEVICE char* held(char* shared) {
  return (char*)__cvta_shared_to_generic(uniform(shared_address(shared)));
}

// Stores four floats with one instruction. The compiler may turn an assignment of a float4 into four stores, each with
// bank conflicts.
DEVICE void store_shared(float4* to, const float (&x)[4]) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
               :: "r"(shared_address(to)), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]) : "memory");
}

// Starts a copy of BYTES to shared memory. Only the first `filled` are read, and the rest become zeros.
//
// The copy must name no eviction policy. Up to CUDA 13.3, ptxas makes an illegal instruction of one that does whenever
// it chooses to keep a part of the shared address in a uniform register.
template <int BYTES>
DEVICE void copy_async(char* to, const void* from, int filled) {
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(filled) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(filled) : "memory");
  }
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's commits but the last LEFT.
template <int LEFT>
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(LEFT) : "memory"); }

// A warp starts to copy ROWS rows of BYTES, in whole PIECEs, from where its first lanes point. Rows from `count` on are
// zeros, and so is what pads a row to PADDED.
template <int ROWS, int BYTES, int PADDED, int PIECE>
DEVICE void gather_async(char* to, int stride, const char* own_row, int count) {
  constexpr int PIECES = PADDED / PIECE;
#pragma unroll 3
  for (int first = 0; first < ROWS * PIECES; first += WARP) {
    const int row = (first + lane()) / PIECES, byte = (first + lane()) % PIECES * PIECE;
    const char* from = (const char*)__shfl_sync(ALL_LANES, (int64)own_row, row);
    const bool is_real = row < count && byte < BYTES;
    if (row < ROWS) copy_async<PIECE>(to + row * stride + byte, from + (is_real ? byte : 0), is_real ? PIECE : 0);
  }
}

// Loads four 8 x 8 matrices of 16-bit numbers from shared memory. Each eight lanes point to the rows of one.
template <bool TRANSPOSED = false>
DEVICE void load_matrices(const char* row, unsigned (&to)[4]) {
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
  }
}

// Defines `mma_bf16` or `mma_f16`: sums[16, 8] += left[16, 16] * right[8, 16], summed over the second axis of both.
#define MMA(NUMBER)                                                                                        \
  DEVICE void mma_##NUMBER(float (&sums)[4], const unsigned (&left)[4], unsigned right0, unsigned right1) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." #NUMBER "." #NUMBER ".f32 "                               \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                  \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                       \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right0), "r"(right1));               \
  }
MMA(bf16)
MMA(f16)

// Rounds `pair` to the nearest pair of T. The remainder stays in `pair`, so each further call gives a further term of
// it.
template <typename T>
DEVICE unsigned take_term(float* pair) {
  const unsigned word = narrow_pair((const T*)nullptr, pair);
  float taken[2];
  unpack((const T*)nullptr, word, taken);
  pair[0] -= taken[0];
  pair[1] -= taken[1];
  return word;
}

template <typename T>
DEVICE uint4 take_terms(float (&eight)[8]) {
  return {take_term<T>(eight), take_term<T>(eight + 2), take_term<T>(eight + 4), take_term<T>(eight + 6)};
}

// Three terms of bf16 hold an f32. A product of two terms that is smaller than the third term would be lost in
// rounding, and is left out.
constexpr int MOST_TERMS = 3;

// Thread blocks that share one work item, as in split-KV attention. Each leaves its part in its own scratch memory, and
// the last to do so goes on with all parts. None waits for another, and the parts are combined in a fixed order.
template <int MOST>
struct SplitGroup {
  static constexpr int SIZE = MOST;

  int member;
  int scratch_bytes;
  // Counts the members that have finished. It is zero between launches.
  unsigned* arrivals;

  DEVICE bool is_last_of(int members) const {
    __threadfence();
    __syncthreads();
    const bool is_last = __syncthreads_or(thread() == 0 && atomicInc(arrivals, members - 1) == members - 1);
    __threadfence();
    return is_last;
  }

  // Has the members share out `count` pieces of `work`, each of which needs the parts of all. Returns whether this
  // member is the last to be done. A member waits only briefly for the others, as they may need its multiprocessor in
  // order to start, and the last to arrive does whatever is left.
  template <typename Work>
  DEVICE bool share(int members, int count, int* piece, const Work work) const {
    // The counter's low byte counts the members that have arrived, the next byte those that have left, and the rest the
    // pieces that have been claimed.
    constexpr unsigned ARRIVAL = 1, DEPARTURE = 1 << 8, CLAIM = 1 << 16, MOST_POLLS = 16;
    __threadfence();
    __syncthreads();
    bool have_arrived = false;
    if (thread() == 0) {
      have_arrived = (atomicAdd(arrivals, ARRIVAL) & 0xff) == members - 1;
#pragma unroll 1
      for (int poll = 0; poll < MOST_POLLS && !have_arrived; ++poll) have_arrived = (atomicAdd(arrivals, 0) & 0xff) == members;
    }
    while (true) {
      if (thread() == 0) *piece = have_arrived ? atomicAdd(arrivals, CLAIM) / CLAIM : count;
      __threadfence();
      __syncthreads();
      const int nth = *piece;
      if (nth >= count) break;
      work(nth);
      __threadfence();
      __syncthreads();
    }
    const bool is_last = __syncthreads_or(thread() == 0 && (atomicAdd(arrivals, DEPARTURE) >> 8 & 0xff) == members - 1);
    if (is_last && thread() == 0) atomicExch(arrivals, 0);
    __threadfence();
    return is_last;
  }

  // The scratch memory of the first member, given this one's.
  DEVICE char* of_first(char* scratch) const { return scratch - (int64)member * scratch_bytes; }

  // Reads what the member `other` has in its scratch memory, at the place where this member has `own`.
  template <typename T>
  DEVICE T read(const T* own, int other) const {
    return __ldcg((const T*)((const char*)own + (int64)(other - member) * scratch_bytes));
  }
};
