// Flash attention on tensor cores, by the whole block, for KV-cache entries that f16 holds.
//
// Entries come through shared memory a tile at a time, while the next is on its way, and all queries share a tile. A
// warp has 16 queries and one of SLICES slices of the widths, and keeps both the queries and their sums in registers.
// Queries and softmax weights are each a sum of TERMS f16 numbers. With two terms, their rounding is negligible.

template <int HEADS, int KEY_WIDTH, int VALUE_WIDTH, int TERMS, int SLICES, int ROOM>
struct Flash : WarpQueries<HEADS, VALUE_WIDTH, SLICES, false> {
  using Base = WarpQueries<HEADS, VALUE_WIDTH, SLICES, false>;
  using Base::count, Base::factor, Base::first, Base::query, Base::room, Base::slice, Base::sums, Base::VALUE_STEPS;
  static constexpr int TILE = 32, OWN_ENTRIES = TILE / WARPS;
  static constexpr bool JOINS_IN_REGISTERS = true;
  // How many steps of 16 numbers a warp has of the key's width.
  static constexpr int KEY_STEPS = parts_of(KEY_WIDTH, 16 * SLICES);
  // Strides are odd multiples of 16 bytes, to avoid bank conflicts.
  static constexpr int KEY_STRIDE = 2 * padded(KEY_WIDTH, 16) + 16, VALUE_STRIDE = 2 * padded(VALUE_WIDTH, 16) + 16;
  static constexpr int EXCHANGE_BYTES = SLICES > 1 ? THREADS * 64 : 0;

  unsigned queries[KEY_STEPS][TERMS][4];

  DEVICE void begin(const ByHead<const float> from) {
#pragma unroll
    for (int i = 0; i < 4 * KEY_STEPS; ++i) {
      const int d = slice() * KEY_STEPS * 16 + i / 2 * 8 + lane() % 4 * 2;
      float pair[2] = {};
      if (KEY_WIDTH % (16 * SLICES) == 0 || d < KEY_WIDTH) {
        pair[0] = this->of_query(from, query(i % 2))[d];
        pair[1] = this->of_query(from, query(i % 2))[d + 1];
      }
#pragma unroll
      for (int term = 0; term < TERMS; ++term) queries[i / 4][term][i % 4] = take_term<f16>(pair);
    }
  }

  // Adds the tiles of `walk`, and calls `end_part` with the number of each part that is complete. Encoded entries
  // arrive in the second buffer and are decoded into the first. Plain entries alternate between the two buffers.
  template <typename Walk, typename EndPart, typename Format, int BYTES, bool PACKED, bool APART, typename... Functions>
  DEVICE void add(const EntrySet<Format, BYTES, PACKED, APART, Functions...> set, const Walk walk, const EndPart end_part) {
    constexpr int BUFFER = TILE * (KEY_STRIDE + (APART ? VALUE_STRIDE : 0));
    static_assert(EXCHANGE_BYTES + 2 * BUFFER <= ROOM);
    const char *key = nullptr, *value = nullptr;
    char *now = room + EXCHANGE_BYTES, *later = now + BUFFER;
    const int own_row = warp() * OWN_ENTRIES;
    walk.each(LAMBDA(int tile, int next, int last) {
      wait_for_copies<0>();
      if constexpr (PACKED) {
        __syncthreads();
        if (tile >= 0) unpack_entries<Format>(later + own_row * KEY_STRIDE, now + own_row * KEY_STRIDE);
      }
      __syncthreads();
      if (next >= 0) {
        const int left = set.count - next * TILE - own_row;
        constexpr int PADDED = PACKED ? BYTES : KEY_STRIDE - 16, VALUE_BYTES = 2 * padded(VALUE_WIDTH, 8);
        gather_async<OWN_ENTRIES, BYTES, PADDED, BYTES % 16 ? 4 : 16>(later + own_row * KEY_STRIDE, KEY_STRIDE, key, left);
        char* const values = later + TILE * KEY_STRIDE + own_row * VALUE_STRIDE;
        if constexpr (APART) gather_async<OWN_ENTRIES, VALUE_BYTES, VALUE_BYTES, 16>(values, VALUE_STRIDE, value, left);
      }
      commit_copies();
      if (last >= 0) {
        const int nth = min(last * TILE + own_row + lane() % OWN_ENTRIES, set.count - 1);
        key = set.key_at(nth);
        if constexpr (APART) value = set.value_at(nth);
      }
      if (tile >= 0) {
        float scores[4][4] = {};
        score(now, scores);
        const int here = set.count - tile * TILE, from = set.position_of(tile * TILE);
        if (first < count) mix<APART ? VALUE_STRIDE : KEY_STRIDE>(now + (APART ? TILE * KEY_STRIDE : 0), scores, here, from);
      }
      if constexpr (!PACKED) {
        char* const done = now;
        now = later, later = done;
      }
    }, end_part);
  }

  template <typename Format>
  static DEVICE void unpack_entries(const char* from, char* to) {
    constexpr int CHUNKS = padded(KEY_WIDTH, 16) / 8;
#pragma unroll 2
    for (int e = lane(); e < OWN_ENTRIES * CHUNKS; e += WARP) {
      float numbers[8];
      read_eight<true>(Format::entry(from + e / CHUNKS * KEY_STRIDE), 0, e % CHUNKS * 8, KEY_WIDTH, numbers);
      *(uint4*)(to + e / CHUNKS * KEY_STRIDE + e % CHUNKS * 16) = take_terms<f16>(numbers);
    }
  }

  // Scores a tile of keys. The warps that share a query each take a slice of its width, and all end up with the same
  // sum.
  DEVICE void score(const char* keys, float (&scores)[4][4]) const {
    float4* const exchange = (float4*)room + (warp() - slice()) * 4 * WARP + lane();
    if (first < count) {
      keys += (lane() / 16 * 8 + lane() % 8) * KEY_STRIDE + lane() / 8 % 2 * 16 + slice() * KEY_STEPS * 32;
#pragma unroll
      for (int i = 0; i < 2 * KEY_STEPS; ++i) {
        if (KEY_WIDTH % (16 * SLICES) && (slice() * KEY_STEPS + i / 2) * 16 >= KEY_WIDTH) break;
        unsigned right[4];
        load_matrices(keys + i % 2 * 16 * KEY_STRIDE + i / 2 * 32, right);
#pragma unroll
        for (int j = 0; j < 2 * TERMS; ++j) {
          mma_f16(scores[i % 2 * 2 + j % 2], queries[i / 2][TERMS - 1 - j / 2], right[j % 2 * 2], right[j % 2 * 2 + 1]);
        }
      }
    }
    if constexpr (SLICES > 1) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        store_shared(exchange + (slice() * 4 + j) * WARP, scores[j]);
        scores[j][0] = scores[j][1] = scores[j][2] = scores[j][3] = 0.0f;
      }
      __syncthreads();
      if constexpr (SLICES > 2) add_own_share(exchange - lane());
#pragma unroll
      for (int other = 0; other < (SLICES > 2 ? 1 : SLICES); ++other) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float4 some = exchange[(other * 4 + j) * WARP];
          scores[j][0] += some.x, scores[j][1] += some.y, scores[j][2] += some.z, scores[j][3] += some.w;
        }
      }
    }
  }

  // Adds this warp's share of all slices' scores into the first slice's, so that no warp has to read them all.
  static DEVICE void add_own_share(float4* exchange) {
    constexpr int PAIRS = 8 * WARP, OWN = PAIRS / SLICES;
#pragma unroll
    for (int first = 0; first < OWN; first += WARP) {
      float2* const own = (float2*)exchange + slice() * OWN + first + lane();
      float2 total = own[0];
#pragma unroll
      for (int other = 1; other < SLICES; ++other) {
        const float2 some = own[other * PAIRS];
        total.x += some.x, total.y += some.y;
      }
      own[0] = total;
    }
    __syncthreads();
  }

  // Turns the scores of up to `here` entries, at positions from `from` on, into weights, and adds their values.
  template <int STRIDE>
  DEVICE void mix(const char* values, float (&scores)[4][4], int here, int from) {
    unsigned weights[2][TERMS][4];
    float faded[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int seen = this->seen_by(query(half), here, from) - lane() % 4 * 2;
      float own[8], most = sums.largest[half];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        own[i] = i / 2 * 8 + i % 2 < seen ? __fmul_rn(scores[i / 2][2 * half + i % 2], factor) : -infinity();
        most = maximum(most, own[i]);
      }
      most = across_lanes<maximum, 1, 4>(most);
      faded[half] = fading(sums.largest[half], most);
      sums.largest[half] = most;
      sums.totals[half] = __fmul_rn(sums.totals[half], faded[half]);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums.totals[half] += own[i] = two_to(own[i] - Base::shift_for(most));
#pragma unroll
      for (int i = 0; i < 4 * TERMS; ++i) {
        const int pair = i / TERMS;
        weights[pair / 2][i % TERMS][pair % 2 * 2 + half] = take_term<f16>(own + 2 * pair);
      }
    }
    values += lane() % 16 * STRIDE + lane() / 16 * 16 + slice() * VALUE_STEPS * 32;
#pragma unroll
    for (int step = 0; step < VALUE_STEPS; ++step) {
      if (VALUE_WIDTH % (16 * SLICES) && (slice() * VALUE_STEPS + step) * 16 >= VALUE_WIDTH) break;
      // Tensor cores round toward zero. With two terms that bias would show over a long context, so each tile is summed
      // from zero and added outside them. With one term the operands' own rounding is larger, and there are no
      // registers for separate sums.
      float fresh[2][4] = {};
      float (*const means)[4] = sums.means + 2 * step, (*const to)[4] = TERMS == 1 ? means : fresh;
      if constexpr (TERMS == 1) {
#pragma unroll
        for (int i = 0; i < 8; ++i) means[i / 4][i % 4] *= faded[i % 4 / 2];
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        unsigned right[4];
        load_matrices<true>(values + i * 16 * STRIDE + step * 32, right);
#pragma unroll
        for (int j = 0; j < 2 * TERMS; ++j) mma_f16(to[j % 2], weights[i][TERMS - 1 - j / 2], right[j % 2 * 2], right[j % 2 * 2 + 1]);
      }
      if constexpr (TERMS > 1) {
#pragma unroll
        for (int i = 0; i < 8; ++i) means[i / 4][i % 4] = fmaf(means[i / 4][i % 4], faded[i % 4 / 2], fresh[i / 4][i % 4]);
      }
    }
  }
};
