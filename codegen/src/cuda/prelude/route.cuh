// The indices of the K largest of LEN values, best first, by one warp. Ties go to the lower index, and NaN counts as
// -inf.
template <int LEN, int K>
DEVICE void top_k(const float* values, int* output) {
  const auto precedes = [](float a, int a_index, float b, int b_index) {
    return a > b || (a == b && a_index < b_index);
  };
  float last = infinity();
  int last_index = -1;
#pragma unroll 1
  for (int rank = 0; rank < K; ++rank) {
    float best = -infinity();
    int best_index = LEN;
    for (int index = lane(); index < LEN; index += WARP) {
      const float value = fmaxf(values[index], -infinity());
      if (precedes(last, last_index, value, index) && precedes(value, index, best, best_index)) {
        best = value;
        best_index = index;
      }
    }
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
      const float other = __shfl_xor_sync(ALL_LANES, best, distance);
      const int other_index = __shfl_xor_sync(ALL_LANES, best_index, distance);
      if (precedes(other, other_index, best, best_index)) {
        best = other;
        best_index = other_index;
      }
    }
    if (lane() == 0) output[rank] = best_index;
    last = best;
    last_index = best_index;
  }
}

// Sorts choices by group, stably, by the whole block. Writes GROUPS + 1 starts, then the permutation interleaved with
// its inverse. A warp does a group: the choices of lower groups give its start, so no warp waits for another.
template <int GROUPS>
DEVICE void sort_groups(const int* choices, int slots, int* output) {
  int* const permutation = output + GROUPS + 1;
  const auto group_of = [&](int slot) {
    return slot < slots ? (int)min((unsigned)choices[slot], GROUPS - 1u) : GROUPS;
  };
  for (int group = warp(); group <= GROUPS; group += WARPS) {
    int next = 0;
    for (int first = 0; first < slots; first += WARP) {
      next += __popc(__ballot_sync(ALL_LANES, group_of(first + lane()) < group));
    }
    if (lane() == 0) output[group] = next;
    if (group == GROUPS) break;
    for (int first = 0; first < slots; first += WARP) {
      const int slot = first + lane();
      const bool is_member = group_of(slot) == group;
      const unsigned members = __ballot_sync(ALL_LANES, is_member);
      if (is_member) {
        const int place = next + __popc(members & ((1u << lane()) - 1));
        permutation[2 * place] = slot;
        permutation[2 * slot + 1] = place;
      }
      next += __popc(members);
    }
  }
}

