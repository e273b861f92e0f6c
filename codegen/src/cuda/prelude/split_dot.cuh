// A dot of few rows and columns, whose teams share out the reduction dimension (split-K). It gives the same bits as a
// `Dot` that goes by spans: teams leave the sums of their spans in shared memory, and a thread for each result adds
// them in order during the next step.
//
// A multiprocessor has only a few warps of such a dot, so the waits between instructions set its speed. A team
// therefore takes OWN bands of a step at once, in straight code.
template <int COLUMNS, int DEPTH, int STEP, int STAGES, int OWN, typename Inputs, typename Weights>
struct SplitDot : Operands<COLUMNS, DEPTH, STEP, Inputs, Weights> {
  using Base = Operands<COLUMNS, DEPTH, STEP, Inputs, Weights>;
  using Base::ROWS, Base::SPAN, Base::STEPS, Base::STRIPS, Base::TILE;
  static constexpr int STAGE_BYTES = padded(Inputs::BYTES + Weights::BYTES, 128), OCTETS = parts_of(ROWS, 8);
  static constexpr int SPANS = STEP / SPAN, OWN_SPANS = OWN * BAND / SPAN, TOTALS = parts_of(ROWS * TILE, THREADS);
  // The sums of a result's spans are adjacent, and move WIDTH at a time. A last row has their factors. The strides keep
  // lanes in different banks.
  static constexpr int WIDTH = OWN_SPANS % 4 == 0 ? 4 : OWN_SPANS % 2 == 0 ? 2 : 1;
  static constexpr int COLUMN_STRIDE = SPANS / WIDTH | 1, ROW_STRIDE = (TILE + 4 / WIDTH) * COLUMN_STRIDE;
  struct alignas(4 * WIDTH) Sums { float of[WIDTH]; };
  static constexpr int PARTIAL = (ROWS + Weights::HAS_FACTORS) * ROW_STRIDE;
  static_assert(STEP % (OWN * BAND) == 0 && STEP <= Base::TEAMS * OWN * BAND && STAGES > 1);

  // The result that a thread adds up. The first go to the last warp, whose team is the likeliest to be idle.
  static DEVICE int result(int nth) { return nth * THREADS + (threadIdx.x + WARP) % THREADS; }

  // Computes the dots, as `multiply` describes.
  template <int COUNT, bool TALL, int ROOM, typename Each, typename Finish, typename Store>
  static DEVICE void run(int rows, char* room, const Each each, const Finish finish, const Store store) {
    constexpr int SLOTS = TALL ? STAGES : lesser(STAGES, COUNT * parts_of(COLUMNS, TILE) * STEPS);
    static_assert(SLOTS * STAGE_BYTES + lesser(SLOTS, 2) * PARTIAL * sizeof(Sums) <= ROOM);
    Sums* const partials = (Sums*)(room + SLOTS * STAGE_BYTES);
    if (TALL && rows <= 0) return;
    typename Base::template Cursor<TALL> ahead, at, behind;
    const auto dots = located<COUNT>(each);
    float totals[TOTALS] = {};
#pragma unroll 1
    for (int turn = 1 - STAGES, slot = 0; behind.nth < COUNT; ++turn) {
      if (turn >= 0) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
      }
      if (ahead.nth < COUNT) {
        dots(ahead.nth).fill(room + slot * STAGE_BYTES, ahead, rows);
        ahead.advance(rows);
      }
      commit_copies();
      slot = slot + 1 < STAGES ? slot + 1 : 0;
      if (turn >= 0 && at.nth < COUNT) {
        dots(at.nth).leave_spans(partials + (turn & 1) * PARTIAL, room + slot * STAGE_BYTES, at.column, at.step);
        at.advance(rows);
      }
      if (turn <= 0) continue;
#pragma unroll
      for (int i = 0; i < TOTALS; ++i) {
        const int row = result(i) / TILE, column = result(i) % TILE;
        if (row >= min(ROWS, rows - behind.row) || behind.column + column >= COLUMNS) continue;
        add_spans(totals[i], partials + (~turn & 1) * PARTIAL + column * COLUMN_STRIDE, row);
        if (behind.step < STEPS - 1) continue;
        store(behind.nth, behind.row + row, behind.column + column, finish(behind.row + row, behind.column + column, totals[i]));
        totals[i] = 0.0f;
      }
      behind.advance(rows);
    }
  }

  // Leaves the sums of this team's spans of a step in `partial`. Spans past the end of the operands are zeros.
  DEVICE void leave_spans(Sums* partial, const char* stage, int first_column, int step) const {
    const int team = warp() / STRIPS;
    if (team * OWN * BAND >= STEP) return;
    float fresh[4 * OCTETS][OWN_SPANS], factors[OWN_SPANS];
#pragma unroll
    for (int i = 0; i < OWN_SPANS; ++i) {
      const int band = team * OWN + i * SPAN / BAND, d = i * SPAN % BAND;
      const auto span = this->span_at(stage, first_column, step, band, d);
#pragma unroll
      for (int j = 0; j < OCTETS; ++j) {
        float sums[4] = {};
        Base::add_octet(sums, span, stage, 8 * j, band, d);
#pragma unroll
        for (int e = 0; e < 4; ++e) fresh[4 * j + e][i] = sums[e];
      }
      factors[i] = lane() % 2 ? span.factors[1] : span.factors[0];
    }
    const auto leave = LAMBDA(int row, int column, const float* of_spans) {
#pragma unroll
      for (int i = 0; i < OWN_SPANS / WIDTH; ++i) {
        Sums sums;
#pragma unroll
        for (int v = 0; v < WIDTH; ++v) sums.of[v] = of_spans[i * WIDTH + v];
        if (column < TILE) partial[row * ROW_STRIDE + column * COLUMN_STRIDE + team * (OWN_SPANS / WIDTH) + i] = sums;
      }
    };
    const int column = Base::strip() + lane() / 4;
#pragma unroll
    for (int e = 0; e < 4 * OCTETS; ++e) {
      const int row = e / 4 * 8 + lane() % 4 * 2 + e % 2;
      if (row < ROWS) leave(row, column + e % 4 / 2 * 8, fresh[e]);
    }
    if (Weights::HAS_FACTORS && lane() % 4 < 2) leave(ROWS, column + lane() % 2 * 8, factors);
  }

  static DEVICE void add_spans(float& total, const Sums* of_column, int row) {
#pragma unroll
    for (int i = 0; i < SPANS / WIDTH; ++i) {
      const Sums sums = of_column[row * ROW_STRIDE + i], factors = of_column[(Weights::HAS_FACTORS ? ROWS : row) * ROW_STRIDE + i];
#pragma unroll
      for (int v = 0; v < WIDTH; ++v) total = fmaf(sums.of[v], Weights::HAS_FACTORS ? factors.of[v] : 1.0f, total);
    }
  }
};

