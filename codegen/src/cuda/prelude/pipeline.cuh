// The parts that the tensor-core dots share. Each dot computes output[r, c] = sum of input[r, d] * weights[c, d], by
// the whole block.
//
// The operands come through shared memory a STEP of the reduction dimension at a time, with more steps on their way.
// The weights are the left matrix, so that encoded ones are decoded once and few rows waste little. A warp has a strip
// of 16 columns, and where there are few strips the warps form several teams.

// The epilogue that leaves a sum as it is.
struct Unchanged {
  DEVICE float operator()(int, int, float sum) const { return sum; }
};

template <int COLUMNS, int DEPTH, int STEP, typename Inputs, typename Weights>
struct Operands {
  static constexpr int ROWS = Inputs::LINES, TILE = Weights::LINES, SPAN = Weights::SPAN, SIXTEENS = SPAN / 16;
  static constexpr int STRIPS = power_of_two_from(parts_of(TILE, 16)), TEAMS = WARPS / STRIPS, STEPS = parts_of(DEPTH, STEP);

  Inputs inputs;
  Weights weights;

  // A warp's part of the weights for one span, and what the sums of a lane's two columns have to be multiplied by.
  struct Span {
    unsigned left[Weights::TERMS * SIXTEENS][4] = {};
    float factors[greater(2, 4 * Weights::GROUPS)] = {1.0f, 1.0f};
  };

  // A position in the pipeline: one step of one tile of one of the dots.
  template <bool TALL>
  struct Cursor {
    int nth = 0, row = 0, column = 0, step = 0;

    DEVICE void advance(int rows) {
      if (STEPS > 1 && ++step < STEPS) return;
      step = 0;
      if (COLUMNS > TILE && (column += TILE) < COLUMNS) return;
      column = 0;
      if (TALL && (row += ROWS) < rows) return;
      row = 0;
      ++nth;
    }
  };

  static DEVICE int strip() { return warp() % STRIPS * 16; }

  // Starts the copies of a step.
  template <bool TALL>
  DEVICE void fill(char* stage, const Cursor<TALL> at, int rows) const {
    weights.fill(stage + Inputs::BYTES, at.column, COLUMNS, at.step * STEP);
    inputs.fill(stage, at.row, rows, at.step * STEP);
  }

  DEVICE Span span_at(const char* stage, int column, int step, int band, int d) const {
    Span span;
#pragma unroll
    for (int i = 0; i < SIXTEENS; i += 2) {
      weights.left(stage + Inputs::BYTES, column, step * STEP, strip(), band, d + 16 * i, span.left + i, SIXTEENS, span.factors);
    }
    return span;
  }

  // Adds one span's products for eight input rows. The smallest terms come first.
  static DEVICE void add_octet(float (&sums)[4], const Span& span, const char* stage, int row, int band, int d) {
    if constexpr (Weights::GROUPS > 0) return add_groups(sums, span, stage, row, band);
#pragma unroll
    for (int input_term = Inputs::TERMS - 1; input_term >= 0; --input_term) {
#pragma unroll
      for (int i = 0; i < SIXTEENS; i += 2) {
        unsigned right[4];
        Inputs::right(stage, input_term, row, band, d + 16 * i, right);
#pragma unroll
        for (int term = lesser(Weights::TERMS, MOST_TERMS - input_term) - 1; term >= 0; --term) {
          mma_bf16(sums, span.left[term * SIXTEENS + i], right[0], right[1]);
          mma_bf16(sums, span.left[term * SIXTEENS + i + 1], right[2], right[3]);
        }
      }
    }
  }

  // Adds one span of GGUF blocks. Each group gives its products with its codes times its scale, and the sum of its
  // inputs times its offset.
  static DEVICE void add_groups(float (&sums)[4], const Span& span, const char* stage, int row, int band) {
    constexpr int GROUPS = Weights::GROUPS;
    const unsigned ones[4] = {PAIR_OF_ONES, PAIR_OF_ONES, PAIR_OF_ONES, PAIR_OF_ONES};
    float products[GROUPS][4] = {}, totals[GROUPS][4] = {};
#pragma unroll
    for (int term = Inputs::TERMS - 1; term >= 0; --term) {
      unsigned right[2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i % 2 == 0) Inputs::right(stage, term, row, band, 16 * i, right[i / 2]);
        const unsigned* const own = right[i / 2] + i % 2 * 2;
        mma_bf16(products[i * GROUPS / 4], span.left[i], own[0], own[1]);
        if constexpr (Weights::HAS_OFFSETS) mma_bf16(totals[i * GROUPS / 4], ones, own[0], own[1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * GROUPS; ++i) {
      const float* const factors = span.factors + i / 4 * 4 + i % 4 / 2;
      sums[i % 4] = fmaf(products[i / 4][i % 4], factors[0], sums[i % 4]);
      if constexpr (Weights::HAS_OFFSETS) sums[i % 4] = fmaf(totals[i / 4][i % 4], factors[2], sums[i % 4]);
    }
  }
};

// Returns a function from a dot's index to the dot, for the COUNT dots that `each` gives. An expert's address takes a
// load, which would return only after all copies that started before it. So the lanes load one address each before any
// copy starts.
template <int COUNT, typename Each>
DEVICE auto located(const Each each) {
  const auto of_each_lane = each(COUNT == 1 ? 0 : min(lane(), COUNT - 1));
  return [=](int nth) __attribute__((always_inline)) {
    auto dot = COUNT == 1 ? of_each_lane : each(nth);
    if constexpr (COUNT > 1 && COUNT <= WARP) dot.weights.matrix.locate(of_each_lane.weights.matrix, nth);
    return dot;
  };
}

// Computes the COUNT dots that `each` gives by their numbers, as one pipeline: the copies for a tile start while the
// tile before it is multiplied. If they are TALL, they may have more rows than a tile. Each sum goes through
// `finish(row, column, sum)`, and then to `store(dot, row, column, value)`. The block must synchronise after this.
template <int COUNT, bool TALL, int ROOM, typename Each, typename Finish, typename Store>
DEVICE void multiply(int rows, char* room, const Each each, const Finish finish, const Store store) {
  // Launch bounds alone do not let the compiler drop the conditions that hold for every thread.
  __builtin_assume(threadIdx.x < THREADS);
  decltype(each(0))::template run<COUNT, TALL, ROOM>(rows, held(room), each, finish, store);
}

