// The indexer's selection on tensor cores, by the whole block. An entry's score is the sum over heads of weights[h] *
// max(0, queries[h] . key).
//
// A turn scores about a thousand entries. Each warp copies 16 at a time as they are stored, AHEAD of their use, and
// decodes them in registers to TERMS of bf16. A lane takes eight adjacent numbers of both operands, which reorders only
// the sum.
template <typename Format, int BYTES, int TERMS, bool WIDE, int HEADS, int WIDTH, int AHEAD, int ROOM>
struct Scorer {
  static constexpr int MOST = 1024, GROUP = 16, OCTETS = parts_of(HEADS, 8), CHUNKS = padded(WIDTH, 64) / 8;
  static constexpr int PLANE_BYTES = 8 * OCTETS * CHUNKS * 16, STRIDE = (parts_of(BYTES, 16) | 1) * 16;
  static_assert(4 * MOST + MOST_TERMS * PLANE_BYTES + WARPS * AHEAD * GROUP * STRIDE <= ROOM);

  char* room;
  float weights[OCTETS][2];
  // Whether any query needs more than one bf16 term. Queries that were rounded to an encoded format need only one,
  // which saves the products with the others.
  bool has_more_terms;

  DEVICE float* scores() const { return (float*)room; }

  DEVICE uint4& queries(int term, unsigned head, unsigned chunk) const {
    return *(uint4*)(room + 4 * MOST + term * PLANE_BYTES + (head * CHUNKS + (chunk ^ head % 2 * 4)) * 16);
  }

  DEVICE char* keys(unsigned group) const {
    return room + 4 * MOST + MOST_TERMS * PLANE_BYTES + (warp() * AHEAD + group % AHEAD) * GROUP * STRIDE;
  }

  DEVICE void begin(const Plain<float> from, const float* head_weights) {
    bool is_inexact = false;
#pragma unroll 1
    for (int e = thread(); e < 8 * OCTETS * CHUNKS; e += THREADS) {
      float numbers[8];
      read_eight<false>(from, e / CHUNKS, e % CHUNKS * 8, e / CHUNKS < HEADS ? WIDTH : 0, numbers);
#pragma unroll
      for (int term = 0; term < MOST_TERMS; ++term) {
        const uint4 words = queries(term, e / CHUNKS, e % CHUNKS) = take_terms<bf16>(numbers);
        is_inexact |= term == 1 && (words.x | words.y | words.z | words.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; ++i) {
      const int head = i / 2 * 8 + lane() % 4 * 2 + i % 2;
      weights[i / 2][i % 2] = head < HEADS ? head_weights[head] : 0.0f;
    }
    has_more_terms = __syncthreads_or(is_inexact);
  }

  // Writes `count` scores to shared memory, and synchronises the block.
  template <typename KeyAt>
  DEVICE void score(int count, const KeyAt key_at) const {
    const int groups = parts_of(count - warp() * GROUP, WARPS * GROUP);
#pragma unroll 1
    for (int group = 1 - AHEAD; group < groups; ++group) {
      if (const int next = group + AHEAD - 1; next < groups) {
        const int first = (next * WARPS + warp()) * GROUP;
        const char* const key = key_at(min(first + lane() % GROUP, count - 1));
        gather_async<GROUP, BYTES, BYTES, BYTES % 16 ? 4 : 16>(keys(next), STRIDE, key, count - first);
      }
      commit_copies();
      wait_for_copies<AHEAD - 1>();
      __syncwarp();
      if (group >= 0) score_group(keys(group), scores() + (group * WARPS + warp()) * GROUP);
      __syncwarp();
    }
    __syncthreads();
  }

  DEVICE void score_group(const char* keys, float* to) const {
    float products[OCTETS][4] = {};
#pragma unroll 1
    for (int chunk = lane() % 4; chunk < padded(WIDTH, 32) / 8; chunk += 4) {
      unsigned left[TERMS][2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float numbers[8];
        read_eight<WIDE>(Format::entry(keys + (8 * half + lane() / 4) * STRIDE), 0, 8 * chunk, WIDTH, numbers);
#pragma unroll
        for (int i = 0; i < 4 * TERMS; ++i) left[i / 4][i % 4 / 2][i % 2 * 2 + half] = take_term<bf16>(numbers + i % 4 * 2);
      }
#pragma unroll
      for (int query_term = MOST_TERMS - 1; query_term >= 0; --query_term) {
        if (query_term > 0 && !has_more_terms) continue;
#pragma unroll
        for (int j = 0; j < OCTETS; ++j) {
          const uint4 right = queries(query_term, 8 * j + lane() / 4, chunk);
#pragma unroll
          for (int term = lesser(TERMS, MOST_TERMS - query_term) - 1; term >= 0; --term) {
            mma_bf16(products[j], left[term][0], right.x, right.y);
            mma_bf16(products[j], left[term][1], right.z, right.w);
          }
        }
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float total = 0.0f;
#pragma unroll
      for (int i = 0; i < 2 * OCTETS; ++i) total = fmaf(maximum(products[i / 2][2 * half + i % 2], 0.0f), weights[i / 2][i % 2], total);
      total = across_lanes<sum, 1, 4>(total);
      if (lane() % 4 == 0) to[8 * half + lane() / 4] = total;
    }
  }
};

// Writes the ids of the best K of the `seen` entries, and then those of the best PICKS among their older blocks of SIZE
// entries. If LISTED is not negative, the search covers only the newest block and up to LISTED older ones, which
// `listed` names. The members of a split group each search a stretch, and the last to finish searches what they kept.
// Returns whether this thread block has the result.
template <typename Scorer, int K, int PICKS, int LISTED, int SIZE, typename SplitGroup, typename Entries, typename Blocks, typename KeyAt>
DEVICE bool search(const SplitGroup group, uint2* saved, char* room, Entries best, Blocks best_blocks, const Plain<float> queries,
                   const float* weights, int seen, const int* listed, int* output, const KeyAt key_at) {
  constexpr int TURN = Scorer::MOST / SIZE * SIZE;
  const int existing = max(seen - 1, 0) / SIZE, older = LISTED < 0 ? existing : min(existing, LISTED);
  const int total = seen - (existing - older) * SIZE, turns = parts_of(total, TURN), members = max(1, min(SplitGroup::SIZE, turns));
  if (group.member >= members) return false;
  const auto id_of = LAMBDA(int nth) {
    if (LISTED <= 0 || nth >= older * SIZE) return nth + (existing - older) * SIZE;
    return (int)min((unsigned)listed[nth / SIZE], existing - 1u) * SIZE + nth % SIZE;
  };

  Scorer scorer{room};
  scorer.begin(queries, weights);
#pragma unroll 1
  for (int turn = turns * group.member / members; turn < turns * (group.member + 1) / members; ++turn) {
    const int first = turn * TURN, count = min(TURN, total - first);
    scorer.score(count, LAMBDA(int nth) { return key_at(id_of(first + nth)); });
    best.take(count, LAMBDA(int nth) { return make_uint2(best.rank_of(scorer.scores()[nth]), id_of(first + nth)); });
    if constexpr (PICKS > 0) {
      best_blocks.take(min(TURN / SIZE, older - first / SIZE), LAMBDA(int block) {
        float most = -infinity();
        for (int i = 0; i < SIZE; ++i) most = fmaxf(most, scorer.scores()[block * SIZE + i]);
        return make_uint2(best.rank_of(most), id_of(first + block * SIZE) / SIZE);
      });
    }
  }
  if (members > 1) {
    best.save(saved);
    if constexpr (PICKS > 0) best_blocks.save(saved + K);
    if (!group.is_last_of(members)) return false;
    best.join(group, members, saved);
    if constexpr (PICKS > 0) best_blocks.join(group, members, saved + K);
  }
  best.finish(output);
  if constexpr (PICKS > 0) best_blocks.finish(output + K);
  return true;
}
