// The operands of a dot, as they lie in shared memory: LINES of a matrix, and STEP of the reduction dimension K, whose
// length is DEPTH.
//
// `fill` brings the lines from `first` on, of which `count` exist. Numbers past the end of K become zeros, and lines
// that do not exist are left as they are, since no stored sum depends on them. `left` gives a lane its part of 16 lines
// and 32 of K, for each term, and what the sums of its two lines have to be multiplied by.

template <typename T>
struct Plain {
  const T* numbers;
  int stride;

  static DEVICE Plain entry(const char* row) { return {(const T*)row, 0}; }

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

// Any matrix, as the sum of TERMS planes of bf16. One that is bf16 in global memory is COPIED. Any other goes through
// registers. A plane keeps the matrix's own order, in bands that are 128 bytes wide, swizzled against bank conflicts.
template <typename Matrix, int LINE_COUNT, int DEPTH, int STEP, int TERM_COUNT, bool WIDE, bool COPIED, bool TRANSPOSED>
struct Planes {
  static constexpr int LINES = LINE_COUNT, TERMS = TERM_COUNT, SPAN = 64;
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
      // A thread keeps to one chunk of its rows, so that its addresses differ by constants.
      constexpr int ACROSS = power_of_two_from(CHUNKS), TOGETHER = THREADS / ACROSS;
      const unsigned own_row = threadIdx.x / ACROSS, chunk = threadIdx.x % ACROSS;
      const int column = first_column + chunk * 8;
      // A copy of no bytes still needs an address within the matrix.
      const bool starts_real = (!TRANSPOSED && DEPTH % STEP == 0) || column < len(own_row);
      const auto start = opaque(matrix.numbers + (starts_real || !TRANSPOSED ? (int64)(first_row + own_row) * matrix.stride : 0) + (starts_real ? column : 0));
#pragma unroll
      for (int skipped = 0; skipped < DOWN; skipped += TOGETHER) {
        const int row = own_row + skipped;
        const bool is_real = TRANSPOSED ? column < len(row) : starts_real;
        char* const own = to + place(own_row + skipped % 8, chunk) + skipped / 8 * 1024;
        if (row < rows && chunk < CHUNKS) copy_async<16>(own, start + (TRANSPOSED && !is_real ? 0 : skipped * matrix.stride), is_real ? 16 : 0);
      }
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

  DEVICE void left(const char* from, int, int, int line, int d, unsigned (*to)[4], int term_stride, float (&)[2]) const {
#pragma unroll
    for (int i = 0; i < 2 * TERMS; ++i) {
      const int own_line = line + lane() / 8 % 2 * 8, own_d = d + i % 2 * 16 + lane() / 16 * 8;
      const int at = TRANSPOSED ? place(own_d + lane() % 8, min(own_line / 8, CHUNKS - 1))
                                : place(min(own_line + lane() % 8, LINES - 1), own_d / 8);
      load_matrices<TRANSPOSED>(from + i / 2 * PLANE_BYTES + at, to[i / 2 * term_stride + i % 2]);
    }
  }

  // Loads a lane's part of 8 lines and 32 of the reduction dimension.
  static DEVICE void right(const char* from, int term, int line, int d, unsigned (&to)[4]) {
    load_matrices(from + term * PLANE_BYTES + place(min(line + lane() % 8, LINES - 1), d / 8 + lane() / 8), to);
  }
};

// An encoded matrix, copied as it is and decoded in registers. Its rows are whole pieces of 16 bytes, and are read from
// their starts. If bf16 holds the product of a code and a scale, that is FOLDED into the numbers.
template <typename Matrix, int LINE_COUNT, int DEPTH, int STEP, bool FOLDED>
struct Codes {
  using Code = typename Matrix::Code;
  using Scale = typename Matrix::Scale;
  static constexpr int LINES = LINE_COUNT, TERMS = 1, BLOCK = Matrix::BLOCK_COLUMNS, SPAN = FOLDED ? 64 : lesser(BLOCK, 64);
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
    const int lines = min(LINES, count - first), skipped = first_d / BLOCK * Scale::BYTES;
    static_assert(THREADS % PIECES == 0);
    const int own_line = threadIdx.x / PIECES, byte = first_d / (8 / Code::BITS) + threadIdx.x % PIECES * 16;
    const bool is_real = DEPTH % STEP == 0 || byte < DEPTH * Code::BITS / 8;
    const auto start = opaque(matrix.codes + ((int64)(matrix.first_row + first + own_line) * Matrix::CODE_BYTES + (is_real ? byte : 0)));
    char* const own = to + own_line * STRIDE + threadIdx.x % PIECES * 16;
#pragma unroll
    for (int line = 0; line < LINES; line += THREADS / PIECES) {
      if (own_line + line < lines) copy_async<16>(own + line * STRIDE, start + line * Matrix::CODE_BYTES, is_real ? 16 : 0);
    }
#pragma unroll
    for (int turn = 0; turn < parts_of(LINES * WORDS, THREADS); ++turn) {
      const unsigned e = turn * THREADS + threadIdx.x;
      if (e >= lines * WORDS) break;
      const unsigned long long start = scales_of(first + e / WORDS) + skipped;
      const int filled = min((int)(lead_of(start) - e % WORDS * 4) + min(SCALE_BYTES, Matrix::SCALE_BYTES - skipped), 4);
      char* const word = to + LINES * STRIDE + (e / WORDS * (WORDS | 1) + e % WORDS) * 4;
      copy_async<4>(word, matrix.scales + (start - lead_of(start)) + (filled > 0 ? e % WORDS * 4 : 0), max(filled, 0));
    }
  }

  DEVICE void left(const char* from, int first, int first_d, int line, int d, unsigned (*to)[4], int, float (&factors)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = min(line + half * 8 + lane() / 4, LINES - 1);
      const int lead = lead_of(scales_of(first + own) + first_d / BLOCK * Scale::BYTES);
      unsigned pairs[4], bits, both = PAIR_OF_ONES;
      const char* const scales = from + LINES * STRIDE + own * (WORDS | 1) * 4 + lead;
      load_words<Scale::BYTES>((const unsigned char*)scales + d / BLOCK * Scale::BYTES, &bits);
      if constexpr (FOLDED) {
        both = Scale::pair(bits);
      } else {
        factors[half] = Scale::value(bits);
      }
      Code::template pairs<FOLDED>(from + own * STRIDE + d * Code::BITS / 8, both, pairs);
#pragma unroll
      for (int i = 0; i < 4; ++i) to[i / 2][i % 2 * 2 + half] = pairs[i];
    }
  }
};
