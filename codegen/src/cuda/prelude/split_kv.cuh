// Split-KV attention whose bits do not depend on how many blocks take part.
//
// The entries of a set are cut into runs, which are dealt out to PARTS parts. Each part has a softmax of its own, and
// those are joined in order. A block that is alone joins each part as it ends: in registers, or through its scratch
// memory if there are too few. The members of a split group deal the parts out and save their sums. The last to finish
// joins them all, unless there are so many that the members share the joining by columns.

// Iterates over the tiles of every STEPth part from `start` on, one part after another. A run has RUN tiles, and the
// tile -1 stands for none.
template <int TILE, int RUN, int PARTS, int STEP>
struct Walk {
  int entries, start;

  static DEVICE int parts(int entries) { return min(PARTS, parts_of(entries, RUN * TILE)); }
  static DEVICE int part_of(unsigned tile) { return tile / RUN % PARTS; }

  DEVICE int first_of(int part) const { return part < parts(entries) ? part * RUN : -1; }
  DEVICE int first() const { return first_of(start); }

  DEVICE int after(int tile) const {
    if (tile < 0) return -1;
    const int next = tile + 1 + (tile % RUN == RUN - 1 ? (PARTS - 1) * RUN : 0);
    return next * TILE < entries ? next : first_of(part_of(tile) + STEP);
  }

  // Calls `step` with three tiles of the pipeline: one to multiply, the next to copy, and the one after that to look
  // up, since finding its address takes loads too. Calls `end_part` with the number of each part that is complete.
  template <typename Step, typename EndPart>
  DEVICE void each(const Step step, const EndPart end_part) const {
    int tile = -1, next = -1, last = first();
#pragma unroll 1
    while (max(tile, last) >= 0) {
      // A part ends outside the loop over its tiles, which saves the assembler registers.
      int ended = -1;
#pragma unroll 1
      for (; ended < 0; tile = next, next = last, last = after(last)) {
        step(tile, next, last);
        if (tile >= 0 && (next < 0 || part_of(next) != part_of(tile))) ended = part_of(tile);
      }
      end_part(ended);
    }
    __syncthreads();
  }
};

// Up to this many parts, one block joins them faster than several blocks could agree to share the work.
constexpr int MOST_PARTS_FOR_ONE = 8;

// Computes one attention, and returns whether this block has the result. IS_COMMON says that the output lies in the
// same place for all members of the split group.
template <typename State, int HEADS, int RUN, int PARTS, bool WITH_LOG_SUM, bool IS_COMMON, typename SplitGroup, typename Sink, typename... Sets>
DEVICE bool attend(const SplitGroup group, float4* saved, char* room, const ByHead<const float> queries, int rows, int position,
                   float scale, const Sink sink, const ByHead<float> output, const Sets... sets) {
  using Sums = typename State::Sums;
  constexpr int SIZE = SplitGroup::SIZE, SLOT = Sums::SAVED * THREADS, SLOTS = parts_of(sizeof...(Sets) * PARTS, SIZE);
  constexpr bool JOINS_ALONE = SIZE == 1 && PARTS > 1;
  using Tiles = Walk<State::TILE, RUN, PARTS, SIZE>;
  const int parts = (Tiles::parts(sets.count) + ...), members = SIZE == 1 ? 1 : max(1, min(SIZE, parts));
  if (group.member >= members) return false;
  const int own_query = State::own_query(), count = rows * HEADS;
  const auto slot_of = LAMBDA(int pass, int part) { return saved + (pass * SLOTS + part / SIZE) * SLOT + thread(); };
  const auto state_for = LAMBDA(int pass) {
    return State{{pass * State::QUERIES + own_query, count, position, room, scale * State::LOG2_E}};
  };
#pragma unroll 1
  for (int pass = 0; pass * State::QUERIES < count; ++pass) {
    State state = state_for(pass);
    Sums joined;
    // The number of parts in the earlier sets.
    int before = 0;
    const auto end_part = LAMBDA(int part) {
      if constexpr (JOINS_ALONE && !State::JOINS_IN_REGISTERS) {
        if (before + part > 0) state.sums.join(LAMBDA(int nth) { return slot_of(0, 0)[nth * THREADS]; }, state.sums);
        if (before + part + 1 == parts) return;
        state.sums.save(slot_of(0, 0));
      } else if constexpr (JOINS_ALONE) {
        joined.join(joined, state.sums);
      }
      if (members > 1 && state.first < count) state.sums.save(slot_of(pass, before + part));
      if (JOINS_ALONE || members > 1) state.sums = Sums{};
    };
    state.begin(queries);
    ((state.add(sets, Tiles{sets.count, (group.member - before) & (SIZE - 1)}, end_part), before += Tiles::parts(sets.count)), ...);
    if constexpr (JOINS_ALONE && State::JOINS_IN_REGISTERS) state.sums = joined;
    if (members == 1) state.template finish<WITH_LOG_SUM>(state.sums, 0, output, sink);
  }
  if constexpr (SIZE > 1) {
    if (members == 1) return true;
    if (IS_COMMON && parts > MOST_PARTS_FOR_ONE) {
      constexpr int OCTETS = Sums::SAVED - 1;
      return group.share(members, parts_of(count, State::QUERIES) * OCTETS, (int*)room, LAMBDA(int piece) {
        const int pass = piece / OCTETS, octet = piece % OCTETS;
        if (pass * State::QUERIES + own_query >= count) return;
        SoftmaxSums<1> sums;
#pragma unroll 8
        for (int part = 0; part < parts; ++part) {
          sums.join(sums, LAMBDA(int nth) { return group.read(slot_of(pass, part) + (nth ? OCTETS : octet) * THREADS, part % SIZE); });
        }
        state_for(pass).template finish<WITH_LOG_SUM>(sums, octet, output, sink);
      });
    }
    if (!group.is_last_of(members)) return false;
#pragma unroll 1
    for (int pass = 0; pass * State::QUERIES + own_query < count; ++pass) {
      State state = state_for(pass);
      // The loads of several parts are in flight, as far as there are registers for them.
#pragma unroll (Sums::SAVED < 12 ? 4 : Sums::SAVED < 24 ? 2 : 1)
      for (int part = 0; part < parts; ++part) {
        state.sums.join(state.sums, LAMBDA(int nth) { return group.read(slot_of(pass, part) + nth * THREADS, part % SIZE); });
      }
      state.template finish<WITH_LOG_SUM>(state.sums, 0, output, sink);
    }
  }
  return true;
}
