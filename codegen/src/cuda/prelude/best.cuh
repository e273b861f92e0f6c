// Keeps the K best of a stream of scores. The whole block calls each method, and must synchronise afterwards.
//
// Candidates are appended in order of id. Only when they fill CAPACITY does a radix selection drop all but K, and the
// worst rank that is left becomes the bar that later ones have to beat. Order is kept, so ties go to the lower id.
template <int K, int CAPACITY>
struct Best {
  static_assert(CAPACITY >= K + THREADS, "a score from each thread must fit after a trim");
  static_assert(THREADS == 256, "a thread counts each value of a byte");

  // The candidates: CAPACITY ranks, and then as many ids.
  unsigned* ranks;
  // The workspace: a count for each thread, a sum for each warp, and the two numbers that `select` passes between
  // threads.
  int* counts;
  // The number of candidates, and the rank that a new one has to beat. Every thread holds the same values.
  int len = 0;
  unsigned bar = 0;

  DEVICE unsigned* ids() const { return ranks + CAPACITY; }
  DEVICE int* partial() const { return counts + THREADS; }
  DEVICE int* found() const { return partial() + WARPS; }

  // A score as an unsigned rank, which is above zero and ordered as the scores are. NaN counts as -inf, and the two
  // zeros are equal.
  static DEVICE unsigned rank_of(float score) {
    const unsigned bits = __float_as_uint(fmaxf(score, -infinity())), size = bits & 0x7fffffffu;
    return bits == size ? 0x80000000u + size : 0x80000000u - size;
  }

  // Offers `count` candidates. `candidate` gives the rank and the id of each, and a rank of zero stands for none.
  template <typename Candidate>
  DEVICE void take(int count, const Candidate candidate) {
    uint2 next = {};
#pragma unroll 1
    for (int first = -THREADS; first < count; first += THREADS) {
      const uint2 own = next;
      next = first + THREADS + thread() < count ? candidate(first + THREADS + thread()) : uint2{};
      if (!__syncthreads_or(own.x > bar)) continue;
      if (len + THREADS > CAPACITY) trim();
      int total;
      const int place = len + sum_before(own.x > bar, partial(), total);
      if (own.x > bar) {
        ranks[place] = own.x;
        ids()[place] = own.y;
      }
      len += total;
    }
    __syncthreads();
  }

  DEVICE void offer(const float* scores, int count, int first_id) {
    take(count, LAMBDA(int index) { return make_uint2(rank_of(scores[index]), first_id + index); });
  }

  // Writes the best K candidates to `saved`, for `join` to read.
  DEVICE void save(uint2* saved) {
    if (len > K) trim();
#pragma unroll 1
    for (int i = thread(); i < K; i += THREADS) saved[i] = i < len ? make_uint2(ranks[i], ids()[i]) : uint2{};
  }

  // Starts again with what each member of a split group has saved. Later members have the higher ids.
  template <typename SplitGroup>
  DEVICE void join(const SplitGroup group, int members, const uint2* saved) {
    len = bar = 0;
    take(members * K, LAMBDA(int index) { return group.read(saved + index % K, index / K); });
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

