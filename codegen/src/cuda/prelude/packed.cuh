// The decoders and encoders of numbers that are stored as short codes, with a scale for each block of them.

// Reads aligned bytes into the low end of `words`.
template <int BYTES>
DEVICE void load_words(const unsigned char* from, unsigned* words) {
  if constexpr (BYTES == 16) {
    const uint4 all = *reinterpret_cast<const uint4*>(from);
    words[0] = all.x, words[1] = all.y, words[2] = all.z, words[3] = all.w;
  } else if constexpr (BYTES == 8) {
    const uint2 all = *reinterpret_cast<const uint2*>(from);
    words[0] = all.x, words[1] = all.y;
  } else if constexpr (BYTES == 4) {
    words[0] = *reinterpret_cast<const unsigned*>(from);
  } else if constexpr (BYTES == 2) {
    words[0] = *reinterpret_cast<const unsigned short*>(from);
  } else {
    words[0] = *from;
  }
}

// An unpacked run of 32 numbers of a row, as signed bytes in one or two groups. A number is `scale * code + offset`,
// with the scale and the offset of its group.
struct Part {
  unsigned words[8];
  float scales[2], offsets[2] = {};
};

// A float with no infinity. LEAST is the exponent of its smallest normal number.
template <int CODE_BITS, int MANTISSA_BITS, int LEAST, int LARGEST_NUMBER>
struct Minifloat {
  static constexpr int BITS = CODE_BITS;
  static constexpr float LARGEST = LARGEST_NUMBER;

  // The nearest code, with ties to even.
  static DEVICE unsigned encode(float x) {
    const float size = fminf(fabsf(x), LARGEST);
    const int exponent = max((int)(__float_as_uint(size) >> 23) - 127, LEAST);
    const int steps = __float2int_rn(size * __uint_as_float((127 + MANTISSA_BITS - exponent) << 23));
    return (__float_as_uint(x) >> 31 << (BITS - 1)) + ((exponent - LEAST) << MANTISSA_BITS) + steps;
  }

  // Decodes the codes in a word, lowest first. Two at a time move into the fields of f16, which leaves only the bias
  // wrong.
  static DEVICE void decode(unsigned word, float* to) {
    constexpr int PER_HALF = 16 / BITS;
    constexpr unsigned BOTH = 0x00010001u, SIGNS = BOTH << (BITS - 1);
#pragma unroll
    for (int i = 0; i < PER_HALF; ++i) {
      const unsigned pair = word >> (i * BITS);
      unsigned sizes = pair & (SIGNS - BOTH);
      // In FP8, a magnitude of all ones is NaN. Adding one to it carries into the bit that completes the exponent of
      // f16.
      if constexpr (BITS == 8) sizes |= (sizes + BOTH) & SIGNS;
      float tiny[2];
      unpack((const f16*)nullptr, sizes << (10 - MANTISSA_BITS) | (pair & SIGNS) << (16 - BITS), tiny);
      to[i] = tiny[0] * (1 << (14 + LEAST));
      to[i + PER_HALF] = tiny[1] * (1 << (14 + LEAST));
    }
  }
};

// Like `__byte_perm`, but a nibble from 8 on gives the top bit of the byte that it chooses, eight times.
DEVICE unsigned permute_bytes(unsigned low, unsigned high, unsigned nibbles) {
  unsigned bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(nibbles));
  return bytes;
}

// Looks the four lowest nibbles up in a table of eight bytes below 128. A nibble from 8 on gives zero.
template <unsigned LOW, unsigned HIGH>
DEVICE unsigned in_first_half(unsigned nibbles) {
  // `threadIdx.y` is zero. It keeps half of the table in a register, where the assembler would load it for each use.
  return permute_bytes(LOW + threadIdx.y, HIGH, nibbles);
}

// FP4, which is decoded in software: a chip's own conversion would keep the code from running on later chips of its
// generation.
struct E2M1 : Minifloat<4, 1, 0, 6> {
  // Twice the magnitude of each of the four lowest codes, as a byte, or zero for a negative code.
  static DEVICE unsigned doubled_if_positive(unsigned codes) { return in_first_half<0x03020100u, 0x0c080604u>(codes); }

  // `levels` gives the four lowest codes as signed bytes, which still have to be multiplied by FACTOR.
  static constexpr float FACTOR = 0.5f;
  static DEVICE unsigned levels(unsigned codes) {
    const unsigned negative = doubled_if_positive(codes ^ 0x8888u);
    return ((doubled_if_positive(codes) | 0x80808080u) - negative) ^ 0x80808080u;
  }

  // Decodes this lane's tensor-core operands to bf16, out of 32 codes in shared memory, times a pair of `scales`. The
  // scales are ones unless SCALED is set. Near 96, consecutive bf16 numbers are a half apart, so adding a doubled
  // number to the low byte of 96 gives 96 plus that number. One exact multiply-add then scales it and takes the 96 off.
  // A scale from 2^122 on overflows.
  template <bool SCALED>
  static DEVICE void pairs(const char* codes, unsigned scales, unsigned (&to)[4]) {
    constexpr unsigned HIGH_BYTE = 0x42u, LOW_BYTES = 0xc0c0c0c0u, MINUS_96 = 0xc2c0c2c0u;
    const unsigned excess = multiply_pairs(scales, MINUS_96);
    unsigned words[4];
    load_words<16>((const unsigned char*)codes, words);
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const unsigned four = __byte_perm(words[i], words[i + 1], 0x40 + lane() % 4 * 0x11);
      const unsigned low = LOW_BYTES + doubled_if_positive(four) - doubled_if_positive(four ^ 0x8888u);
      to[i] = multiply_add_pairs(__byte_perm(low, HIGH_BYTE, 0x4140), scales, excess);
      to[i + 1] = multiply_add_pairs(__byte_perm(low, HIGH_BYTE, 0x4342), scales, excess);
    }
  }
};

// FP8, which serves as a code and as a scale. Each type of scale has `scale_for`, which rounds an exact quotient to a
// scale's bits, and `value`, which decodes them. Those that bf16 holds also have `pair`, which gives that twice.
struct E4M3 : Minifloat<8, 3, -6, 448> {
  static constexpr int BYTES = 1;

  // Gives a tensor core this lane's codes, as `E2M1::pairs` does. A code whose sign is repeated in the byte above it
  // moves into the fields of bf16 by one shift. A NaN carries out of its magnitude, which makes the factor NaN.
  template <bool SCALED>
  static DEVICE void pairs(const char* codes, unsigned scales, unsigned (&to)[4]) {
    unsigned words[8], carries = 0;
    load_words<16>((const unsigned char*)codes, words);
    load_words<16>((const unsigned char*)codes + 16, words + 4);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      to[i] = permute_bytes(words[2 * i], words[2 * i + 1], 0x9180 + lane() % 4 * 0x2222) << 4 & 0x87f087f0u;
      carries |= to[i] + 0x00100010u;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      to[i] = multiply_pairs(to[i], carries & 0x08000800u ? 0x7fff7fffu : 0x7b807b80u);
      if constexpr (SCALED) to[i] = multiply_pairs(to[i], scales);
    }
  }

#if __CUDA_ARCH__ >= 890
  static DEVICE void decode(unsigned word, float* to) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      unsigned pair;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)(word >> 16 * half)));
      unpack((const f16*)nullptr, pair, to + 2 * half);
    }
  }
#endif

  static DEVICE unsigned scale_for(float exact) { return exact < infinity() ? max(encode(exact), 1u) : 0x7fu; }
  static DEVICE float value(unsigned bits) {
    float all[4];
    decode(bits, all);
    return all[0];
  }
  static DEVICE unsigned pair(unsigned bits) { return __byte_perm(__float_as_uint(value(bits)), 0, 0x3232); }
};

struct E8M0 {
  static constexpr int BYTES = 1;

  static DEVICE unsigned scale_for(float exact) {
    return exact < infinity() ? (__float_as_uint(exact) + 0x7fffffu) >> 23 : 0xffu;
  }
  // Decodes a scale. Setting the top bit of the mantissa turns the code 0 into 2^-127, and the code 255 into NaN.
  static DEVICE float value(unsigned bits) { return __uint_as_float(bits << 23 | (bits - 1 >= 254) << 22); }
  // An infinity stands for NaN here, as no sum that it enters is finite either.
  static DEVICE unsigned pair(unsigned bits) { return max(bits * 0x00800080u, 0x00400040u); }
};

struct F32 {
  static constexpr int BYTES = 4;

  static DEVICE unsigned scale_for(float exact) { return exact < infinity() ? __float_as_uint(exact) : 0x7fffffffu; }
  static DEVICE float value(unsigned bits) { return __uint_as_float(bits); }
};

// Codes that are signed bytes.
struct I8 {
  static constexpr int BITS = 8;
  static constexpr float FACTOR = 1.0f;

  static DEVICE void decode(unsigned word, float* to) {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = (int)(word << (24 - 8 * i)) >> 24;
  }

  // The first and the third byte as bf16, which holds them exactly. Their low seven bits are added to 128, and the top
  // one decides between taking off 128 and 256. The chip's own conversions of integers are several times slower.
  static DEVICE unsigned pair(unsigned word) {
    return multiply_add_pairs((word & 0x007f007fu) | 0x43004300u, PAIR_OF_ONES, (word & 0x00800080u) | 0xc300c300u);
  }

  template <bool SCALED>
  static DEVICE void pairs(const char* codes, unsigned, unsigned (&to)[4]) {
    static_assert(!SCALED);
    unsigned words[8];
    load_words<16>((const unsigned char*)codes, words);
    load_words<16>((const unsigned char*)codes + 16, words + 4);
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = pair(__byte_perm(words[2 * i], words[2 * i + 1], 0x100 + lane() % 4 * 0x202));
  }
};

// Four-bit codes that index a codebook of signed bytes. The template's arguments are the codebook, four entries to a
// word.
template <unsigned A, unsigned B, unsigned C, unsigned D>
struct Codebook {
  static constexpr int BITS = 4;
  static constexpr float FACTOR = 1.0f;

  // The levels of the four lowest codes, as bytes. Three bits of a code choose a byte in both halves of the table, and
  // the fourth chooses between those.
  static DEVICE unsigned levels(unsigned codes) {
    const unsigned places = codes & 0x7777u;
    const unsigned low = __byte_perm(A, B, places), high = __byte_perm(C, D, places);
    return __byte_perm(low, high, 0x3210u | (codes & 0x8888u) >> 1);
  }

  static DEVICE void decode(unsigned word, float* to) {
    I8::decode(levels(word), to);
    I8::decode(levels(word >> 16), to + 4);
  }

  template <bool SCALED>
  static DEVICE void pairs(const char* codes, unsigned, unsigned (&to)[4]) {
    // The first half of the codebook has to lie from -63 to 0, and the second from 0 to 63.
    static_assert(!SCALED && ((negated(A) | negated(B) | C | D) & 0xc0c0c0c0u) == 0);
    unsigned words[4];
    load_words<16>((const unsigned char*)codes, words);
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const unsigned four = __byte_perm(words[i], words[i + 1], 0x40 + lane() % 4 * 0x11);
      const unsigned raised = 0x40404040u + in_first_half<C, D>(four ^ 0x8888u) - in_first_half<negated(A), negated(B)>(four);
      // From 128 on, consecutive bf16 numbers are one apart, so a low byte of 64 plus a level gives 192 plus that
      // level.
      constexpr unsigned HIGH_BYTE = 0x43u, MINUS_192 = 0xc340c340u;
      to[i] = multiply_add_pairs(__byte_perm(raised, HIGH_BYTE, 0x4140), PAIR_OF_ONES, MINUS_192);
      to[i + 1] = multiply_add_pairs(__byte_perm(raised, HIGH_BYTE, 0x4342), PAIR_OF_ONES, MINUS_192);
    }
  }

  static __device__ constexpr unsigned negated(unsigned bytes) { return (0x80808080u - (bytes & 0x7f7f7f7fu)) ^ (~bytes & 0x80808080u); }
};

struct BF16 {
  static constexpr int BYTES = 2;

  static DEVICE float value(unsigned bits) { return __uint_as_float(bits << 16); }
};

// An encoded matrix with rows of LEN codes, from some row and column on. Scales that follow codes need not be ALIGNED.
template <typename CodeType, typename ScaleType, int LEN, int ROWS, int COLUMNS, bool ALIGNED>
struct Packed {
  using Code = CodeType;
  using Scale = ScaleType;
  static constexpr int BLOCK_ROWS = ROWS, BLOCK_COLUMNS = COLUMNS;
  static constexpr int CODE_BYTES = parts_of(LEN * Code::BITS, 8), SCALE_BYTES = parts_of(LEN, COLUMNS) * Scale::BYTES;

  const unsigned char* codes;
  const unsigned char* scales;
  unsigned first_row, first_column;

  // A row of a KV cache, whose scales follow its codes.
  static DEVICE Packed entry(const char* row) {
    return {(const unsigned char*)row, (const unsigned char*)row + CODE_BYTES, 0, 0};
  }

  DEVICE void locate(const Packed& of_each_lane, int lane) {
    codes = from_lane(of_each_lane.codes, lane), scales = from_lane(of_each_lane.scales, lane);
  }

  // Decodes V numbers. They must have one scale, and their codes must be aligned to their size.
  template <int V>
  DEVICE void read(unsigned row, unsigned column, float (&to)[V]) const {
    constexpr int PER_BYTE = 8 / Code::BITS, BYTES = (V + PER_BYTE - 1) / PER_BYTE, WORDS = (BYTES + 3) / 4;
    row += first_row;
    column += first_column;
    unsigned words[WORDS];
    load_words<BYTES>(codes + (int64)row * CODE_BYTES + column / PER_BYTE, words);
    if constexpr (V < PER_BYTE) words[0] >>= column % PER_BYTE * Code::BITS;
    float numbers[WORDS * 4 * PER_BYTE];
#pragma unroll
    for (int i = 0; i < WORDS; ++i) Code::decode(words[i], numbers + i * 4 * PER_BYTE);
    const float factor = scale(row / BLOCK_ROWS, column / BLOCK_COLUMNS);
#pragma unroll
    for (int i = 0; i < V; ++i) to[i] = __fmul_rn(numbers[i], factor);
  }

  // The members from here to `term` are those that `IntegerDot` needs. They apply only if the codes are whole numbers.
  static constexpr int GROUPS = 1;
  static constexpr bool HAS_OFFSETS = false;
  static DEVICE float factor() { return Code::FACTOR; }

  DEVICE Part part(unsigned row, int block) const {
    const unsigned char* const from = codes + (int64)(row + first_row) * CODE_BYTES + block * 4 * Code::BITS;
    Part part;
    if constexpr (Code::BITS == 8) {
      load_words<16>(from, part.words);
      load_words<16>(from + 16, part.words + 4);
    } else {
      unsigned nibbles[4];
      load_words<16>(from, nibbles);
#pragma unroll
      for (int i = 0; i < 8; ++i) part.words[i] = Code::levels(nibbles[i / 2] >> i % 2 * 16);
    }
    // The CPU moves either type of scale into the upper bits of an f32.
    part.scales[0] = __uint_as_float(scale_bits(row + first_row, block) << (Scale::BYTES == 1 ? 23 : 16));
    return part;
  }

  static DEVICE float2 term(int products, float scale, float, float input_scale) {
    return make_float2(products, __fmul_rn(scale, input_scale));
  }

  DEVICE float scale(unsigned down, unsigned across) const { return Scale::value(scale_bits(down, across)); }

  DEVICE unsigned scale_bits(unsigned down, unsigned across) const {
    const unsigned char* from = scales + (int64)down * SCALE_BYTES + across * Scale::BYTES;
    unsigned bits = 0;
    if constexpr (ALIGNED) {
      load_words<Scale::BYTES>(from, &bits);
    } else {
#pragma unroll
      for (int i = 0; i < Scale::BYTES; ++i) bits |= (unsigned)from[i] << 8 * i;
    }
    return bits;
  }
};

// Writes a row as f32, by a team of MEMBERS threads that take V numbers at a time.
template <int MEMBERS, int LEN, int V, typename Row>
DEVICE void unpack_row(const Row row, float* numbers) {
#pragma unroll 1
  for (int first = threadIdx.x % MEMBERS * V; first < LEN; first += MEMBERS * V) {
    float x[V];
    row.read(0, first, x);
    if constexpr (V == 4) {
      *reinterpret_cast<float4*>(numbers + first) = make_float4(x[0], x[1], x[2], x[3]);
    } else {
      numbers[first] = x[0];
    }
  }
}

// The least magnitude that a block counts as, which keeps the scale of zeros above zero.
template <typename Code, typename Scale> constexpr float LEAST_SIZE = 1e-4f;
template <typename Scale> constexpr float LEAST_SIZE<E2M1, Scale> = 6 * 0x1p-126f;
template <> constexpr float LEAST_SIZE<E2M1, E4M3> = 6 * 0x1p-9f;

// Rounds a row to codes and scales, by a team of MEMBERS threads. LANES of them share a block, and take its numbers in
// pairs, so that no two write one byte.
template <int MEMBERS, int LANES, typename Code, typename Scale, int LEN, int BLOCK>
DEVICE void pack_row(const float* numbers, unsigned char* codes, unsigned char* scales) {
  const int member = threadIdx.x % MEMBERS;
#pragma unroll 1
  for (int first_block = 0; first_block * BLOCK < LEN; first_block += MEMBERS / LANES) {
    const int block = first_block + member / LANES;
    const int first = block * BLOCK + member % LANES * 2, end = min(LEN, (block + 1) * BLOCK);
    const auto second = [&](int i) { return LEN % 2 == 0 || i + 1 < LEN ? numbers[i + 1] : 0.0f; };

    float size = LEAST_SIZE<Code, Scale>;
#pragma unroll 1
    for (int i = first; i < end; i += 2 * LANES) size = maximum(size, maximum(fabsf(numbers[i]), fabsf(second(i))));
    const unsigned bits = Scale::scale_for(__fdiv_rn(across_lanes<maximum, 1, LANES>(size), Code::LARGEST));
    if (member % LANES == 0 && first < end) {
#pragma unroll
      for (int i = 0; i < Scale::BYTES; ++i) scales[block * Scale::BYTES + i] = bits >> 8 * i;
    }

    const float scale = Scale::value(bits);
#pragma unroll 1
    for (int i = first; i < end; i += 2 * LANES) {
      const unsigned low = Code::encode(__fdiv_rn(numbers[i], scale)), high = Code::encode(__fdiv_rn(second(i), scale));
      if constexpr (Code::BITS == 4) {
        codes[i / 2] = high << 4 | low;
      } else {
        codes[i] = low;
        if (LEN % 2 == 0 || i + 1 < LEN) codes[i + 1] = high;
      }
    }
  }
}

