// The encodings of GGUF files, whose blocks have their scales among their codes.
//
// Each type decodes one octet of a block: eight neighbouring numbers, which always share a scale. The grids of the
// I-quants are defined before the entry points that need them.

namespace ggml {

// The bytes of one block, which starts at an even address unless its size is odd.
struct Block {
  const unsigned char* bytes;

  DEVICE unsigned u8(int at) const { return bytes[at]; }
  DEVICE unsigned u16(int at) const { return *reinterpret_cast<const unsigned short*>(bytes + at); }
  DEVICE unsigned u32(int at) const { return u16(at) | u16(at + 2) << 16; }
  DEVICE float half(int at) const { return widened(u16(at)); }

  static DEVICE float widened(unsigned bits) {
    float both[2];
    unpack((const f16*)nullptr, bits, both);
    return both[0];
  }
};

// Eight codes, a byte each.
struct Octet {
  unsigned words[2];

  // From each of eight bytes, the `count` bits that start at `bit`.
  static DEVICE Octet cut(Block block, int at, int bit, int count) {
    const unsigned mask = ((1u << count) - 1) * 0x01010101u;
    return {{block.u32(at) >> bit & mask, block.u32(at + 4) >> bit & mask}};
  }

  // One bit of `byte` in each code.
  static DEVICE Octet spread(unsigned byte) {
    return {{(byte & 15) * 0x00204081u & 0x01010101u, (byte >> 4) * 0x00204081u & 0x01010101u}};
  }

  DEVICE Octet below(Octet high, int bits) const {
    return {{words[0] | high.words[0] << bits, words[1] | high.words[1] << bits}};
  }

  // Replaces each nibble by its level in a `Codebook`.
  template <typename Levels>
  DEVICE Octet levels() const {
    const auto of = [](unsigned word) { return Levels::levels(__byte_perm(word | word >> 4, 0, 0x4420)); };
    return {{of(words[0]), of(words[1])}};
  }

  // Gives `scale * (code - bias) + offset`, for signed codes.
  DEVICE void scaled(float scale, int bias, float offset, float (&to)[8]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) to[i] = fmaf(scale, ((int)(words[i / 4] << (24 - i % 4 * 8)) >> 24) - bias, offset);
  }
};

// The low four bits of an octet of 32 numbers, whose sixteen bytes start at `at`.
DEVICE Octet nibbles(Block block, int at, int octet) { return Octet::cut(block, at + octet % 2 * 8, octet / 2 * 4, 4); }

// COUNT bits of an octet, where each RUN of bytes is filled from its lowest bits up.
template <int RUN, int COUNT>
DEVICE Octet striped(Block block, int at, int octet) {
  constexpr int ACROSS = RUN / 8, PER_RUN = ACROSS * 8 / COUNT;
  return Octet::cut(block, at + octet / PER_RUN * RUN + octet % ACROSS * 8, octet % PER_RUN / ACROSS * COUNT, COUNT);
}

// A scale and a minimum of Q4_K or Q5_K.
DEVICE void with_six_bit_scales(Block block, int octet, Octet codes, float (&to)[8]) {
  const int group = octet / 4;
  const unsigned a = block.u8(4 + group % 4), b = block.u8(8 + group % 4), c = block.u8(12 + group % 4);
  const unsigned scale = group < 4 ? a & 63 : (c & 15) | a >> 6 << 4, minimum = group < 4 ? b & 63 : c >> 4 | b >> 6 << 4;
  codes.scaled(block.half(0) * scale, 0, -block.half(2) * minimum, to);
}

// Seven signs, and an eighth that makes an even number of them negative.
DEVICE unsigned with_parity(unsigned seven) { return (seven & 127) | (__popc(seven & 127) & 1) << 7; }

// Gives levels from a table of eight bytes. `indices` has a field of BITS for each number.
template <int BITS>
DEVICE void signed_levels(float scale, unsigned indices, unsigned low, unsigned high, unsigned signs, float (&to)[8]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float size = scale * (__byte_perm(low, high, indices >> BITS * i & (BITS == 2 ? 3 : 7)) & 0xff);
    to[i] = signs >> i & 1 ? -size : size;
  }
}

DEVICE void iq2(Block block, unsigned scale, unsigned point, unsigned signs, float (&to)[8]) {
  signed_levels<2>(block.half(0) * 0.125f * (2 * (scale & 15) + 1), point, 0x002b1908u, 0, signs, to);
}

DEVICE void iq1(float factor, unsigned scale, unsigned point, bool is_lowered, float (&to)[8]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) to[i] = factor * (2 * (scale & 7) + 1) * ((point >> 2 * i & 3) - (is_lowered ? 1.125f : 0.875f));
}

struct Q4_0 {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) { nibbles(block, 2, octet).scaled(block.half(0), 8, 0, to); }
};

struct Q4_1 {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    nibbles(block, 4, octet).scaled(block.half(0), 0, block.half(2), to);
  }
};

struct Q5_0 {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    nibbles(block, 6, octet).below(Octet::spread(block.u8(2 + octet)), 4).scaled(block.half(0), 16, 0, to);
  }
};

struct Q5_1 {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    nibbles(block, 8, octet).below(Octet::spread(block.u8(4 + octet)), 4).scaled(block.half(0), 0, block.half(2), to);
  }
};

struct Q8_0 {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    Octet::cut(block, 2 + 8 * octet, 0, 8).scaled(block.half(0), 0, 0, to);
  }
};

template <typename Levels>
struct IQ4_NL {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    nibbles(block, 2, octet).template levels<Levels>().scaled(block.half(0), 0, 0, to);
  }
};

template <typename Levels>
struct MXFP4 {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    Octet codes{};
#pragma unroll
    for (int i = 0; i < 8; ++i) codes.words[i / 4] |= (block.u8(1 + octet % 2 * 8 + i) >> octet / 2 * 4 & 15) << i % 4 * 8;
    const unsigned exponent = block.u8(0);
    codes.levels<Levels>().scaled(__uint_as_float(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23), 0, 0, to);
  }
};

struct Q2_K {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    const unsigned both = block.u8(octet / 2);
    striped<32, 2>(block, 16, octet).scaled(block.half(80) * (both & 15), 0, -block.half(82) * (both >> 4), to);
  }
};

struct Q3_K {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    const int group = octet / 2;
    const int scale = (block.u8(96 + group % 8) >> group / 8 * 4 & 15) | (block.u8(104 + group % 4) >> group / 4 * 2 & 3) << 4;
    striped<32, 2>(block, 32, octet).below(striped<32, 1>(block, 0, octet), 2).scaled(block.half(108) * (scale - 32), 4, 0, to);
  }
};

struct Q4_K {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    with_six_bit_scales(block, octet, striped<32, 4>(block, 16, octet), to);
  }
};

struct Q5_K {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    with_six_bit_scales(block, octet, striped<32, 4>(block, 48, octet).below(striped<32, 1>(block, 16, octet), 4), to);
  }
};

struct Q6_K {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    const float scale = block.half(208) * (signed char)block.u8(192 + octet / 2);
    striped<64, 4>(block, 0, octet).below(striped<32, 2>(block, 128, octet), 4).scaled(scale, 32, 0, to);
  }
};

template <typename Levels>
struct IQ4_XS {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    const int group = octet / 4;
    const int scale = (block.u8(4 + group / 2) >> group % 2 * 4 & 15) | (block.u16(2) >> 2 * group & 3) << 4;
    striped<16, 4>(block, 8, octet).template levels<Levels>().scaled(block.half(0) * (scale - 32), 0, 0, to);
  }
};

template <const unsigned short* GRID>
struct IQ1_S {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    const unsigned rest = block.u16(34 + octet / 4 * 2);
    iq1(block.half(0), rest >> 12, GRID[block.u8(2 + octet) | (rest >> octet % 4 * 3 & 7) << 8], rest >> 15, to);
  }
};

template <const unsigned short* GRID>
struct IQ1_M {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    unsigned factor = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) factor |= block.u16(48 + 2 * i) >> 12 << 4 * i;
    const unsigned high = block.u8(32 + octet / 2) >> octet % 2 * 4, scale = block.u16(48 + octet / 8 * 2) >> octet / 2 % 4 * 3;
    iq1(Block::widened(factor), scale, GRID[block.u8(octet) | (high & 7) << 8], high & 8, to);
  }
};

template <const unsigned short* GRID>
struct IQ2_XXS {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    const unsigned at = 2 + octet / 4 * 8, rest = block.u32(at + 4);
    iq2(block, rest >> 28, GRID[block.u8(at + octet % 4)], with_parity(rest >> octet % 4 * 7), to);
  }
};

template <const unsigned short* GRID>
struct IQ2_XS {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    const unsigned code = block.u16(2 + 2 * octet);
    iq2(block, block.u8(66 + octet / 4) >> octet / 2 % 2 * 4, GRID[code & 511], with_parity(code >> 9), to);
  }
};

template <const unsigned short* GRID>
struct IQ2_S {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    const unsigned point = block.u8(2 + octet) | (block.u8(66 + octet / 4) >> octet % 4 * 2 & 3) << 8;
    iq2(block, block.u8(74 + octet / 4) >> octet / 2 % 2 * 4, GRID[point], block.u8(34 + octet), to);
  }
};

template <const unsigned short* GRID>
struct IQ3_XXS {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    const unsigned rest = block.u32(66 + octet / 4 * 4);
    const unsigned indices = GRID[block.u8(2 + 2 * octet)] | GRID[block.u8(3 + 2 * octet)] << 16;
    const float scale = block.half(0) * 0.25f * (2 * (rest >> 28) + 1);
    signed_levels<4>(scale, indices, 0x1c140c04u, 0x3e342c24u, with_parity(rest >> octet % 4 * 7), to);
  }
};

template <const unsigned short* GRID>
struct IQ3_S {
  static DEVICE void decode(Block block, int octet, float (&to)[8]) {
    const unsigned high = block.u8(66 + octet / 4) >> octet % 4 * 2, scale = block.u8(106 + octet / 8) >> octet / 4 % 2 * 4 & 15;
    const unsigned indices = GRID[block.u8(2 + 2 * octet) | (high & 1) << 8] | GRID[block.u8(3 + 2 * octet) | (high & 2) << 7] << 16;
    signed_levels<4>(block.half(0) * (2 * scale + 1), indices, 0x07050301u, 0x0f0d0b09u, block.u8(74 + octet), to);
  }
};

}  // namespace ggml

// A matrix of such blocks, with rows of LEN numbers, from some row and column on. It stands in for a `Packed`.
template <typename Type, int BYTES, int LEN, int, int COLUMNS, bool>
struct Blocks {
  const unsigned char* codes;
  const unsigned char* scales;
  unsigned first_row, first_column;

  // Decodes V numbers, which must lie in one octet at a multiple of V.
  template <int V>
  DEVICE void read(unsigned row, unsigned column, float (&to)[V]) const {
    column += first_column;
    float numbers[8];
    const ggml::Block block{codes + ((int64)(row + first_row) * (LEN / COLUMNS) + column / COLUMNS) * BYTES};
    Type::decode(block, column % COLUMNS / 8, numbers);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < V || i / V == column % 8 / V) to[i % V] = numbers[i];
    }
  }
};

