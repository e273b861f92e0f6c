// Flash attention for wide entries whose values are the starts of their keys, such as MLA's latents. It needs the
// shared memory of sm_90, and takes queries and weights as one f16 each.
//
// A block takes 16 queries with mma.sync or, if it goes BY_GROUPS, 64 with wgmma. Both give the same bits: a score is
// the sum over the key's even steps plus that over its odd steps. The tensor cores add up each of those in order, as
// they do the values and the denominator.

template <int HEADS, int KEY_WIDTH, int VALUE_WIDTH, bool BY_GROUPS, int HELD_BANDS, bool WIDE_QUERIES, int ROOM>
struct LatentFlash : WarpQueries<HEADS, VALUE_WIDTH, BY_GROUPS ? 2 : WARPS, BY_GROUPS> {
  using Base = WarpQueries<HEADS, VALUE_WIDTH, BY_GROUPS ? 2 : WARPS, BY_GROUPS>;
  using Base::count, Base::factor, Base::first, Base::query, Base::QUERIES, Base::room, Base::slice, Base::sums, Base::VALUE_STEPS;
  static constexpr int TILE = 64, OWN_ENTRIES = TILE / WARPS;
  // With wgmma, the sums of 64 queries take half of all registers, so a second set does not fit.
  static constexpr bool JOINS_IN_REGISTERS = !BY_GROUPS;
  // Entries and queries lie in swizzled bands that are 64 numbers wide, as the matrices of `Planes` do.
  static constexpr int BANDS = KEY_WIDTH / 64, BAND_BYTES = TILE * 128, BUFFER = BANDS * BAND_BYTES;
  // The steps of 16 numbers in a key, and those for which a warp keeps its queries in registers.
  static constexpr int STEPS = KEY_WIDTH / 16, HELD = BY_GROUPS ? 4 * HELD_BANDS : STEPS / 2;
  // The HELD_BANDS of the queries, which stay in registers, pass through the end of the second buffer. The others
  // follow it.
  static constexpr int QUERY_BAND_BYTES = QUERIES * 128;
  static constexpr int QUERIES_START = 2 * BUFFER - HELD_BANDS * QUERY_BAND_BYTES;
  static constexpr int EXCHANGE_START = QUERIES_START + BANDS * QUERY_BAND_BYTES;
  // This stride puts the scores of different queries in different banks.
  static constexpr int SCORE_STRIDE = TILE + 8;
  static_assert(KEY_WIDTH % 64 == 0 && VALUE_WIDTH % 128 == 0 && (BY_GROUPS || HELD_BANDS == BANDS));

  // The shared memory through which the warps exchange a tile's scores and weights.
  struct WarpExchange {
    char weights[16 * 128];
    float scores[2][16][SCORE_STRIDE];
    float largest[16];
  };
  struct GroupExchange {
    uint4 weights[4][THREADS / 2];
    float2 largest[THREADS / 4];
  };
  static_assert(EXCHANGE_START + (BY_GROUPS ? sizeof(GroupExchange) : sizeof(WarpExchange)) <= ROOM);

  unsigned queries[HELD][4];

  static DEVICE int place(unsigned row, unsigned chunk, int band_bytes = BAND_BYTES) {
    return chunk / 8 * band_bytes + row * 128 + (chunk ^ row) % 8 * 16;
  }

  // The reference score, which is subtracted before the exponential. It is raised only for a much larger score, so that
  // the sums seldom have to be rescaled.
  static DEVICE float reference(float largest, float of_tile) { return of_tile > largest + 8.0f ? of_tile : largest; }

  DEVICE void begin(const ByHead<const float> from) {
    constexpr int CHUNKS = KEY_WIDTH / 8, TURNS = parts_of(QUERIES * CHUNKS, THREADS);
    const int top = first - Base::own_query();
    if constexpr (BY_GROUPS) ensure_aligned_for_wgmma(room);
#pragma unroll 9
    for (int turn = 0; turn < TURNS; ++turn) {
      const unsigned e = min(turn * THREADS + thread(), QUERIES * CHUNKS - 1);
      float numbers[8];
      read_eight<WIDE_QUERIES>(Plain<float>{this->of_query(from, top + e / CHUNKS)}, 0, e % CHUNKS * 8, KEY_WIDTH, numbers);
      const uint4 terms = take_terms<f16>(numbers);
      if (turn * THREADS + thread() == e) *(uint4*)(room + QUERIES_START + place(e / CHUNKS, e % CHUNKS, QUERY_BAND_BYTES)) = terms;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const int step = BY_GROUPS ? i : 2 * i + warp() / 4;
      const int at = place(Base::own_query() + lane() % 16, 2 * step + lane() / 16, QUERY_BAND_BYTES);
      load_matrices(room + QUERIES_START + at, queries[i]);
    }
  }

  // Adds the tiles of `walk` to the sums. It has the contract of `Flash::add`, and uses its two buffers in the same
  // way.
  template <typename Walk, typename EndPart, typename Format, int BYTES, bool PACKED, typename... Functions>
  DEVICE void add(const EntrySet<Format, BYTES, PACKED, false, Functions...> set, const Walk walk, const EndPart end_part) {
    const char* key = nullptr;
    int now = 0;
    const int own_row = warp() * OWN_ENTRIES;
    walk.each(LAMBDA(int tile, int next, int last) {
      char* const later = room + (now ^ BUFFER);
      wait_for_copies<0>();
      if constexpr (PACKED) {
        __syncthreads();
        if (tile >= 0) unpack_entries<Format, padded(BYTES, 16)>(later, room);
      }
      if constexpr (BY_GROUPS) publish_to_wgmma();
      __syncthreads();
      const auto fetch = LAMBDA() {
        if (next >= 0) {
          const int left = set.count - next * TILE - own_row;
          if constexpr (PACKED) {
            gather_async<OWN_ENTRIES, BYTES, BYTES, BYTES % 16 ? 4 : 16>(later + own_row * padded(BYTES, 16), padded(BYTES, 16), key, left);
          } else {
            copy_entries(later, key, left);
          }
        }
        commit_copies();
        if (last >= 0) key = set.key_at(min(last * TILE + own_row + lane() % OWN_ENTRIES, set.count - 1));
      };
      if (tile < 0) {
        fetch();
      } else {
        const int here = set.count - tile * TILE, from = set.position_of(tile * TILE);
        if constexpr (BY_GROUPS) {
          add_by_groups(room + now, here, from, fetch);
        } else {
          fetch();
          add_by_warps(room + now, here, from);
        }
      }
      if constexpr (!PACKED) now ^= BUFFER;
    }, end_part);
  }

  // A warp starts to copy its entries from where its first lanes point. Those from `count` on are zeros.
  static DEVICE void copy_entries(char* to, const char* own_entry, int count) {
#pragma unroll
    for (int first = 0; first < OWN_ENTRIES; first += 4) {
      const int row = first + lane() / 8, at = place(warp() * OWN_ENTRIES + row, lane() % 8);
      const char* const from = (const char*)__shfl_sync(ALL_LANES, (int64)own_entry, row) + lane() % 8 * 16;
#pragma unroll
      for (int band = 0; band < BANDS; ++band) copy_async<16>(to + at + band * BAND_BYTES, from + band * 128, row < count ? 16 : 0);
    }
  }

  template <typename Format, int STRIDE>
  static DEVICE void unpack_entries(const char* from, char* to) {
    constexpr int CHUNKS = KEY_WIDTH / 8;
#pragma unroll 4
    for (unsigned e = threadIdx.x; e < TILE * CHUNKS; e += THREADS) {
      float numbers[8];
      Format::entry(from + e / CHUNKS * STRIDE).read(0, e % CHUNKS * 8, numbers);
      *(uint4*)(to + place(e / CHUNKS, e % CHUNKS)) = take_terms<f16>(numbers);
    }
  }

  // Rescales the sums of the lane's two queries to the new reference scores `most`.
  DEVICE void fade_to(const float (&most)[2]) {
    if (__all_sync(ALL_LANES, most[0] == sums.largest[0] && most[1] == sums.largest[1])) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float share = fading(sums.largest[half], most[half]);
      sums.largest[half] = most[half];
      sums.totals[half] = __fmul_rn(sums.totals[half], share);
#pragma unroll
      for (int i = 0; i < 4 * VALUE_STEPS; ++i) sums.means[i / 2][2 * half + i % 2] *= share;
    }
  }

  // Adds weights to the denominators, as their product with one column of ones.
  DEVICE void add_to_totals(const unsigned (&weights)[4][4]) {
    const unsigned ones = lane() < 4 ? 0x3c003c00u : 0;
    float totals[4] = {sums.totals[0], 0.0f, sums.totals[1], 0.0f};
#pragma unroll
    for (int i = 0; i < 4; ++i) mma_f16(totals, weights[i], ones, ones);
    sums.totals[0] = totals[0], sums.totals[1] = totals[2];
  }

  // Adds a tile of up to `here` entries, at positions from `from` on, with mma.sync. A warp first scores 16 entries
  // over every other step of the key, then computes the softmax weights of two queries, and then adds its own columns
  // of the values.
  DEVICE void add_by_warps(const char* entries, int here, int from) {
    WarpExchange& exchange = *(WarpExchange*)(room + EXCHANGE_START);
    const int own_entry = warp() % 4 * 16, own_half = warp() / 4;
    float scores[2][4] = {};
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      unsigned right[4];
      load_matrices(entries + i / 2 * BAND_BYTES + place(own_entry + lane() / 16 * 8 + lane() % 8, (i % 2 * 4 + own_half * 2 + lane() / 8 % 2) % 8u), right);
      mma_f16(scores[0], queries[i], right[0], right[1]);
      mma_f16(scores[1], queries[i], right[2], right[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float* const own = exchange.scores[own_half][i % 2 * 8 + lane() / 4] + own_entry + i / 2 * 8 + lane() % 4 * 2;
      *(float2*)own = {scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]};
    }
    __syncthreads();

    const int row = lane() / 16 * 8 + warp(), column = lane() % 16 * 4, seen = this->seen_by(first + row, here, from) - column;
    Vector<float> own = vector_at(exchange.scores[0][row][column]), other = vector_at(exchange.scores[1][row][column]);
    const float largest[2] = {from_lane(sums.largest[0], 4 * warp()), from_lane(sums.largest[1], 4 * warp())};
    float most = -infinity();
#pragma unroll
    for (int i = 0; i < 4; ++i) most = fmaxf(most, own[i] = i < seen ? __fmul_rn(own[i] + other[i], factor) : -infinity());
    most = reference(lane() < 16 ? largest[0] : largest[1], across_lanes<fmaxf, 1, 16>(most));
#pragma unroll
    for (int i = 0; i < 4; ++i) own[i] = two_to(own[i] - Base::shift_for(most));
    *(uint2*)(exchange.weights + place(row, column / 8) + column % 8 * 2) = {take_term<f16>(&own[0]), take_term<f16>(&own[2])};
    if (column == 0) exchange.largest[row] = most;
    __syncthreads();

    unsigned weights[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) load_matrices(exchange.weights + place(lane() % 16, 2 * i + lane() / 16), weights[i]);
    fade_to({exchange.largest[lane() / 4], exchange.largest[8 + lane() / 4]});
#pragma unroll
    for (int i = 0; i < 4 * VALUE_STEPS; ++i) {
      const int sixteen = i / VALUE_STEPS, step = i % VALUE_STEPS;
      unsigned right[4];
      load_matrices<true>(entries + sixteen * 16 * 128 + place(lane() % 16, 2 * (slice() * VALUE_STEPS + step) + lane() / 16), right);
      mma_f16(sums.means[2 * step], weights[sixteen], right[0], right[1]);
      mma_f16(sums.means[2 * step + 1], weights[sixteen], right[2], right[3]);
    }
    add_to_totals(weights);
  }

  // Starts the products of the queries with 32 entries, from the step I on.
  template <int I = 0>
  DEVICE void start_scores(float (&scores)[2][4][4], int64 queried, int64 entries) {
    constexpr int SKIPPED = (I / 4 * BAND_BYTES + I % 4 * 32) / 16;
    if constexpr (I < HELD) {
      start_scores_wgmma<(I > 1)>(scores[I % 2], queries[I], entries + SKIPPED);
    } else {
      start_scores_wgmma<(I > 1)>(scores[I % 2], queried + SKIPPED, entries + SKIPPED);
    }
    if constexpr (I + 1 < STEPS) start_scores<I + 1>(scores, queried, entries);
  }

  template <int I = 0>
  DEVICE void start_values(const unsigned (&weights)[4][4], int64 values) {
    constexpr int OWN_BANDS = VALUE_STEPS / 4, SIXTEEN = I / OWN_BANDS, NTH = I % OWN_BANDS;
    start_values_wgmma(sums.means + 8 * NTH, weights[SIXTEEN], values + (NTH * BAND_BYTES + SIXTEEN * 16 * 128) / 16);
    if constexpr (I + 1 < 4 * OWN_BANDS) start_values<I + 1>(weights, values);
  }

  // Adds a tile as `add_by_warps` does, but with wgmma. A warpgroup computes the softmax weights of half of the
  // entries, and then adds half of the columns. The block calls `meanwhile` while the scores are computed.
  template <typename Meanwhile>
  DEVICE void add_by_groups(const char* entries, int here, int from, const Meanwhile meanwhile) {
    GroupExchange& exchange = *(GroupExchange*)(room + EXCHANGE_START);
    const int group = slice();
    float scores[2][4][4];
    fence_for_wgmma<HELD>(queries);
    start_scores(scores, describe(room + QUERIES_START), describe(entries + group * 32 * 128));
    commit_wgmmas();
    meanwhile();
    wait_for_group<4, 0>(scores[0]);
    pin<4>(scores[1]);

    float own[2][8], most[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int seen = this->seen_by(query(half), here, from) - group * 32 - lane() % 4 * 2;
      most[half] = -infinity();
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float score = scores[0][i / 2][2 * half + i % 2] + scores[1][i / 2][2 * half + i % 2];
        most[half] = fmaxf(most[half], own[half][i] = i / 2 * 8 + i % 2 < seen ? __fmul_rn(score, factor) : -infinity());
      }
      most[half] = across_lanes<fmaxf, 1, 4>(most[half]);
    }
    if (lane() % 4 == 0) exchange.largest[thread() / 4] = {most[0], most[1]};
    __syncthreads();

    const float2 other = exchange.largest[thread() / 4 ^ THREADS / 8];
    unsigned weights[4][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      most[half] = reference(sums.largest[half], fmaxf(most[half], half ? other.y : other.x));
#pragma unroll
      for (int i = 0; i < 8; ++i) own[half][i] = two_to(own[half][i] - Base::shift_for(most[half]));
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) weights[pair / 2][pair % 2 * 2 + half] = take_term<f16>(own[half] + 2 * pair);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      exchange.weights[2 * group + i][thread() % (THREADS / 2)] = {weights[i][0], weights[i][1], weights[i][2], weights[i][3]};
    }
    fade_to(most);
    __syncthreads();

#pragma unroll
    for (int i = 0; i < 4; ++i) load_words<16>((unsigned char*)&exchange.weights[i][thread() % (THREADS / 2)], weights[i]);
    // Nothing may touch the weights while a wgmma reads them. The empty asm statement keeps this use from being moved
    // past the start of one.
    add_to_totals(weights);
    asm volatile("" : "+f"(sums.totals[0]), "+f"(sums.totals[1]));
    pin<2 * VALUE_STEPS>(sums.means);
    fence_for_wgmma<4>(weights);
    start_values(weights, describe(entries + group * (VALUE_STEPS / 4) * BAND_BYTES));
    commit_wgmmas();
    wait_for_group<2 * VALUE_STEPS, 0>(sums.means);
  }
};
