// Flash attention on tensor cores, by the whole block, for KV-cache entries that f16 holds.
//
// Entries come through shared memory a tile at a time, while the next is on its way, and all queries share a tile. A
// warp has 16 queries and one of PARTS of the widths, and keeps both the queries and their sums in registers. Queries
// and weights are each two terms of f16, so neither is rounded to speak of.

// A set of entries, of BYTES each. Its functions give the key, the value and the position of the nth. If they are not
// APART, a value is the start of its key.
template <typename Format, int BYTES, bool PACKED, bool APART, typename KeyAt, typename ValueAt, typename PositionOf>
struct EntrySet {
  int count;
  KeyAt key_at;
  ValueAt value_at;
  PositionOf position_of;
};

template <typename Format, int BYTES, bool PACKED, bool APART, typename K, typename V, typename P>
DEVICE EntrySet<Format, BYTES, PACKED, APART, K, V, P> entry_set(int count, K key_at, V value_at, P position_of) {
  return {count, key_at, value_at, position_of};
}

// A strided array with a vector for each head of each row.
template <typename T>
struct ByHead {
  T* numbers;
  int row_stride, head_stride;
};

template <int HEADS, int KEY_WIDTH, int VALUE_WIDTH, int PARTS, int ROOM>
struct Flash {
  static constexpr int TILE = 32, OWN_ENTRIES = TILE / WARPS, QUERIES = 16 * WARPS / PARTS;
  // How many steps of 16 numbers a warp has of the key's width, and of the value's.
  static constexpr int KEY_STEPS = parts_of(KEY_WIDTH, 16 * PARTS), VALUE_STEPS = parts_of(VALUE_WIDTH, 16 * PARTS);
  // Strides are odd multiples of 16 bytes, to avoid bank conflicts.
  static constexpr int KEY_STRIDE = 2 * padded(KEY_WIDTH, 16) + 16, VALUE_STRIDE = 2 * padded(VALUE_WIDTH, 16) + 16;
  static constexpr int EXCHANGE_BYTES = PARTS > 1 ? THREADS * 64 : 0, SAVED = 2 * VALUE_STEPS + 1;
  static constexpr float LOG2_E = 1.44269504f;

  // The warp's first query, and how many there are in all.
  int first, count;
  // The last position that the first row sees.
  int position;
  char* room;
  unsigned queries[KEY_STEPS][2][4];
  float means[2 * VALUE_STEPS][4] = {};
  // For this lane's two queries: the largest score, scaled to base 2, and the lane's share of the denominator.
  float largest[2] = {-infinity(), -infinity()}, totals[2] = {};

  static DEVICE int part() { return warp() % PARTS; }
  static DEVICE float shift_for(float largest) { return largest == -infinity() ? 0.0f : largest; }
  static DEVICE float two_to(float x) { float r; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x)); return r; }

  DEVICE int query(int half) const { return first + 8 * half + lane() / 4; }

  template <typename T>
  DEVICE T* of_query(const ByHead<T> all, int half) const {
    const int own = min(query(half), count - 1);
    return all.numbers + own / HEADS * all.row_stride + own % HEADS * all.head_stride;
  }

  DEVICE void begin(const ByHead<const float> from, float scale) {
#pragma unroll
    for (int i = 0; i < 4 * KEY_STEPS; ++i) {
      const int d = part() * KEY_STEPS * 16 + i / 2 * 8 + lane() % 4 * 2;
      float pair[2] = {};
      if (KEY_WIDTH % (16 * PARTS) == 0 || d < KEY_WIDTH) {
        pair[0] = of_query(from, i % 2)[d] * (scale * LOG2_E);
        pair[1] = of_query(from, i % 2)[d + 1] * (scale * LOG2_E);
      }
      queries[i / 4][0][i % 4] = take_term<f16>(pair);
      queries[i / 4][1][i % 4] = take_term<f16>(pair);
    }
  }

  // Adds every `step`th tile, from the `start`th on. Encoded entries arrive in the second buffer and are decoded into
  // the first. Others take turns in both.
  template <typename Format, int BYTES, bool PACKED, bool APART, typename... Functions>
  DEVICE void add(const EntrySet<Format, BYTES, PACKED, APART, Functions...> set, int start, int step) {
    constexpr int BUFFER = TILE * (KEY_STRIDE + (APART ? VALUE_STRIDE : 0));
    static_assert(EXCHANGE_BYTES + 2 * BUFFER <= ROOM);
    const char *key = nullptr, *value = nullptr;
    char *now = room + EXCHANGE_BYTES, *later = now + BUFFER;
    const int own_row = warp() * OWN_ENTRIES, tiles = parts_of(set.count, TILE);
#pragma unroll 1
    for (int tile = start - 2 * step; tile < tiles; tile += step) {
      wait_for_copies<0>();
      if constexpr (PACKED) {
        __syncthreads();
        if (tile >= start) unpack_entries<Format>(later + own_row * KEY_STRIDE, now + own_row * KEY_STRIDE);
      }
      __syncthreads();
      if (const int next = tile + step; next >= start && next < tiles) {
        const int left = set.count - next * TILE - own_row;
        constexpr int PADDED = PACKED ? BYTES : KEY_STRIDE - 16, VALUE_BYTES = 2 * padded(VALUE_WIDTH, 8);
        gather_async<OWN_ENTRIES, BYTES, PADDED, BYTES % 16 ? 4 : 16>(later + own_row * KEY_STRIDE, KEY_STRIDE, key, left);
        char* const values = later + TILE * KEY_STRIDE + own_row * VALUE_STRIDE;
        if constexpr (APART) gather_async<OWN_ENTRIES, VALUE_BYTES, VALUE_BYTES, 16>(values, VALUE_STRIDE, value, left);
      }
      commit_copies();
      // Looking an entry up takes loads of its own, so that starts a turn earlier still.
      if (tile + 2 * step < tiles) {
        const int nth = min((tile + 2 * step) * TILE + own_row + lane() % OWN_ENTRIES, set.count - 1);
        key = set.key_at(nth);
        if constexpr (APART) value = set.value_at(nth);
      }
      if (tile >= start) {
        float scores[4][4] = {};
        score(now, scores);
        const int here = set.count - tile * TILE, from = set.position_of(tile * TILE);
        if (first < count) mix<APART ? VALUE_STRIDE : KEY_STRIDE>(now + (APART ? TILE * KEY_STRIDE : 0), scores, here, from);
      }
      if constexpr (!PACKED) {
        char* const done = now;
        now = later, later = done;
      }
    }
    __syncthreads();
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

  // Scores a tile of keys. The warps that share a query each take a part of its width, and all end up with the same
  // sum.
  DEVICE void score(const char* keys, float (&scores)[4][4]) const {
    float4* const exchange = (float4*)room + (warp() - part()) * 4 * WARP + lane();
    if (first < count) {
      keys += (lane() / 16 * 8 + lane() % 8) * KEY_STRIDE + lane() / 8 % 2 * 16 + part() * KEY_STEPS * 32;
#pragma unroll
      for (int i = 0; i < 2 * KEY_STEPS; ++i) {
        if (KEY_WIDTH % (16 * PARTS) && (part() * KEY_STEPS + i / 2) * 16 >= KEY_WIDTH) break;
        unsigned right[4];
        load_matrices(keys + i % 2 * 16 * KEY_STRIDE + i / 2 * 32, right);
#pragma unroll
        for (int j = 0; j < 4; ++j) mma_f16(scores[i % 2 * 2 + j % 2], queries[i / 2][1 - j / 2], right[j % 2 * 2], right[j % 2 * 2 + 1]);
      }
    }
    if constexpr (PARTS > 1) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        exchange[(part() * 4 + j) * WARP] = {scores[j][0], scores[j][1], scores[j][2], scores[j][3]};
        scores[j][0] = scores[j][1] = scores[j][2] = scores[j][3] = 0.0f;
      }
      __syncthreads();
#pragma unroll 2
      for (int other = 0; other < PARTS; ++other) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float4 some = exchange[(other * 4 + j) * WARP];
          scores[j][0] += some.x, scores[j][1] += some.y, scores[j][2] += some.z, scores[j][3] += some.w;
        }
      }
    }
  }

  // Turns the scores of up to `here` entries, at positions from `from` on, into weights, and adds their values.
  template <int STRIDE>
  DEVICE void mix(const char* values, float (&scores)[4][4], int here, int from) {
    unsigned weights[2][2][4];
    float fading[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int seen = min(here, position + query(half) / HEADS + 1 - from) - lane() % 4 * 2;
      float own[8], most = largest[half];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        own[i] = i / 2 * 8 + i % 2 < seen ? scores[i / 2][2 * half + i % 2] : -infinity();
        most = maximum(most, own[i]);
      }
      most = across_lanes<maximum, 1, 4>(most);
      fading[half] = most == largest[half] ? 1.0f : two_to(largest[half] - most);
      largest[half] = most;
      totals[half] = __fmul_rn(totals[half], fading[half]);
#pragma unroll
      for (int i = 0; i < 8; ++i) totals[half] += own[i] = two_to(own[i] - shift_for(most));
#pragma unroll
      for (int i = 0; i < 8; ++i) weights[i / 4][i % 2][i / 2 % 2 * 2 + half] = take_term<f16>(own + i / 2 * 2);
    }
    values += lane() % 16 * STRIDE + lane() / 16 * 16 + part() * VALUE_STEPS * 32;
#pragma unroll
    for (int step = 0; step < VALUE_STEPS; ++step) {
      if (VALUE_WIDTH % (16 * PARTS) && (part() * VALUE_STEPS + step) * 16 >= VALUE_WIDTH) break;
      // Tensor cores round toward zero, which a long context would show if they added to the means themselves.
      float fresh[2][4] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        unsigned right[4];
        load_matrices<true>(values + i * 16 * STRIDE + step * 32, right);
#pragma unroll
        for (int j = 0; j < 4; ++j) mma_f16(fresh[j % 2], weights[i][1 - j / 2], right[j % 2 * 2], right[j % 2 * 2 + 1]);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& mean = means[2 * step + i / 4][i % 4];
        mean = fmaf(mean, fading[i % 4 / 2], fresh[i / 4][i % 4]);
      }
    }
  }

  DEVICE void save(float4* saved) const {
    saved[0] = {largest[0], largest[1], totals[0], totals[1]};
#pragma unroll
    for (int i = 1; i < SAVED; ++i) saved[i * THREADS] = {means[i - 1][0], means[i - 1][1], means[i - 1][2], means[i - 1][3]};
  }

  template <typename SplitGroup>
  DEVICE void join(const SplitGroup group, int member, const float4* saved) {
    const float4 sizes = group.read(saved, member);
    float old_share[2], new_share[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float other = half ? sizes.y : sizes.x, most = maximum(largest[half], other);
      old_share[half] = two_to(largest[half] - shift_for(most));
      new_share[half] = two_to(other - shift_for(most));
      totals[half] = totals[half] * old_share[half] + (half ? sizes.w : sizes.z) * new_share[half];
      largest[half] = most;
    }
#pragma unroll
    for (int i = 1; i < SAVED; ++i) {
      const float4 some = group.read(saved + i * THREADS, member);
      const float numbers[4] = {some.x, some.y, some.z, some.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) means[i - 1][j] = means[i - 1][j] * old_share[j / 2] + numbers[j] * new_share[j / 2];
    }
  }

  template <bool WITH_LOG_SUM, typename Sink>
  DEVICE void finish(const ByHead<float> output, const Sink sink) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = across_lanes<sum, 1, 4>(totals[half]);
      if (query(half) >= count) continue;
      const float drained = two_to(__fmul_rn(sink(query(half) % HEADS), LOG2_E) - largest[half]);
      const float share = total == 0.0f ? 0.0f : 1.0f / (total + drained);
      float* const own = of_query(output, half);
#pragma unroll
      for (int i = 0; i < 4 * VALUE_STEPS; ++i) {
        const int column = part() * VALUE_STEPS * 16 + i / 2 * 8 + lane() % 4 * 2 + i % 2;
        if (VALUE_WIDTH % (16 * PARTS) == 0 || column < VALUE_WIDTH) own[column] = means[i / 2][2 * half + i % 2] * share;
      }
      if (WITH_LOG_SUM && part() == 0 && lane() % 4 == 0) {
        own[VALUE_WIDTH] = total == 0.0f ? -3.40282347e38f : __fmul_rn(largest[half], 1.0f / LOG2_E) + logf(total);
      }
    }
  }
};

// Computes one attention, and returns whether this block has the result. A split group deals out the tiles (split-KV),
// if there are enough to repay joining its sums.
template <typename State, int HEADS, bool WITH_LOG_SUM, typename SplitGroup, typename Sink, typename... Sets>
DEVICE bool attend(const SplitGroup group, float4* saved, char* room, const ByHead<const float> queries, int rows, int position,
                   float scale, const Sink sink, const ByHead<float> output, const Sets... sets) {
  constexpr int ENTRIES_PER_MEMBER = 4 * State::TILE;
  const int members = max(1, min(SplitGroup::SIZE, parts_of((sets.count + ...), ENTRIES_PER_MEMBER)));
  if (group.member >= members) return false;
#pragma unroll 1
  for (int round = 0; round < min(members, 2); ++round) {
    if (round == 1 && !group.is_last_of(members)) return false;
#pragma unroll 1
    for (int pass = 0; pass * State::QUERIES < rows * HEADS; ++pass) {
      State state{pass * State::QUERIES + uniform(warp()) * State::QUERIES / WARPS / 16 * 16, rows * HEADS, position, room};
      float4* const own = saved + pass * State::SAVED * THREADS + thread();
      if (round == 0) {
        state.begin(queries, scale);
        (state.add(sets, group.member, members), ...);
      } else if (state.first < state.count) {
#pragma unroll 1
        for (int member = 0; member < members; ++member) state.join(group, member, own);
      }
      if (members == 1 || round == 1) {
        state.template finish<WITH_LOG_SUM>(output, sink);
      } else if (state.first < state.count) {
        state.save(own);
      }
    }
  }
  return true;
}
