// How the spans of a dot's reduction dimension are added up.
enum class Order {
  // The tensor cores add each span to the sum so far.
  Chained,
  // Each span is summed from zero, and the spans are added in order outside the tensor cores. Those round toward zero,
  // which a long chain of small terms would show.
  BySpans,
  // The same sums in the same order, but warps take turns at the spans (split-K) and leave them in shared memory.
  Split,
};

// The epilogue that leaves a sum as it is.
struct Unchanged {
  DEVICE float operator()(int, int, float sum) const { return sum; }
};

// output[r, c] = sum of input[r, d] * weights[c, d], by the whole block, on tensor cores.
//
// The operands come through shared memory a STEP of the reduction dimension at a time, with up to STAGES - 1 more steps
// on their way. The weights are the left matrix, so that encoded ones are decoded once and few rows waste little. A warp
// has a strip of 16 columns. Where there are few strips, several teams of warps share out the spans or else the rows.
// Unless it is Chained, the order of a sum depends on nothing but the formats.
//
// Rows are RAGGED if most blocks have fewer than they have room for, as those of experts do. The dot then has code for
// more counts of rows, and so multiplies less padding.
//
// In PING_PONG, the two warpgroups meet at different points of a step, so that one prepares its operands while the
// other multiplies. They then meet for the next step's copies, and not for their own.
template <int COLUMNS, int DEPTH, int STEP, int STAGES, Order ORDER, bool BY_GROUPS, bool PING_PONG, bool RAGGED, typename Inputs, typename Weights>
struct Dot {
  static constexpr bool IS_SPLIT = ORDER == Order::Split, IS_CHAINED = ORDER == Order::Chained;
  static constexpr int ROWS = Inputs::LINES, TILE = Weights::LINES, SPAN = Weights::SPAN, SIXTEENS = SPAN / 16;
  static constexpr int STRIPS = TILE <= 16 ? 1 : TILE <= 32 ? 2 : TILE <= 64 ? 4 : 8, TEAMS = WARPS / STRIPS;
  // A warp has so many times eight rows.
  static constexpr int OCTETS = padded(parts_of(ROWS, IS_SPLIT ? 8 : 8 * TEAMS), BY_GROUPS ? 8 : 1);
  static constexpr int STEPS = parts_of(DEPTH, STEP), STAGE_BYTES = padded(Inputs::BYTES + Weights::BYTES, BY_GROUPS ? 1024 : 128);
  // The sums of one span, followed by a row of their factors. One step's are written while the last one's are added.
  static constexpr int PARTIAL_STRIDE = TILE + 4, PARTIAL = (ROWS + Weights::HAS_FACTORS) * PARTIAL_STRIDE;
  static constexpr int PARTIAL_BYTES = IS_SPLIT ? 4 * lesser(STEPS, 2) * STEP / SPAN * PARTIAL : 0;
  static constexpr int TOTALS = parts_of(ROWS * TILE, THREADS);
  // The steps that copies are ahead by.
  static constexpr int LEAD = STAGES - 1 - PING_PONG;
  static_assert(LEAD > PING_PONG && !(IS_CHAINED && Weights::HAS_FACTORS));

  Inputs inputs;
  Weights weights;

  // A warp's part of the weights for one span, and what the sums of a lane's two columns have to be multiplied by.
  struct Span {
    unsigned left[Weights::TERMS * SIXTEENS][4];
    float factors[2] = {1.0f, 1.0f};
  };

  // A step of a tile of one of the dots.
  template <bool TALL>
  struct Cursor {
    int nth = 0, row = 0, column = 0, step = 0;

    DEVICE void advance(int rows) {
      if (++step < STEPS) return;
      step = 0;
      if (COLUMNS > TILE && (column += TILE) < COLUMNS) return;
      column = 0;
      if (TALL && (row += ROWS) < rows) return;
      row = 0;
      ++nth;
    }
  };

  static DEVICE int strip() { return warp() % STRIPS * 16; }
  static DEVICE int team() { return TEAMS == 1 ? 0 : BY_GROUPS ? uniform(warp() / STRIPS) : warp() / STRIPS; }
  static DEVICE int first_row() { return IS_SPLIT ? 0 : team() * 8 * OCTETS; }
  static DEVICE int depth_of(int step) { return DEPTH % STEP ? min(STEP, DEPTH - step * STEP) : lesser(STEP, DEPTH); }

  // Unlike `__syncthreads`, this barrier may be reached at different instructions.
  static DEVICE void meet() { asm volatile("barrier.sync 0;" ::: "memory"); }

  // See `multiply`.
  template <int COUNT, bool TALL, int ROOM, typename Each, typename Finish, typename Store>
  static DEVICE void run(int rows, char* room, const Each each, const Finish finish, const Store store) {
    static_assert((TALL ? STAGES : lesser(STAGES, COUNT * parts_of(COLUMNS, TILE) * STEPS)) * STAGE_BYTES + PARTIAL_BYTES <= ROOM);
    const auto partial = LAMBDA(int step) { return (float*)(room + ROOM - PARTIAL_BYTES) + step % 2 * (STEP / SPAN * PARTIAL); };
    using Value = decltype(finish(0, 0, 0.0f));
    if (TALL && rows <= 0) return;
    Cursor<TALL> ahead;
    // The first tile has steps before its first, in which the pipeline fills.
    int step = -LEAD, slot = 0;
#pragma unroll 1
    for (Cursor<TALL> at; at.nth < COUNT; at.step = STEPS, at.advance(rows), step = 0) {
      const Dot dot = each(at.nth);
      const int own_rows = min(ROWS, rows - at.row), columns = min(TILE, COLUMNS - at.column);
      float sums[OCTETS][4] = {}, totals[TOTALS] = {};
#pragma unroll 1
      for (; step < STEPS; ++step) {
        if (step + PING_PONG >= 0) {
          wait_for_copies<LEAD - 1 - PING_PONG>();
          if constexpr (BY_GROUPS) publish_to_wgmma();
          if constexpr (!PING_PONG) __syncthreads();
        }
        if (ahead.nth < COUNT) {
          const Dot next = each(ahead.nth);
          next.weights.fill(room + slot * STAGE_BYTES + Inputs::BYTES, ahead.column, COLUMNS, ahead.step * STEP);
          next.inputs.fill(room + slot * STAGE_BYTES, ahead.row, rows, ahead.step * STEP);
          ahead.advance(rows);
        }
        commit_copies();
        slot = slot + 1 < STAGES ? slot + 1 : 0;
        const char* const stage = room + (PING_PONG ? (slot + 1 < STAGES ? slot + 1 : 0) : slot) * STAGE_BYTES;
        if constexpr (IS_SPLIT) {
          if (step >= 0) dot.leave_spans(partial(step), stage, own_rows, at.column, step);
          if (step > 0) add_partials(totals, partial(step - 1), own_rows, STEP / SPAN);
        } else if (step >= 0 && first_row() < own_rows) {
          dot.add_spans(sums, stage, own_rows - first_row(), at.column, step);
        } else if (PING_PONG && step >= -1) {
          meet();
        }
      }
      // Loads for several numbers start before any is stored. Those past an edge repeat the last one, as a branch would
      // keep the loads apart.
      const auto finished = LAMBDA(int row, int column, float sum) {
        return finish(at.row + min(row, own_rows - 1), at.column + min(column, columns - 1), sum);
      };
      const auto keep = LAMBDA(int row, int column, Value value) {
        if (row < own_rows && column < columns) store(at.nth, at.row + row, at.column + column, value);
      };
      if constexpr (IS_SPLIT) {
        __syncthreads();
        add_partials(totals, partial(STEPS - 1), own_rows, parts_of(DEPTH - (STEPS - 1) * STEP, SPAN));
        Value values[TOTALS];
#pragma unroll
        for (int i = 0; i < TOTALS; ++i) values[i] = finished((i * THREADS + thread()) / TILE, (i * THREADS + thread()) % TILE, totals[i]);
#pragma unroll
        for (int i = 0; i < TOTALS; ++i) keep((i * THREADS + thread()) / TILE, (i * THREADS + thread()) % TILE, values[i]);
      } else {
        hand_over(sums, own_rows, finished, keep);
      }
    }
  }

  DEVICE Span span_at(const char* stage, int column, int step, int d) const {
    Span span;
#pragma unroll
    for (int i = 0; i < SIXTEENS; i += 2) {
      weights.left(stage + Inputs::BYTES, column, step * STEP, strip(), d + 16 * i, span.left + i, SIXTEENS, span.factors);
    }
    return span;
  }

  // Leaves the sums of this team's spans of a step in `partial`.
  DEVICE void leave_spans(float* partial, const char* stage, int rows, int column, int step) const {
#pragma unroll 1
    for (int d = team() * SPAN; d < depth_of(step); d += TEAMS * SPAN) {
      const Span span = span_at(stage, column, step, d);
      float fresh[OCTETS][4] = {};
#pragma unroll
      for (int j = 0; j < OCTETS; ++j) add_octet(fresh[j], span, stage, 8 * j, d);
      float* const own = partial + d / SPAN * PARTIAL;
      hand_over(fresh, rows, Unchanged{}, LAMBDA(int row, int column, float sum) {
        if (row < rows && column < TILE) own[row * PARTIAL_STRIDE + column] = sum;
      });
      if constexpr (Weights::HAS_FACTORS) {
        const int half = lane() % 4, line = strip() + lane() / 4 + 8 * half;
        if (half < 2 && line < TILE) own[ROWS * PARTIAL_STRIDE + line] = half ? span.factors[1] : span.factors[0];
      }
    }
  }

  static DEVICE void add_partials(float (&totals)[TOTALS], const float* partial, int rows, int spans) {
#pragma unroll
    for (int i = 0; i < TOTALS; ++i) {
      const int e = i * THREADS + thread();
      if (e / TILE >= rows) break;
#pragma unroll 8
      for (int nth = 0; nth < spans; ++nth) {
        const float* const own = partial + nth * PARTIAL + e % TILE;
        totals[i] = fmaf(own[e / TILE * PARTIAL_STRIDE], Weights::HAS_FACTORS ? own[ROWS * PARTIAL_STRIDE] : 1.0f, totals[i]);
      }
    }
  }

  // Adds all spans of a step, for this team's `rows`.
  DEVICE void add_spans(float (&sums)[OCTETS][4], const char* stage, int rows, int column, int step) const {
#pragma unroll 1
    for (int d = 0; d < depth_of(step); d += SPAN) {
      Span span = span_at(stage, column, step, d);
      if constexpr (BY_GROUPS && HAS_WGMMA) {
        ensure_aligned_for_wgmma(stage);
        const bool meets = PING_PONG && d == 0, goes_first = uniform(warp()) < WARPS / 2;
        if (meets && !goes_first) meet();
        add_by_groups<OCTETS>(sums, span, stage + Inputs::place(first_row(), d / 8), rows, meets && goes_first);
      } else {
        add_by_warps<0>(sums, span, stage, rows, d);
      }
    }
  }

  // Adds one span for the rows from the octet FIRST on. Several octets go together, so that their waits overlap.
  template <int FIRST, int AT_ONCE = 4>
  static DEVICE void add_by_warps(float (&sums)[OCTETS][4], const Span& span, const char* stage, int rows, int d) {
    constexpr int COUNT = lesser(AT_ONCE, OCTETS - FIRST);
    // Beyond 64 rows, a few octets of padding matter less than the registers that more branches take.
    if constexpr (RAGGED && COUNT > 1 && FIRST < 8) {
      if (rows <= 8 * (FIRST + COUNT - 1)) return add_by_warps<FIRST, 1>(sums, span, stage, rows, d);
    }
    float fresh[COUNT][4] = {};
#pragma unroll
    for (int j = 0; j < COUNT; ++j) {
      add_octet(IS_CHAINED ? sums[FIRST + j] : fresh[j], span, stage, first_row() + 8 * (FIRST + j), d);
    }
#pragma unroll
    for (int j = 0; j < COUNT; ++j) add_fresh(sums[FIRST + j], fresh[j], span);
    // Single octets are only ever the first three of four.
    if constexpr (FIRST + COUNT < OCTETS && (AT_ONCE > 1 || FIRST % 4 < 2)) {
      if (rows > 8 * (FIRST + COUNT)) add_by_warps<FIRST + COUNT, AT_ONCE>(sums, span, stage, rows, d);
    }
  }

  // Adds one span with the narrowest wgmmas that cover `rows`, of at most COUNT octets. Sums that are added outside the
  // tensor cores come in two groups, and the second is multiplied while the first is added. If it `meets` the other
  // warpgroup, it does so as soon as the tensor cores are free.
  template <int COUNT>
  static DEVICE void add_by_groups(float (&sums)[OCTETS][4], Span& span, const char* right, int rows, bool meets) {
    constexpr int FEWER = COUNT - (RAGGED ? 2 : 8), FIRST = IS_CHAINED ? COUNT : lesser(COUNT, 8), SECOND = COUNT - FIRST;
    if constexpr (FEWER > 0) {
      if (rows <= 8 * FEWER) return add_by_groups<FEWER>(sums, span, right, rows, meets);
    }
    float fresh[COUNT][4];
    float (*const to)[4] = IS_CHAINED ? sums : fresh;
    if constexpr (IS_CHAINED) pin<COUNT>(sums);
    fence_for_wgmma<SIXTEENS>(span.left);
    start_group<FIRST, SIXTEENS, IS_CHAINED>(to, span.left, right);
    if constexpr (SECOND > 0) start_group<SECOND, SIXTEENS, false>(to + FIRST, span.left, right + 8 * FIRST * 128);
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
      for (int i = 0; i < 4; ++i) sums[i] = fmaf(fresh[i], span.factors[i / 2], sums[i]);
    }
  }

  // Adds one span's products for eight input rows. The smallest terms come first.
  static DEVICE void add_octet(float (&sums)[4], const Span& span, const char* stage, int row, int d) {
#pragma unroll
    for (int input_term = Inputs::TERMS - 1; input_term >= 0; --input_term) {
#pragma unroll
      for (int i = 0; i < SIXTEENS; i += 2) {
        unsigned right[4];
        Inputs::right(stage, input_term, row, d + 16 * i, right);
#pragma unroll
        for (int term = lesser(Weights::TERMS, MOST_TERMS - input_term) - 1; term >= 0; --term) {
          mma_bf16(sums, span.left[term * SIXTEENS + i], right[0], right[1]);
          mma_bf16(sums, span.left[term * SIXTEENS + i + 1], right[2], right[3]);
        }
      }
    }
  }

  // Has `keep` take what `finished` makes of each of a warp's sums, a few octets of the tile's `rows` at a time.
  template <typename Finished, typename Keep>
  static DEVICE void hand_over(const float (&sums)[OCTETS][4], int rows, const Finished finished, const Keep keep) {
    constexpr int AT_ONCE = 4 * lesser(OCTETS, 4);
    const int top = first_row();
    const auto row = LAMBDA(int i) { return top + lane() % 4 * 2 + i / 4 * 8 + i % 2; };
    const auto column = LAMBDA(int i) { return strip() + lane() / 4 + i % 4 / 2 * 8; };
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

// Computes the COUNT dots that `each` gives by their numbers, as one pipeline: the copies for a tile start while the
// tile before it is multiplied. If they are TALL, they may have more rows than a tile. Each sum goes through
// `finish(row, column, sum)`, and then to `store(dot, row, column, value)`. The block must synchronise after this.
template <int COUNT, bool TALL, int ROOM, typename Each, typename Finish, typename Store>
DEVICE void multiply(int rows, char* room, const Each each, const Finish finish, const Store store) {
  decltype(each(0))::template run<COUNT, TALL, ROOM>(rows, room, each, finish, store);
}

