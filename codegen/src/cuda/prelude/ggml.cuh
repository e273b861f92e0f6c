// The encodings of GGUF files, whose blocks have their scales among their codes.
//
// Each type decodes one octet of a block: eight neighbouring numbers, which always share a scale. The grids of the
// I-quants are defined before the entry points that need them.

namespace ggml {

// The bytes of one block. Its address is a multiple of two, or of four, if its size is.
struct Block {
  const unsigned char* bytes;
  int size;

  DEVICE unsigned u8(int at) const { return bytes[at]; }
  DEVICE unsigned u16(int at) const { return *reinterpret_cast<const unsigned short*>(bytes + at); }
  DEVICE unsigned u32(int at) const { return size % 4 ? u16(at) | u16(at + 2) << 16 : *reinterpret_cast<const unsigned*>(bytes + at); }
  DEVICE float half(int at) const { return widened(u16(at)); }

  static DEVICE float widened(unsigned bits) {
    float both[2];
    unpack((const f16*)nullptr, bits, both);
    return both[0];
  }
};

// Eight numbers, each `scale * code + offset` for a signed byte of `words`.
struct Scaled {
  unsigned words[2];
  float scale, offset;

  DEVICE float operator[](int i) const { return fmaf(scale, (int)(words[i / 4] << (24 - i % 4 * 8)) >> 24, offset); }
};

// The base of each decoder. It says into how many groups, each with a scale of its own, 32 numbers fall, and whether
// those groups have offsets.
template <int COUNT, bool OFFSETS = false>
struct Form {
  static constexpr int GROUPS = COUNT;
  static constexpr bool HAS_OFFSETS = OFFSETS;
};

// Eight codes, a byte each.
struct Octet {
  unsigned words[2];

  // Takes from each of eight bytes the `count` bits that start at `bit`.
  static DEVICE Octet cut(Block block, int at, int bit, int count) {
    const unsigned mask = ((1u << count) - 1) * 0x01010101u;
    return {{block.u32(at) >> bit & mask, block.u32(at + 4) >> bit & mask}};
  }

  // Puts one bit of `byte` in each code.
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

  // Gives `scale * (code - bias) + offset`. Codes are signed, and below 128 if there is a bias.
  DEVICE Scaled scaled(float scale, int bias, float offset) const {
    const auto less = [&](unsigned word) { return bias ? ((word | 0x80808080u) - bias * 0x01010101u) ^ 0x80808080u : word; };
    return {{less(words[0]), less(words[1])}, scale, offset};
  }
};

// The low four bits of an octet of 32 numbers, whose sixteen bytes start at `at`.
DEVICE Octet nibbles(Block block, int at, int octet) { return Octet::cut(block, at + octet % 2 * 8, octet / 2 * 4, 4); }

// Reads COUNT bits of each code of an octet, in a layout where each RUN of bytes is filled from its lowest bits up.
template <int RUN, int COUNT>
DEVICE Octet striped(Block block, int at, int octet) {
  constexpr int ACROSS = RUN / 8, PER_RUN = ACROSS * 8 / COUNT;
  return Octet::cut(block, at + octet / PER_RUN * RUN + octet % ACROSS * 8, octet % PER_RUN / ACROSS * COUNT, COUNT);
}

// Applies the six-bit scale and minimum of Q4_K or Q5_K to `codes`.
DEVICE Scaled with_six_bit_scales(Block block, int octet, Octet codes) {
  const int group = octet / 4;
  const unsigned a = block.u8(4 + group % 4), b = block.u8(8 + group % 4), c = block.u8(12 + group % 4);
  const unsigned scale = group < 4 ? a & 63 : (c & 15) | a >> 6 << 4, minimum = group < 4 ? b & 63 : c >> 4 | b >> 6 << 4;
  return codes.scaled(block.half(0) * scale, 0, -block.half(2) * minimum);
}

// Extends seven sign bits with an eighth that makes an even number of them negative.
DEVICE unsigned with_parity(unsigned seven) { return (seven & 127) | (__popc(seven & 127) & 1) << 7; }

// Gives levels from a table of eight bytes. `indices` has a field of BITS for each number.
template <int BITS>
DEVICE Octet looked_up(unsigned indices, unsigned low, unsigned high) {
  const auto four = [&](unsigned fields) {
    // Fields of two bits move apart, into the nibbles that choose bytes.
    if constexpr (BITS == 2) fields = (fields & 0xf) | (fields & 0xf0) << 4, fields = (fields | fields << 2) & 0x3333;
    return __byte_perm(low, high, fields & 0x7777);
  };
  return {{four(indices), four(indices >> 4 * BITS)}};
}

// Negates the levels whose bits are set in `signs`. No level is zero, so no carry leaves its byte.
DEVICE Scaled with_signs(Octet levels, unsigned signs, float scale) {
  const Octet ones = Octet::spread(signs);
  const auto of = [&](int i) { return (levels.words[i] ^ ones.words[i] * 255) + ones.words[i]; };
  return {{of(0), of(1)}, scale, 0};
}

DEVICE Scaled iq2(Block block, unsigned scale, unsigned point, unsigned signs) {
  return with_signs(looked_up<2>(point, 0x002b1908u, 0), signs, block.half(0) * 0.125f * (2 * (scale & 15) + 1));
}

// Decodes an octet of IQ1_S or IQ1_M. The levels are -1, 0 and 1, all raised or lowered by an eighth, and the table has
// them in eighths.
DEVICE Scaled iq1(float factor, unsigned scale, unsigned point, bool is_lowered) {
  return looked_up<2>(point, is_lowered ? 0x0f07fff7u : 0x110901f9u, 0).scaled(factor * 0.125f * (2 * (scale & 7) + 1), 0, 0);
}

struct Q4_0 : Form<1> {
  static DEVICE Scaled decode(Block block, int octet) { return nibbles(block, 2, octet).scaled(block.half(0), 8, 0); }
};

struct Q4_1 : Form<1, true> {
  static DEVICE Scaled decode(Block block, int octet) {
    return nibbles(block, 4, octet).scaled(block.half(0), 0, block.half(2));
  }
};

struct Q5_0 : Form<1> {
  static DEVICE Scaled decode(Block block, int octet) {
    return nibbles(block, 6, octet).below(Octet::spread(block.u8(2 + octet)), 4).scaled(block.half(0), 16, 0);
  }
};

struct Q5_1 : Form<1, true> {
  static DEVICE Scaled decode(Block block, int octet) {
    return nibbles(block, 8, octet).below(Octet::spread(block.u8(4 + octet)), 4).scaled(block.half(0), 0, block.half(2));
  }
};

struct Q8_0 : Form<1> {
  static DEVICE Scaled decode(Block block, int octet) {
    return Octet::cut(block, 2 + 8 * octet, 0, 8).scaled(block.half(0), 0, 0);
  }
};

template <typename Levels>
struct IQ4_NL : Form<1> {
  static DEVICE Scaled decode(Block block, int octet) {
    return nibbles(block, 2, octet).template levels<Levels>().scaled(block.half(0), 0, 0);
  }
};

template <typename Levels>
struct MXFP4 : Form<1> {
  static DEVICE Scaled decode(Block block, int octet) {
    Octet codes{};
#pragma unroll
    for (int i = 0; i < 8; ++i) codes.words[i / 4] |= (block.u8(1 + octet % 2 * 8 + i) >> octet / 2 * 4 & 15) << i % 4 * 8;
    const unsigned exponent = block.u8(0);
    return codes.levels<Levels>().scaled(__uint_as_float(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23), 0, 0);
  }
};

struct Q2_K : Form<2, true> {
  static DEVICE Scaled decode(Block block, int octet) {
    const unsigned both = block.u8(octet / 2);
    return striped<32, 2>(block, 16, octet).scaled(block.half(80) * (both & 15), 0, -block.half(82) * (both >> 4));
  }
};

struct Q3_K : Form<2> {
  static DEVICE Scaled decode(Block block, int octet) {
    const int group = octet / 2;
    const int scale = (block.u8(96 + group % 8) >> group / 8 * 4 & 15) | (block.u8(104 + group % 4) >> group / 4 * 2 & 3) << 4;
    return striped<32, 2>(block, 32, octet).below(striped<32, 1>(block, 0, octet), 2).scaled(block.half(108) * (scale - 32), 4, 0);
  }
};

struct Q4_K : Form<1, true> {
  static DEVICE Scaled decode(Block block, int octet) {
    return with_six_bit_scales(block, octet, striped<32, 4>(block, 16, octet));
  }
};

struct Q5_K : Form<1, true> {
  static DEVICE Scaled decode(Block block, int octet) {
    return with_six_bit_scales(block, octet, striped<32, 4>(block, 48, octet).below(striped<32, 1>(block, 16, octet), 4));
  }
};

struct Q6_K : Form<2> {
  static DEVICE Scaled decode(Block block, int octet) {
    const float scale = block.half(208) * (signed char)block.u8(192 + octet / 2);
    return striped<64, 4>(block, 0, octet).below(striped<32, 2>(block, 128, octet), 4).scaled(scale, 32, 0);
  }
};

template <typename Levels>
struct IQ4_XS : Form<1> {
  static DEVICE Scaled decode(Block block, int octet) {
    const int group = octet / 4;
    const int scale = (block.u8(4 + group / 2) >> group % 2 * 4 & 15) | (block.u16(2) >> 2 * group & 3) << 4;
    return striped<16, 4>(block, 8, octet).template levels<Levels>().scaled(block.half(0) * (scale - 32), 0, 0);
  }
};

template <const unsigned short* GRID>
struct IQ1_S : Form<1> {
  static DEVICE Scaled decode(Block block, int octet) {
    const unsigned rest = block.u16(34 + octet / 4 * 2);
    return iq1(block.half(0), rest >> 12, GRID[block.u8(2 + octet) | (rest >> octet % 4 * 3 & 7) << 8], rest >> 15);
  }
};

template <const unsigned short* GRID>
struct IQ1_M : Form<2> {
  static DEVICE Scaled decode(Block block, int octet) {
    unsigned factor = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) factor |= block.u16(48 + 2 * i) >> 12 << 4 * i;
    const unsigned high = block.u8(32 + octet / 2) >> octet % 2 * 4, scale = block.u16(48 + octet / 8 * 2) >> octet / 2 % 4 * 3;
    return iq1(Block::widened(factor), scale, GRID[block.u8(octet) | (high & 7) << 8], high & 8);
  }
};

template <const unsigned short* GRID>
struct IQ2_XXS : Form<1> {
  static DEVICE Scaled decode(Block block, int octet) {
    const unsigned at = 2 + octet / 4 * 8, rest = block.u32(at + 4);
    return iq2(block, rest >> 28, GRID[block.u8(at + octet % 4)], with_parity(rest >> octet % 4 * 7));
  }
};

template <const unsigned short* GRID>
struct IQ2_XS : Form<2> {
  static DEVICE Scaled decode(Block block, int octet) {
    const unsigned code = block.u16(2 + 2 * octet);
    return iq2(block, block.u8(66 + octet / 4) >> octet / 2 % 2 * 4, GRID[code & 511], with_parity(code >> 9));
  }
};

template <const unsigned short* GRID>
struct IQ2_S : Form<2> {
  static DEVICE Scaled decode(Block block, int octet) {
    const unsigned point = block.u8(2 + octet) | (block.u8(66 + octet / 4) >> octet % 4 * 2 & 3) << 8;
    return iq2(block, block.u8(74 + octet / 4) >> octet / 2 % 2 * 4, GRID[point], block.u8(34 + octet));
  }
};

template <const unsigned short* GRID>
struct IQ3_XXS : Form<1> {
  static DEVICE Scaled decode(Block block, int octet) {
    const unsigned rest = block.u32(66 + octet / 4 * 4);
    const unsigned indices = GRID[block.u8(2 + 2 * octet)] | GRID[block.u8(3 + 2 * octet)] << 16;
    const float scale = block.half(0) * 0.25f * (2 * (rest >> 28) + 1);
    return with_signs(looked_up<4>(indices, 0x1c140c04u, 0x3e342c24u), with_parity(rest >> octet % 4 * 7), scale);
  }
};

template <const unsigned short* GRID>
struct IQ3_S : Form<1> {
  static DEVICE Scaled decode(Block block, int octet) {
    const unsigned high = block.u8(66 + octet / 4) >> octet % 4 * 2, scale = block.u8(106 + octet / 8) >> octet / 4 % 2 * 4 & 15;
    const unsigned indices = GRID[block.u8(2 + 2 * octet) | (high & 1) << 8] | GRID[block.u8(3 + 2 * octet) | (high & 2) << 7] << 16;
    return with_signs(looked_up<4>(indices, 0x07050301u, 0x0f0d0b09u), block.u8(74 + octet), block.half(0) * (2 * scale + 1));
  }
};

}  // namespace ggml

// A matrix of GGUF blocks, with rows of LEN numbers, from some row and column on. It has the interface of `Packed`.
template <typename Type, int BYTES, int LEN, int, int COLUMNS, bool>
struct Blocks {
  using Encoding = Type;
  static constexpr int BLOCK_BYTES = BYTES, BLOCK_COLUMNS = COLUMNS, ROW_BYTES = LEN / COLUMNS * BYTES;

  const unsigned char* codes;
  const unsigned char* scales;
  unsigned first_row, first_column;

  DEVICE void locate(const Blocks& of_each_lane, int lane) { codes = from_lane(of_each_lane.codes, lane); }

  // Decodes V numbers, which must lie in one octet at a multiple of V.
  template <int V>
  DEVICE void read(unsigned row, unsigned column, float (&to)[V]) const {
    column += first_column;
    const ggml::Scaled numbers = octet(row, column);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < V || i / V == column % 8 / V) to[i % V] = numbers[i];
    }
  }

  DEVICE ggml::Scaled octet(unsigned row, unsigned column) const {
    const ggml::Block block{codes + ((int64)(row + first_row) * (LEN / COLUMNS) + column / COLUMNS) * BYTES, BYTES};
    return Type::decode(block, column % COLUMNS / 8);
  }

  // The members from here on are those that `IntegerDot` needs.
  static constexpr int GROUPS = Type::GROUPS;
  static constexpr bool HAS_OFFSETS = Type::HAS_OFFSETS;
  static DEVICE float factor() { return 1.0f; }

  DEVICE Part part(unsigned row, int block) const {
    Part part;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const ggml::Scaled numbers = octet(row, 32 * block + 8 * i);
      part.words[2 * i] = numbers.words[0], part.words[2 * i + 1] = numbers.words[1];
      // The CPU takes a subnormal scale for zero.
      part.scales[i * GROUPS / 4] = fabsf(numbers.scale) < 0x1p-126f ? 0.0f : numbers.scale;
      part.offsets[i * GROUPS / 4] = numbers.offset;
    }
    return part;
  }

  static DEVICE float2 term(int products, float scale, float offsets, float input_scale) {
    return make_float2(HAS_OFFSETS ? fmaf(products, scale, offsets) : __fmul_rn(products, scale), input_scale);
  }
};

