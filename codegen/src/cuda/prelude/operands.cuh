// The operands of a dot, as they lie in shared memory: LINES of a matrix, and STEP of the reduction dimension K, whose
// length is DEPTH.
//
// Each form of operand has two methods. `fill` brings the lines from `first` on, of which `count` exist. Numbers past
// the end of K become zeros, and lines that do not exist are left as they are, since no stored sum depends on them.
// `left` loads a lane's fragment of 16 lines and 32 of K, for each term, and the factors for the sums of its two lines.
// Those 32 start `d` into a `band` of 64.

constexpr int BAND = 64;

// Shares out among the block's threads the copying of DOWN rows, each of PIECES pieces. A thread's pieces lie at
// constant distances from its first, which are whole multiples of eight in both directions.
template <int DOWN, int PIECES>
struct Copies {
  static constexpr int ACROSS = lesser(power_of_two_from(PIECES), greater(THREADS / power_of_two_from(DOWN), 8));

  static DEVICE unsigned row() { return threadIdx.x / ACROSS; }
  static DEVICE unsigned piece() { return threadIdx.x % ACROSS; }

  // Calls `copy` with the distances, down and across, of each of this thread's pieces within the first `rows` rows.
  template <typename Copy>
  static DEVICE void each(int rows, const Copy copy) {
#pragma unroll
    for (int down = 0; down < DOWN; down += THREADS / ACROSS) {
#pragma unroll
      for (int across = 0; across < PIECES; across += ACROSS) {
        if ((int)row() + down < rows && piece() + across < PIECES) copy(down, across);
      }
    }
  }
};

// A matrix of numbers that are not encoded, with `stride` between its rows.
template <typename T>
struct Plain {
  const T* numbers;
  int stride;

  static DEVICE Plain entry(const char* row) { return {(const T*)row, 0}; }

  DEVICE void locate(const Plain& of_each_lane, int lane) { numbers = from_lane(of_each_lane.numbers, lane); }

  template <int V>
  DEVICE void read(int row, int column, float (&to)[V]) const {
    load(numbers + (int64)row * stride + column, to);
  }
};

// Reads eight numbers of a row that has `len`, with zeros beyond its end. If WIDE, they are aligned, and either all
// exist or none does.
template <bool WIDE, typename Matrix>
DEVICE void read_eight(const Matrix matrix, int row, int column, int len, float (&to)[8]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) to[i] = 0.0f;
  if constexpr (WIDE) {
    if (column < len) matrix.read(row, column, to);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (column + i < len) matrix.read(row, column + i, reinterpret_cast<float (&)[1]>(to[i]));
    }
  }
}

// Weights of f32, in rows that are whole multiples of 16. A lane's eight are a whole sector, which one load cannot
// take, so two lanes read a sector at a time and then swap halves. The whole warp has to call `read_eight`.
struct Paired : Plain<float> {};

template <bool WIDE>
DEVICE void read_eight(const Paired matrix, int row, int column, int len, float (&to)[8]) {
  const bool is_odd = lane() % 2;
  float first[4] = {}, second[4] = {};
  if (column < len) {
    matrix.read(row, column - 4 * is_odd, first);
    matrix.read(row, column - 4 * is_odd + 8, second);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float swapped = __shfl_xor_sync(ALL_LANES, is_odd ? first[i] : second[i], 1);
    to[i] = is_odd ? swapped : first[i];
    to[4 + i] = is_odd ? second[i] : swapped;
  }
}

// An operand that is held as the sum of TERMS planes of bf16, which suits any matrix. One that is bf16 in global memory
// is COPIED asynchronously, and any other goes through registers. A plane keeps the matrix's own order, in bands that
// are 128 bytes wide, swizzled against bank conflicts.
template <typename Matrix, int LINE_COUNT, int DEPTH, int STEP, int TERM_COUNT, bool WIDE, bool COPIED, bool TRANSPOSED>
struct Planes {
  static constexpr int LINES = LINE_COUNT, TERMS = TERM_COUNT, SPAN = BAND, GROUPS = 0;
  static constexpr bool HAS_FACTORS = false;
  static constexpr int DOWN = TRANSPOSED ? STEP : LINES, CHUNKS = parts_of(TRANSPOSED ? LINES : STEP, 8);
  static constexpr int PLANE_BYTES = DOWN * padded(CHUNKS, 8) * 16, BYTES = TERMS * PLANE_BYTES;

  Matrix matrix;

  static DEVICE int place(unsigned row, unsigned chunk) { return (chunk / 8 * DOWN + row) * 128 + (chunk ^ row) % 8 * 16; }

  DEVICE void fill(char* to, int first, int count, int first_d) const {
    const int first_row = TRANSPOSED ? first_d : first, first_column = TRANSPOSED ? first : first_d;
    const int rows = TRANSPOSED ? STEP : min(LINES, count - first);
    const auto len = [&](int row) { return !TRANSPOSED ? DEPTH : DEPTH % STEP == 0 || first_d + row < DEPTH ? count : 0; };
    if constexpr (COPIED) {
      using Own = Copies<DOWN, CHUNKS>;
      const int column = first_column + Own::piece() * 8;
      const auto start = opaque(matrix.numbers + (int64)(first_row + Own::row()) * matrix.stride + column);
      char* const own = to + place(Own::row(), Own::piece());
      Own::each(rows, LAMBDA(int down, int across) {
        const bool is_always_real = !TRANSPOSED && (DEPTH % STEP == 0 || 8 * (across + Own::ACROSS) <= DEPTH % STEP);
        const bool is_real = is_always_real || column + 8 * across < len(Own::row() + down);
        // A copy of no bytes still needs an address within the matrix.
        const auto from = is_real ? start + down * matrix.stride + 8 * across : matrix.numbers;
        copy_async<16>(own + (across / 8 * DOWN + down) * 128, from, is_real ? 16 : 0);
      });
    } else {
      constexpr int TURNS = parts_of(DOWN * CHUNKS, THREADS), AT_ONCE = WIDE && DEPTH > 64 ? lesser(TURNS, 4) : 1;
#pragma unroll 1
      for (int turn = 0; turn < TURNS; turn += AT_ONCE) {
        float numbers[AT_ONCE][8];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
          const unsigned e = (turn + i) * THREADS + threadIdx.x, row = e / CHUNKS, column = first_column + e % CHUNKS * 8;
          read_eight<WIDE>(matrix, first_row + row, column, row < rows ? len(row) : 0, numbers[i]);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE * TERMS; ++i) {
          const unsigned e = (turn + i / TERMS) * THREADS + threadIdx.x;
          const uint4 term = take_terms<bf16>(numbers[i / TERMS]);
          if (e / CHUNKS < rows) *(uint4*)(to + i % TERMS * PLANE_BYTES + place(e / CHUNKS, e % CHUNKS)) = term;
        }
      }
    }
  }

  DEVICE void left(const char* from, int, int, int line, int band, int d, unsigned (*to)[4], int term_stride, float (&)[2]) const {
#pragma unroll
    for (int i = 0; i < 2 * TERMS; ++i) {
      const int own_line = line + lane() / 8 % 2 * 8, own_d = d + i % 2 * 16 + lane() / 16 * 8;
      const int at = TRANSPOSED ? band * BAND * 128 + place(own_d + lane() % 8, min(own_line / 8, CHUNKS - 1))
                                : band * DOWN * 128 + place(min(own_line + lane() % 8, LINES - 1), own_d / 8);
      load_matrices<TRANSPOSED>(from + i / 2 * PLANE_BYTES + at, to[i / 2 * term_stride + i % 2]);
    }
  }

  // Loads a lane's part of 8 lines and 32 of the reduction dimension.
  static DEVICE void right(const char* from, int term, int line, int band, int d, unsigned (&to)[4]) {
    const int own = LINES % 8 ? place(min(line + lane() % 8, LINES - 1), d / 8 + lane() / 8) : line * 128 + place(lane() % 8, d / 8 + lane() / 8);
    load_matrices(from + term * PLANE_BYTES + band * DOWN * 128 + own, to);
  }
};

// An encoded matrix, copied as it is and decoded in registers. Its rows are whole pieces of 16 bytes, and are read from
// their starts. If bf16 holds the product of a code and a scale, that is FOLDED into the numbers.
template <typename Matrix, int LINE_COUNT, int DEPTH, int STEP, bool FOLDED>
struct Codes {
  using Code = typename Matrix::Code;
  using Scale = typename Matrix::Scale;
  static constexpr int LINES = LINE_COUNT, TERMS = 1, GROUPS = 0, BLOCK = Matrix::BLOCK_COLUMNS, SPAN = FOLDED ? BAND : lesser(BLOCK, BAND);
  static constexpr bool HAS_FACTORS = !FOLDED;
  // Strides are odd numbers of pieces, so that lines start in different banks.
  static constexpr int PIECES = STEP * Code::BITS / 128, STRIDE = (PIECES | 1) * 16;
  // The scales of a step come in the aligned words that cover them.
  static constexpr int SCALE_BYTES = parts_of(STEP, BLOCK) * Scale::BYTES;
  static constexpr bool ARE_WORDS = SCALE_BYTES % 4 == 0 && Matrix::SCALE_BYTES % 4 == 0;
  static constexpr int WORDS = (SCALE_BYTES + (ARE_WORDS ? 0 : 6)) / 4;
  static constexpr int BYTES = padded(LINES * (STRIDE + (WORDS | 1) * 4), 128);

  Matrix matrix;

  // How far into its word a step's first scale lies.
  static DEVICE unsigned lead_of(unsigned start) { return ARE_WORDS ? 0 : start % 4; }

  DEVICE int64 scales_of(unsigned line) const { return (int64)((matrix.first_row + line) / Matrix::BLOCK_ROWS) * Matrix::SCALE_BYTES; }

  DEVICE void fill(char* to, int first, int count, int first_d) const {
    using Own = Copies<LINES, PIECES>;
    const int lines = min(LINES, count - first), skipped = first_d / BLOCK * Scale::BYTES;
    const int byte = first_d / (8 / Code::BITS) + Own::piece() * 16;
    const auto start = opaque(matrix.codes + ((int64)(matrix.first_row + first + Own::row()) * Matrix::CODE_BYTES + byte));
    char* const own = to + Own::row() * STRIDE + Own::piece() * 16;
    Own::each(lines, LAMBDA(int down, int across) {
      const bool is_always_real = DEPTH % STEP == 0 || 128 * (across + Own::ACROSS) <= DEPTH % STEP * Code::BITS;
      const bool is_real = is_always_real || byte + 16 * across < DEPTH * Code::BITS / 8;
      const auto from = is_real ? start + down * Matrix::CODE_BYTES + 16 * across : matrix.codes;
      copy_async<16>(own + down * STRIDE + 16 * across, from, is_real ? 16 : 0);
    });
    using Words = Copies<LINES, WORDS>;
    Words::each(lines, LAMBDA(int down, int across) {
      const int line = Words::row() + down, byte = 4 * (Words::piece() + across);
      const unsigned long long start = scales_of(first + line) + skipped;
      const bool is_whole = ARE_WORDS && DEPTH % STEP == 0;
      const int filled = is_whole ? 4 : min((int)lead_of(start) - byte + min(SCALE_BYTES, Matrix::SCALE_BYTES - skipped), 4);
      const auto from = matrix.scales + (start - lead_of(start)) + (filled > 0 ? byte : 0);
      copy_async<4>(to + LINES * STRIDE + line * (WORDS | 1) * 4 + byte, from, max(filled, 0));
    });
  }

  DEVICE void left(const char* from, int first, int first_d, int line, int band, int d, unsigned (*to)[4], int, float (&factors)[2]) const {
    const int block = BLOCK <= BAND ? band * (BAND / BLOCK) + d / BLOCK : (unsigned)band / parts_of(BLOCK, BAND);
#pragma unroll
    for (int half = 0; half < parts_of(lesser(LINES, 16), 8); ++half) {
      const int own = min(line + half * 8 + lane() / 4, LINES - 1);
      const int lead = lead_of(scales_of(first + own) + first_d / BLOCK * Scale::BYTES);
      unsigned pairs[4], bits, both = PAIR_OF_ONES;
      const char* const scales = from + LINES * STRIDE + own * (WORDS | 1) * 4 + lead;
      load_words<Scale::BYTES>((const unsigned char*)scales + block * Scale::BYTES, &bits);
      if constexpr (FOLDED) {
        both = Scale::pair(bits);
      } else {
        factors[half] = Scale::value(bits);
      }
      Code::template pairs<FOLDED>(from + own * STRIDE + band * (BAND * Code::BITS / 8) + d * Code::BITS / 8, both, pairs);
#pragma unroll
      for (int i = 0; i < 4; ++i) to[i / 2][i % 2 * 2 + half] = pairs[i];
    }
  }
};
// A matrix of `Blocks`, copied as it is and decoded in registers. A band has several GROUPS of whole codes, each with a
// scale and perhaps an offset, which `left` gives in that order for each of the lane's lines.
template <typename Matrix, int LINE_COUNT, int DEPTH, int STEP>
struct BlockCodes {
  using Encoding = typename Matrix::Encoding;
  static constexpr int LINES = LINE_COUNT, TERMS = 1, SPAN = BAND, GROUPS = 2 * Encoding::GROUPS, BLOCK = Matrix::BLOCK_COLUMNS;
  static constexpr bool HAS_FACTORS = false, HAS_OFFSETS = Encoding::HAS_OFFSETS;
  // A line has the aligned pieces that cover the blocks of a step.
  static constexpr int STEP_BYTES = parts_of(STEP, BLOCK) * Matrix::BLOCK_BYTES;
  static constexpr bool ARE_PIECES = Matrix::BLOCK_BYTES % 16 == 0;
  static constexpr int PIECES = parts_of(STEP_BYTES + (ARE_PIECES ? 0 : 15), 16), STRIDE = (PIECES | 1) * 16;
  static constexpr int BYTES = padded(LINES * STRIDE, 128);

  Matrix matrix;

  static DEVICE int skipped(unsigned first_d) { return first_d / BLOCK * Matrix::BLOCK_BYTES; }
  static DEVICE int lead_of(const unsigned char* start) { return ARE_PIECES ? 0 : (unsigned)(int64)start % 16; }

  DEVICE const unsigned char* start_of(unsigned line, int first_d) const {
    return matrix.codes + ((int64)(matrix.first_row + line) * Matrix::ROW_BYTES + skipped(first_d));
  }

  DEVICE void fill(char* to, int first, int count, int first_d) const {
    using Own = Copies<LINES, PIECES>;
    const int bytes = min(STEP_BYTES, Matrix::ROW_BYTES - skipped(first_d));
    Own::each(min(LINES, count - first), LAMBDA(int down, int across) {
      const int line = Own::row() + down, byte = 16 * (Own::piece() + across);
      const unsigned char* const start = start_of(first + line, first_d);
      const int filled = min(lead_of(start) + bytes - byte, 16);
      copy_async<16>(to + line * STRIDE + byte, start - lead_of(start) + (filled > 0 ? byte : 0), max(filled, 0));
    });
  }

  DEVICE void left(const char* from, int first, int first_d, int line, int band, int d, unsigned (*to)[4], int, float (&factors)[4 * GROUPS]) const {
    const unsigned own_d = (STEP < BLOCK ? first_d % BLOCK : 0) + band * BAND + d;
#pragma unroll
    for (int half = 0; half < parts_of(lesser(LINES, 16), 8); ++half) {
      const int own = min(line + half * 8 + lane() / 4, LINES - 1);
      const char* const bytes = from + own * STRIDE + lead_of(start_of(first + own, first_d)) + skipped(own_d);
      const ggml::Scaled octet = Encoding::decode({(const unsigned char*)bytes, Matrix::BLOCK_BYTES}, own_d % BLOCK / 32 * 4 + lane() % 4u);
      unsigned pairs[4];
      deal_pairs(octet.words, pairs);
#pragma unroll
      for (int i = 0; i < 4; ++i) to[i / 2][i % 2 * 2 + half] = pairs[i];
#pragma unroll
      for (int i = 0; i < Encoding::GROUPS; ++i) {
        const auto of_group = LAMBDA(float x) { return Encoding::GROUPS == 1 ? x : from_lane(x, lane() / 4 * 4 + 2 * i); };
        float* const of_line = factors + 4 * (d / 32 * Encoding::GROUPS + i) + half;
        of_line[0] = of_group(octet.scale);
        if constexpr (HAS_OFFSETS) of_line[2] = of_group(octet.offset);
      }
    }
  }

  // Transposes pairs among four lanes, each of which has an octet of signed bytes. The nth lane gets the nth pair of
  // every octet, as bf16.
  static DEVICE void deal_pairs(const unsigned (&octet)[2], unsigned (&to)[4]) {
    const bool is_upper = lane() & 2, is_odd = lane() & 1;
    const unsigned kept = is_upper ? octet[1] : octet[0], swapped = __shfl_xor_sync(ALL_LANES, is_upper ? octet[0] : octet[1], 2);
    // Both words now have the pairs of this lane and of its neighbour, from two octets that are two apart.
    const unsigned own_pairs = (is_upper ? 0x1054u : 0x5410u) + (is_odd ? 0x2222u : 0);
    const unsigned own = __byte_perm(kept, swapped, own_pairs);
    const unsigned other = __shfl_xor_sync(ALL_LANES, __byte_perm(kept, swapped, own_pairs ^ 0x2222u), 1);
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = I8::pair(__byte_perm(own, other, 0x100 + i / 2 * 0x202 + (i % 2 == is_odd ? 0 : 0x404)));
  }
};

