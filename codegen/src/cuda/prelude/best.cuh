// The sum of `x` over the threads before this one, and over all as `total`. It meets before it returns.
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

// The K best of a stream of scores, by the whole block, which must meet after each method.
//
// Candidates are appended in order of id. Only when they fill their room does a radix selection drop all but K, and
// the worst rank that is left becomes the bar that later ones have to beat. Order is kept, so ties go to the lower id.
template <int K, int CAPACITY>
struct Best {
  static_assert(CAPACITY >= K + WARP, "a warp's worth of scores must fit after a trim");
  static_assert(THREADS == 256, "a thread counts each value of a byte");

  // CAPACITY ranks, and then as many ids.
  unsigned* ranks;
  // A count for each thread, a sum for each warp, and the two numbers that `select` hands on.
  int* counts;
  // Every thread has the same.
  int len = 0;
  unsigned bar = 0;

  DEVICE unsigned* ids() const { return ranks + CAPACITY; }
  DEVICE int* partial() const { return counts + THREADS; }
  DEVICE int* found() const { return partial() + WARPS; }

  // Above zero, and ordered as the scores are. NaN counts as -inf, and the two zeros are equal.
  static DEVICE unsigned rank_of(float score) {
    const unsigned bits = __float_as_uint(fmaxf(score, -infinity())), size = bits & 0x7fffffffu;
    return bits == size ? 0x80000000u + size : 0x80000000u - size;
  }

  // Offers are short, so each warp counts all that pass the bar, and none has to wait to learn where they go.
  DEVICE void offer(const float* scores, int count, int first_id) {
#pragma unroll 1
    for (int first = 0; first < count; first += WARP) {
      if (len + WARP > CAPACITY) trim();
      const int index = first + lane();
      const unsigned rank = index < count ? rank_of(scores[index]) : 0;
      const unsigned passing = __ballot_sync(ALL_LANES, rank > bar);
      if (rank > bar && warp() == first / WARP % WARPS) {
        const int place = len + __popc(passing & ((1u << lane()) - 1));
        ranks[place] = rank;
        ids()[place] = first_id + index;
      }
      len += __popc(passing);
    }
  }

  DEVICE void finish(int* output) {
    if (len > K) trim();
#pragma unroll 1
    for (int i = thread(); i < K; i += THREADS) output[i] = i < len ? ids()[i] : 0;
  }

  // Sets the bar to the Kth highest rank, a byte at a time. Returns how many of that very rank are among the K.
  DEVICE int select() {
    int wanted = K, total;
    unsigned known = 0;
    bar = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
      counts[thread()] = 0;
      __syncthreads();
#pragma unroll 1
      for (int i = thread(); i < len; i += THREADS) {
        if ((ranks[i] & known) == bar) atomicAdd(counts + (~ranks[i] >> shift & 0xff), 1);
      }
      __syncthreads();
      const int count = counts[thread()], higher = sum_before(count, partial(), total);
      if (higher < wanted && wanted <= higher + count) {
        found()[0] = 0xff - thread();
        found()[1] = wanted - higher;
      }
      __syncthreads();
      bar |= (unsigned)found()[0] << shift;
      known |= 0xffu << shift;
      wanted = found()[1];
    }
    return wanted;
  }

  // Drops all but the best K. Each moves down, to a place that has been read already.
  DEVICE void trim() {
    const int ties_wanted = select();
    int above = 0, ties = 0;
#pragma unroll 1
    for (int first = 0; first < len; first += THREADS) {
      const int i = first + thread();
      const unsigned rank = i < len ? ranks[i] : 0, id = i < len ? ids()[i] : 0;
      // One sum counts both: those above the bar in its low half, and those on it in its high half.
      int total;
      const int before = sum_before(rank > bar ? 1 : rank == bar ? 1 << 16 : 0, partial(), total);
      const int ties_before = ties + (before >> 16);
      if (rank > bar || (rank == bar && ties_before < ties_wanted)) {
        const int place = above + (before & 0xffff) + min(ties_before, ties_wanted);
        ranks[place] = rank;
        ids()[place] = id;
      }
      above += total & 0xffff;
      ties += total >> 16;
    }
    len = K;
    __syncthreads();
  }
};

