// How the spans of a dot's reduction dimension are added up.
enum class Order {
  // The tensor cores add each span to the sum so far.
  Chained,
  // Each span is summed from zero, and the spans are added in order outside the tensor cores. Those round toward zero,
  // which a long chain of small terms would show.
  BySpans,
};

// A dot whose teams of warps share out the rows. Unless its ORDER is Chained, the order of a sum depends on nothing but
// the formats. It uses wgmma if it goes BY_GROUPS, and otherwise mma.sync.
//
// Rows are RAGGED if most blocks have fewer than they have room for, as those of experts do. The dot then has code for
// more counts of rows, and so multiplies less padding.
//
// With PING_PONG, the two warpgroups reach the barrier at different points of a step, so that one prepares its operands
// while the other multiplies. That barrier then covers the next step's copies, and not those of the current step.
template <int COLUMNS, int DEPTH, int STEP, int STAGES, Order ORDER, bool BY_GROUPS, bool PING_PONG, bool RAGGED, typename Inputs, typename Weights>
struct Dot : Operands<COLUMNS, DEPTH, STEP, Inputs, Weights> {
  using Base = Operands<COLUMNS, DEPTH, STEP, Inputs, Weights>;
  using Base::ROWS, Base::SIXTEENS, Base::SPAN, Base::STEPS, Base::STRIPS, Base::TEAMS, Base::TILE;
  using Span = typename Base::Span;
  static constexpr bool IS_CHAINED = ORDER == Order::Chained;
  // A warp has OCTETS times eight rows. Up to BATCH octets are in the tensor cores at once.
  static constexpr int OCTETS = padded(parts_of(ROWS, 8 * TEAMS), BY_GROUPS ? 8 : 1), BATCH = lesser(OCTETS, 16);
  static constexpr int STAGE_BYTES = padded(Inputs::BYTES + Weights::BYTES, BY_GROUPS ? 1024 : 128);
  // The number of steps that the copies run ahead by.
  static constexpr int LEAD = STAGES - 1 - PING_PONG;
  static_assert(LEAD > PING_PONG && !(IS_CHAINED && Weights::HAS_FACTORS) && OCTETS % BATCH == 0);

  static DEVICE int first_row() { return TEAMS == 1 ? 0 : (BY_GROUPS ? uniform(warp() / STRIPS) : warp() / STRIPS) * 8 * OCTETS; }
  static DEVICE int bands_of(int step) { return parts_of(DEPTH % STEP && STEP > BAND ? min(STEP, DEPTH - step * STEP) : STEP, BAND); }

  // Unlike `__syncthreads`, this barrier may be reached at different instructions.
  static DEVICE void meet() { asm volatile("barrier.sync 0;" ::: "memory"); }

  // Computes the dots, as `multiply` describes. A dot of one tile may store its sums in the room.
  template <int COUNT, bool TALL, int ROOM, typename Each, typename Finish, typename Store>
  static DEVICE void run(int rows, char* room, const Each each, const Finish finish, const Store store) {
    constexpr int TILES = COUNT * parts_of(COLUMNS, TILE);
    static_assert((TALL ? STAGES : lesser(STAGES, TILES * STEPS)) * STAGE_BYTES <= ROOM);
    using Cursor = typename Base::template Cursor<TALL>;
    using Value = decltype(finish(0, 0, 0.0f));
    if (TALL && rows <= 0) return;
    if constexpr (BY_GROUPS) ensure_aligned_for_wgmma(room);
    Cursor ahead;
    const auto dots = located<COUNT>(each);
    // The first tile starts at a negative step, and those early steps only fill the pipeline.
    int step = -LEAD, slot = 0;
#pragma unroll 1
    for (Cursor at; at.nth < COUNT; at.step = STEPS, at.advance(rows), step = 0) {
      const Dot dot = dots(at.nth);
      const int own_rows = min(ROWS, rows - at.row), columns = min(TILE, COLUMNS - at.column);
      float sums[OCTETS][4] = {};
#pragma unroll 1
      for (; step < STEPS; ++step) {
        if (step + PING_PONG >= 0) {
          wait_for_copies<LEAD - 1 - PING_PONG>();
          if constexpr (BY_GROUPS) publish_to_wgmma();
          if constexpr (!PING_PONG) __syncthreads();
        }
        if (ahead.nth < COUNT) {
          dots(ahead.nth).fill(room + slot * STAGE_BYTES, ahead, rows);
          ahead.advance(rows);
        }
        commit_copies();
        slot = slot + 1 < STAGES ? slot + 1 : 0;
        const char* const stage = room + (PING_PONG ? (slot + 1 < STAGES ? slot + 1 : 0) : slot) * STAGE_BYTES;
        if (step >= 0 && first_row() < own_rows) {
          dot.add_spans(sums, stage, own_rows - first_row(), at.column, step);
        } else if (PING_PONG && step >= -1) {
          meet();
        }
      }
      if constexpr (TILES == 1 && !TALL) meet();
      // Loads for several numbers start before any is stored. Those past an edge repeat the last one, as a branch would
      // keep the loads apart.
      const auto finished = LAMBDA(int row, int column, float sum) {
        return finish(at.row + min(row, own_rows - 1), at.column + min(column, columns - 1), sum);
      };
      hand_over(sums, own_rows, finished, LAMBDA(int row, int column, Value value) {
        if (row < own_rows && column < columns) store(at.nth, at.row + row, at.column + column, value);
      });
    }
  }

  // Adds all spans of a step, for this team's `rows`.
  DEVICE void add_spans(float (&sums)[OCTETS][4], const char* stage, int rows, int column, int step) const {
    // With few rows, a second span gives a warp something to do while it waits.
#pragma unroll (BY_GROUPS || OCTETS > 4 ? 1 : 2)
    for (int nth = 0; nth < bands_of(step) * (BAND / SPAN); ++nth) {
      const int band = (unsigned)nth / (BAND / SPAN), d = (unsigned)nth % (BAND / SPAN) * SPAN;
      Span span = this->span_at(stage, column, step, band, d);
      if constexpr (BY_GROUPS && HAS_WGMMA) {
        const bool meets = PING_PONG && nth == 0, goes_first = uniform(warp()) < WARPS / 2;
        const char* const right = stage + (band * ROWS + first_row()) * 128 + 2 * d;
        if (meets && !goes_first) meet();
        add_by_groups<BATCH>(sums, span, right, rows, meets && goes_first);
        if constexpr (OCTETS > BATCH) {
          if (rows > 8 * BATCH) add_by_groups<BATCH>(sums + BATCH, span, right + 8 * BATCH * 128, rows - 8 * BATCH, false);
        }
      } else {
        add_by_warps<0>(sums, span, stage, rows, band, d);
      }
    }
  }

  // Adds one span for the rows from the octet FIRST on. Several octets go together, so that their waits overlap.
  template <int FIRST, int AT_ONCE = 4>
  static DEVICE void add_by_warps(float (&sums)[OCTETS][4], const Span& span, const char* stage, int rows, int band, int d) {
    constexpr int COUNT = lesser(AT_ONCE, OCTETS - FIRST);
    // Beyond 64 rows, a few octets of padding matter less than the registers that more branches take.
    if constexpr (RAGGED && COUNT > 1 && FIRST < 8) {
      if (rows <= 8 * (FIRST + COUNT - 1)) return add_by_warps<FIRST, 1>(sums, span, stage, rows, band, d);
    }
    float fresh[COUNT][4] = {};
#pragma unroll
    for (int j = 0; j < COUNT; ++j) {
      Base::add_octet(IS_CHAINED ? sums[FIRST + j] : fresh[j], span, stage, first_row() + 8 * (FIRST + j), band, d);
    }
#pragma unroll
    for (int j = 0; j < COUNT; ++j) add_fresh(sums[FIRST + j], fresh[j], span);
    // Octets are taken singly only when fewer than four are left, so the fourth needs no code.
    if constexpr (FIRST + COUNT < OCTETS && (AT_ONCE > 1 || FIRST % 4 < 2)) {
      if (rows > 8 * (FIRST + COUNT)) add_by_warps<FIRST + COUNT, AT_ONCE>(sums, span, stage, rows, band, d);
    }
  }

  // Adds one span with the narrowest wgmmas that cover `rows`, of at most COUNT octets. Sums that are added outside the
  // tensor cores come in two groups, and the second is multiplied while the first is added. If `meets` is set, the
  // warpgroup goes to the barrier as soon as the tensor cores are free.
  template <int COUNT>
  static DEVICE void add_by_groups(float (*sums)[4], Span& span, const char* right, int rows, bool meets) {
    constexpr int FEWER = COUNT - (RAGGED ? greater(OCTETS / 8, 2) : 8);
    constexpr int FIRST = IS_CHAINED ? COUNT : lesser(COUNT, 8), SECOND = COUNT - FIRST;
    if constexpr (FEWER > 0) {
      if (rows <= 8 * FEWER) return add_by_groups<FEWER>(sums, span, right, rows, meets);
    }
    float fresh[COUNT][4];
    float (*const to)[4] = IS_CHAINED ? sums : fresh;
    if constexpr (IS_CHAINED) pin<COUNT>(sums);
    fence_for_wgmma<SIXTEENS>(span.left);
    start_group<FIRST, SIXTEENS, IS_CHAINED, Inputs::TERMS, Inputs::PLANE_BYTES>(to, span.left, right);
    if constexpr (SECOND > 0) {
      start_group<SECOND, SIXTEENS, false, Inputs::TERMS, Inputs::PLANE_BYTES>(to + FIRST, span.left, right + 8 * FIRST * 128);
    }
    wait_for_group<FIRST, (SECOND > 0)>(to);
    if (SECOND == 0 && meets) meet();
#pragma unroll
    for (int j = 0; j < COUNT; ++j) {
      if (j == FIRST) wait_for_group<SECOND, 0>(to + FIRST);
      if (j == FIRST && meets) meet();
      add_fresh(sums[j], fresh[j], span);
    }
  }

  static DEVICE void add_fresh(float (&sums)[4], const float (&fresh)[4], const Span& span) {
    if constexpr (!IS_CHAINED) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = fmaf(fresh[i], Weights::HAS_FACTORS ? span.factors[i / 2] : 1.0f, sums[i]);
    }
  }

  // Passes each of a warp's sums through `finished` and then to `keep`, a few octets of the tile's `rows` at a time.
  template <typename Finished, typename Keep>
  static DEVICE void hand_over(const float (&sums)[OCTETS][4], int rows, const Finished finished, const Keep keep) {
    constexpr int AT_ONCE = 4 * lesser(OCTETS, 4);
    const int top = first_row();
    const auto row = LAMBDA(int i) { return top + lane() % 4 * 2 + i / 4 * 8 + i % 2; };
    const auto column = LAMBDA(int i) { return Base::strip() + lane() / 4 + i % 4 / 2 * 8; };
#pragma unroll
    for (int first = 0; first < 4 * OCTETS; first += AT_ONCE) {
      if (top + 2 * first >= rows) break;
      decltype(finished(0, 0, 0.0f)) values[AT_ONCE];
#pragma unroll
      for (int i = first; i < lesser(first + AT_ONCE, 4 * OCTETS); ++i) values[i - first] = finished(row(i), column(i), sums[i / 4][i % 4]);
#pragma unroll
      for (int i = first; i < lesser(first + AT_ONCE, 4 * OCTETS); ++i) keep(row(i), column(i), values[i - first]);
    }
  }
};

