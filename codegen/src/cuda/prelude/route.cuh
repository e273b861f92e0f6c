// Writes the indices of the K largest of LEN values, best first, by one warp. Ties go to the lower index, and NaN
// counts as -inf.
template <int LEN, int K>
DEVICE void top_k(const float* values, int* output) {
  // The keys are integers in the order of the values, and the two zeros have the same key. A value that has been taken
  // gets the key 0.
  constexpr int OWN = parts_of(LEN, WARP);
  unsigned keys[OWN];
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const int index = i * WARP + lane();
    const unsigned bits = __float_as_uint(fmaxf(values[min(index, LEN - 1)], -infinity()));
    keys[i] = index >= LEN ? 0 : bits >> 31 ? -bits : bits | 0x80000000u;
  }
#pragma unroll 1
  for (int rank = 0; rank < K; ++rank) {
    unsigned best = 0, index = LEN;
#pragma unroll
    for (int i = 0; i < OWN; ++i) best = max(best, keys[i]);
    best = __reduce_max_sync(ALL_LANES, best);
#pragma unroll
    for (int i = OWN - 1; i >= 0; --i) index = keys[i] == best ? i * WARP + lane() : index;
    index = __reduce_min_sync(ALL_LANES, index);
#pragma unroll
    for (int i = 0; i < OWN; ++i) keys[i] = i * WARP + lane() == index ? 0 : keys[i];
    if (lane() == 0) output[rank] = index;
  }
}

// The top-k ids that one warp sorts.
template <int GROUPS>
struct Stretch {
  const int* choices;
  int start, end;

  // Calls `visit(slot, group)` for each id in order, by the whole warp. A slot past the end has a group past the last.
  // A single block does the whole sort, so it needs many loads in flight.
  template <typename Visit>
  DEVICE void each(const Visit visit) const {
    constexpr int AT_ONCE = 8;
#pragma unroll 1
    for (int first = start; first < end; first += AT_ONCE * WARP) {
      unsigned groups[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) groups[i] = choices[min(first + i * WARP + lane(), end - 1)];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const int slot = first + i * WARP + lane();
        if (first + i * WARP < end) visit(slot, slot < end ? min(groups[i], GROUPS - 1u) : GROUPS);
      }
    }
  }
};

// Sorts top-k ids by expert, stably, by the whole block. Writes GROUPS + 1 starts, then the permutation interleaved
// with its inverse. Each warp takes a stretch of the ids. `room` has a count for each group of each warp, and WARPS
// more.
template <int GROUPS>
DEVICE void sort_groups(const int* choices, int slots, int* output, int* room) {
  int* const permutation = output + GROUPS + 1;
  int* const own = room + warp() * GROUPS;
  const int stretch = padded(parts_of(slots, WARPS), WARP), end = min(slots, (warp() + 1) * stretch);
  const Stretch<GROUPS> slots_of_warp{choices, warp() * stretch, end};
  for (int group = lane(); group < GROUPS; group += WARP) own[group] = 0;
  __syncwarp();
  slots_of_warp.each(LAMBDA(int slot, int group) {
    if (slot < end) atomicAdd(own + group, 1);
  });
  __syncthreads();

  // Each count becomes the place of the first id that it counted.
#pragma unroll 1
  for (int first = 0, before = 0; first < GROUPS; first += THREADS) {
    const int group = first + thread();
    int counts[WARPS], size = 0, total;
#pragma unroll
    for (int w = 0; w < WARPS; ++w) size += counts[w] = group < GROUPS ? room[w * GROUPS + group] : 0;
    int place = before + sum_before(size, room + WARPS * GROUPS, total);
    if (group < GROUPS) {
      output[group] = place;
#pragma unroll
      for (int w = 0; w < WARPS; place += counts[w++]) room[w * GROUPS + group] = place;
    }
    before += total;
  }
  if (thread() == 0) output[GROUPS] = slots;
  __syncthreads();

  slots_of_warp.each(LAMBDA(int slot, int group) {
    const unsigned peers = __match_any_sync(ALL_LANES, group);
    const int place = slot < end ? own[group] + __popc(peers & ((1u << lane()) - 1)) : 0;
    __syncwarp();
    if (slot < end) {
      permutation[2 * place] = slot;
      permutation[2 * slot + 1] = place;
      if (peers >> lane() == 1) own[group] = place + 1;
    }
    __syncwarp();
  });
}
