// Dots of int8 activations with weights whose codes are whole numbers.
//
// They give the bits that the CPU gives: each block's products are summed exactly, and the blocks are scaled and added
// in order. So an expert may run on either side.

// Rounds LEN numbers, by a team of MEMBERS threads. A block of BYTES starts with its 32 codes and then its scale.
template <int MEMBERS, int LEN, int BYTES>
DEVICE void round_to_int8(const float* numbers, unsigned char* blocks) {
#pragma unroll 2
  for (int block = threadIdx.x % MEMBERS / WARP; block * WARP < LEN; block += MEMBERS / WARP) {
    const float x = LEN % WARP == 0 || block * WARP + lane() < LEN ? numbers[block * WARP + lane()] : 0.0f;
    const float largest = across_lanes<maximum>(fabsf(x));
    const float scale = largest < infinity() ? __fdiv_rn(fmaxf(largest, 0x1p-64f), 127.0f) : __uint_as_float(0x7fffffffu);
    blocks[block * BYTES + lane()] = __float2int_rn(__fdiv_rn(x, scale));
    if (lane() == 0) *(float*)(blocks + block * BYTES + WARP) = scale;
  }
}

DEVICE int add_products(int sum, unsigned a, unsigned b) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

// Computes output[r, c] = sum of input[r, d] * weights[c, d], by the whole block, for up to ROWS rows at a time.
//
// A step has a thread for each of 16 blocks of each of 16 columns, so neighbours read neighbouring bytes. They leave
// their terms in shared memory, and a thread for each sum then adds those in order.
template <int ROWS, int COLUMNS, int BLOCKS, int INPUT_BYTES, typename Weights>
struct IntegerDot {
  static constexpr int SIDE = 16, GROUPS = Weights::GROUPS, WORDS = 8 / GROUPS, STRIDE = SIDE * GROUPS + 1;
  static_assert(SIDE * SIDE == THREADS && ROWS <= SIDE);

  const unsigned char* inputs;
  int input_stride;
  Weights weights;

  // Computes the dots, as `multiply` describes.
  template <int COUNT, bool TALL, int ROOM, typename Each, typename Finish, typename Store>
  static DEVICE void run(int rows, char* room, const Each each, const Finish finish, const Store store) {
    static_assert(ROWS * SIDE * STRIDE * sizeof(float2) <= ROOM);
    const int row = thread() / SIDE, column = thread() % SIDE;
#pragma unroll 1
    for (int nth = 0; nth < COUNT; ++nth) {
      const IntegerDot dot = each(nth);
#pragma unroll 1
      for (int top = 0; top < (TALL ? rows : 1); top += ROWS) {
        const int own_rows = min(ROWS, rows - top);
#pragma unroll 1
        for (int left = 0; left < COLUMNS; left += SIDE) {
          const float total = dot.sum((float2*)room, top, own_rows, left);
          if (row < own_rows && left + column < COLUMNS) store(nth, top + row, left + column, finish(top + row, left + column, total));
        }
      }
    }
  }

  // This thread's sum, of the tile whose first row and column are `top` and `left`.
  DEVICE float sum(float2* terms, int top, int rows, int left) const {
    float total = 0.0f;
#pragma unroll 1
    for (int first = 0; first < BLOCKS; first += SIDE) {
      const int column = thread() / SIDE, block = first + thread() % SIDE;
      if (block < BLOCKS) {
        const Part part = weights.part(min(left + column, COLUMNS - 1), block);
#pragma unroll 2
        for (int row = 0; row < rows; ++row) {
          const unsigned* const input = (const unsigned*)(inputs + (top + row) * input_stride + block * INPUT_BYTES);
          leave_terms(part, input, terms + (row * SIDE + column) * STRIDE + thread() % SIDE * GROUPS);
        }
      }
      __syncthreads();
      if (thread() / SIDE < rows) {
#pragma unroll 8
        for (int i = 0; i < min(SIDE, BLOCKS - first) * GROUPS; ++i) {
          const float2 term = terms[thread() * STRIDE + i];
          total = fmaf(term.x, term.y, total);
        }
      }
      __syncthreads();
    }
    return __fmul_rn(total, Weights::factor());
  }

  // Writes the two factors of each group's term to `terms`.
  static DEVICE void leave_terms(const Part& part, const unsigned* input, float2* terms) {
    const float scale = __uint_as_float(input[8]);
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      int products = 0, sum = 0;
#pragma unroll
      for (int i = group * WORDS; i < (group + 1) * WORDS; ++i) {
        products = add_products(products, part.words[i], input[i]);
        if constexpr (Weights::HAS_OFFSETS) sum = add_products(sum, 0x01010101u, input[i]);
      }
      terms[group] = Weights::term(products, part.scales[group], __fmul_rn(part.offsets[group], sum), scale);
    }
  }
};

