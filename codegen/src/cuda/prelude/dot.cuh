// output[r, c] = sum of input[r, d] * weights[c, d], by the whole block, on tensor cores.
//
// The operands come through shared memory (`room`) a STEP of the reduction dimension at a time, with up to STAGES - 1
// more steps on their way. The weights are the left matrix, so that encoded ones are decoded once and few rows waste
// little. A warp has a strip of 16 columns for all rows. Where there are few strips, SPLIT warps take turns along the
// reduction dimension of each (split-K), and their sums are added in order. With no split, the order of a sum depends
// on nothing but the formats.
template <int COLUMNS, int DEPTH, int STEP, int STAGES, int SPLIT, bool BY_GROUPS, typename Inputs, typename Weights>
struct Dot {
  static constexpr int ROWS = Inputs::LINES, TILE = Weights::LINES, SPAN = Weights::SPAN;
  static constexpr int STRIPS = TILE <= 16 ? 1 : TILE <= 32 ? 2 : TILE <= 64 ? 4 : 8, OCTETS = parts_of(ROWS, 8);
  static constexpr int STEPS = parts_of(DEPTH, STEP), STAGE_BYTES = padded(Inputs::BYTES + Weights::BYTES, BY_GROUPS ? 1024 : 128);
  static constexpr int PARTIAL_STRIDE = TILE + 4;
  // Tensor cores round toward zero, which a long chain of small terms would show. Such sums are added up outside them.
  static constexpr bool ADDS_OUTSIDE = Weights::HAS_FACTORS || Inputs::TERMS * Weights::TERMS > 1;

  Inputs inputs;
  Weights weights;

  template <int ROOM>
  DEVICE void into(float* output, int stride, int rows, char* room) const {
    static_assert(lesser(STAGES, STEPS) * STAGE_BYTES <= ROOM && (SPLIT == 1 || SPLIT * ROWS * PARTIAL_STRIDE * 4 <= ROOM));
#pragma unroll 1
    for (int row = 0; row < rows; row += ROWS) {
#pragma unroll 1
      for (int column = 0; column < COLUMNS; column += TILE) {
        float sums[OCTETS][4] = {};
        stream(sums, row, rows, column, room);
        store(sums, output + row * stride + column, stride, min(ROWS, rows - row), min(TILE, COLUMNS - column), (float*)room);
      }
    }
  }

  static DEVICE int strip() { return warp() % STRIPS * 16; }
  static DEVICE int turn() { return STRIPS == WARPS ? 0 : BY_GROUPS ? uniform(warp() / STRIPS) : warp() / STRIPS; }

  static DEVICE void meet_after_copies() {
    wait_for_copies<STAGES == 1 ? 0 : STAGES - 2>();
    if constexpr (BY_GROUPS) publish_to_wgmma();
    __syncthreads();
  }

  DEVICE void stream(float (&sums)[OCTETS][4], int row, int rows, int column, char* room) const {
#pragma unroll 1
    for (int step = 1 - STAGES; step < STEPS; ++step) {
      if (STAGES > 1 && step >= 0) meet_after_copies();
      if (const unsigned next = step + STAGES - 1; next < STEPS) {
        weights.fill(room + next % STAGES * STAGE_BYTES + Inputs::BYTES, column, COLUMNS, next * STEP);
        inputs.fill(room + next % STAGES * STAGE_BYTES, row, rows, next * STEP);
      }
      commit_copies();
      if (STAGES == 1) meet_after_copies();
      if (step >= 0 && turn() < SPLIT) {
#pragma unroll 1
        for (int d = turn() * SPAN; d < min(STEP, DEPTH - step * STEP); d += SPLIT * SPAN) {
          add_span(sums, room + (unsigned)step % STAGES * STAGE_BYTES, rows - row, column, step * STEP, d);
        }
      }
      if (STAGES == 1 || step == STEPS - 1) __syncthreads();
    }
  }

  DEVICE void add_span(float (&sums)[OCTETS][4], const char* stage, int rows, int column, int first_d, int d) const {
    constexpr bool IS_GROUP = BY_GROUPS && HAS_WGMMA;
    constexpr int SIXTEENS = SPAN / 16, AT_ONCE = IS_GROUP ? 8 : lesser(OCTETS, 4);
    unsigned left[Weights::TERMS * SIXTEENS][4];
    float factors[2] = {1.0f, 1.0f};
#pragma unroll
    for (int i = 0; i < SIXTEENS; i += 2) {
      weights.left(stage + Inputs::BYTES, column, first_d, strip(), d + 16 * i, left + i, SIXTEENS, factors);
    }
#pragma unroll
    for (int first = 0; first < OCTETS; first += AT_ONCE) {
      if (first > 0 && 8 * first >= rows) break;
      float fresh[AT_ONCE][4] = {};
      float (*const to)[4] = ADDS_OUTSIDE ? fresh : sums + first;
      if constexpr (IS_GROUP) {
        // The swizzle goes by address, so a stage that is out of line would give wrong sums and no fault.
        if (shared_address(stage) % 1024 != 0) __trap();
        wgmma_bf16<SIXTEENS>(to, left, stage + Inputs::place(8 * first, d / 8));
      } else {
#pragma unroll
        for (int j = 0; j < lesser(AT_ONCE, OCTETS - first); ++j) add_octet(to[j], left, stage, 8 * (first + j), d);
      }
      if constexpr (ADDS_OUTSIDE) {
#pragma unroll
        for (int i = 0; i < 4 * lesser(AT_ONCE, OCTETS - first); ++i) {
          float& sum = sums[first + i / 4][i % 4];
          sum = fmaf(fresh[i / 4][i % 4], factors[i % 4 / 2], sum);
        }
      }
    }
  }

  // Adds one span's products for eight input rows. The smallest terms come first.
  static DEVICE void add_octet(float (&sums)[4], const unsigned (*left)[4], const char* stage, int row, int d) {
#pragma unroll
    for (int input_term = Inputs::TERMS - 1; input_term >= 0; --input_term) {
#pragma unroll
      for (int i = 0; i < SPAN / 16; i += 2) {
        unsigned right[4];
        Inputs::right(stage, input_term, row, d + 16 * i, right);
#pragma unroll
        for (int term = lesser(Weights::TERMS, MOST_TERMS - input_term) - 1; term >= 0; --term) {
          mma_bf16(sums, left[term * SPAN / 16 + i], right[0], right[1]);
          mma_bf16(sums, left[term * SPAN / 16 + i + 1], right[2], right[3]);
        }
      }
    }
  }

  static DEVICE void store(const float (&sums)[OCTETS][4], float* output, int stride, int rows, int columns, float* partial) {
    const int row = lane() % 4 * 2, column = strip() + lane() / 4, own_stride = SPLIT == 1 ? stride : PARTIAL_STRIDE;
    const int own_rows = turn() < SPLIT ? rows - row : 0;
    float* const own = (SPLIT == 1 ? output : partial + turn() * ROWS * PARTIAL_STRIDE) + row * own_stride + column;
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; ++i) {
      const int down = i / 4 * 8 + i % 2, across = i % 4 / 2 * 8;
      if (down < own_rows && column + across < columns) own[down * own_stride + across] = sums[i / 4][i % 4];
    }
    if constexpr (SPLIT > 1) {
      __syncthreads();
#pragma unroll 1
      for (int e = thread(); e < rows * TILE; e += THREADS) {
        float total = 0.0f;
#pragma unroll
        for (int i = 0; i < SPLIT; ++i) total += partial[(i * ROWS + e / TILE) * PARTIAL_STRIDE + e % TILE];
        if (e % TILE < columns) output[e / TILE * stride + e % TILE] = total;
      }
      __syncthreads();
    }
  }
};
