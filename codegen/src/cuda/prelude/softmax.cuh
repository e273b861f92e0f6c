// The parts that the forms of flash attention share: their entries, their queries and their sums.

// A set of KV-cache entries, of BYTES each. Its functions give the key, the value and the position of the nth entry.
// Unless keys and values lie APART, a value is the start of its key.
template <typename Format, int BYTES, bool PACKED, bool APART, typename KeyAt, typename ValueAt, typename PositionOf>
struct EntrySet {
  int count;
  KeyAt key_at;
  ValueAt value_at;
  PositionOf position_of;
};

template <typename Format, int BYTES, bool PACKED, bool APART, typename K, typename V, typename P>
DEVICE EntrySet<Format, BYTES, PACKED, APART, K, V, P> entry_set(int count, K key_at, V value_at, P position_of) {
  return {count, key_at, value_at, position_of};
}

// A strided array with a vector for each head of each row.
template <typename T>
struct ByHead {
  T* numbers;
  int row_stride, head_stride;
};

DEVICE float two_to(float x) { float r; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x)); return r; }

// The factor that rescales the sums of a softmax when their `largest` score becomes `most`.
DEVICE float fading(float largest, float most) { return most == largest ? 1.0f : two_to(largest - most); }

// The sums of a softmax over some entries, for a lane's two queries and its share of OCTETS times eight columns.
template <int OCTETS>
struct SoftmaxSums {
  // How many float4 a thread saves.
  static constexpr int SAVED = OCTETS + 1;

  float means[OCTETS][4] = {};
  // The largest score, scaled to base 2, and the lane's share of the denominator.
  float largest[2] = {-infinity(), -infinity()}, totals[2] = {};

  DEVICE void save(float4* saved) const {
#pragma unroll
    for (int i = 0; i < SAVED; ++i) saved[i * THREADS] = (*this)(i);
  }

  // The `nth` of the vectors that `save` writes.
  DEVICE float4 operator()(int nth) const {
    if (nth == OCTETS) return {largest[0], largest[1], totals[0], totals[1]};
    return {means[nth][0], means[nth][1], means[nth][2], means[nth][3]};
  }

  // Sets these sums to those over the entries of both `earlier` and `later`, which are called like `operator()` above.
  // Either may be this object. Joining sums over no entries changes no bit, on either side.
  template <typename Earlier, typename Later>
  DEVICE void join(const Earlier& earlier, const Later& later) {
    const float4 old = earlier(OCTETS), fresh = later(OCTETS);
    largest[0] = maximum(old.x, fresh.x), largest[1] = maximum(old.y, fresh.y);
    const float kept[2] = {fading(old.x, largest[0]), fading(old.y, largest[1])};
    const float share[2] = {fading(fresh.x, largest[0]), fading(fresh.y, largest[1])};
    const auto both = LAMBDA(int half, float a, float b) { return fmaf(b, share[half], __fmul_rn(a, kept[half])); };
    totals[0] = both(0, old.z, fresh.z), totals[1] = both(1, old.w, fresh.w);
#pragma unroll
    for (int i = 0; i < OCTETS; ++i) {
      const float4 a = earlier(i), b = later(i);
      means[i][0] = both(0, a.x, b.x), means[i][1] = both(0, a.y, b.y);
      means[i][2] = both(1, a.z, b.z), means[i][3] = both(1, a.w, b.w);
    }
  }
};

// A warp's share of an attention: 16 queries, and one of SLICES slices of their values' columns. Neighbouring warps
// have the same queries, unless they go BY_GROUPS, where the four warps of a wgmma have the same slice.
template <int HEADS, int VALUE_WIDTH, int SLICES, bool BY_GROUPS>
struct WarpQueries {
  static constexpr int QUERIES = 16 * WARPS / SLICES, VALUE_STEPS = parts_of(VALUE_WIDTH, 16 * SLICES);
  static constexpr float LOG2_E = 1.44269504f;
  using Sums = SoftmaxSums<2 * VALUE_STEPS>;

  // The warp's first query, and how many there are in all.
  int first, count;
  // The last position that the first row sees.
  int position;
  char* room;
  // The factor that turns the product of a query and a key into a score to base 2.
  float factor;
  Sums sums;

  static DEVICE int slice() { return BY_GROUPS ? uniform(warp()) / (QUERIES / 16) : warp() % SLICES; }
  static DEVICE int own_query() { return 16 * (BY_GROUPS ? uniform(warp()) % (QUERIES / 16) : uniform(warp()) / SLICES); }
  static DEVICE float shift_for(float largest) { return largest == -infinity() ? 0.0f : largest; }

  DEVICE int query(int half) const { return first + 8 * half + lane() / 4; }

  template <typename T>
  DEVICE T* of_query(const ByHead<T> all, int nth) const {
    const int own = min(nth, count - 1);
    return all.numbers + own / HEADS * all.row_stride + own % HEADS * all.head_stride;
  }

  // How many of `here` entries, at positions from `from` on, the `nth` query sees.
  DEVICE int seen_by(int nth, int here, int from) const { return min(here, position + nth / HEADS + 1 - from); }

  // Writes the results of some `sums`, which start with the warp's octet `first_octet`.
  template <bool WITH_LOG_SUM, int OCTETS, typename Sink>
  DEVICE void finish(const SoftmaxSums<OCTETS>& sums, int first_octet, const ByHead<float> output, const Sink sink) const {
    const int first_column = slice() * VALUE_STEPS * 16 + 8 * first_octet + lane() % 4 * 2;
    const float totals[2] = {across_lanes<sum, 1, 4>(sums.totals[0]), across_lanes<sum, 1, 4>(sums.totals[1])};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (query(half) >= count) continue;
      const float drained = two_to(__fmul_rn(sink(query(half) % HEADS), LOG2_E) - sums.largest[half]);
      const float total = totals[half], share = total == 0.0f ? 0.0f : 1.0f / (total + drained);
      float* const own = of_query(output, query(half));
#pragma unroll
      for (int i = 0; i < OCTETS; ++i) {
        const int column = first_column + 8 * i;
        const float2 pair = {sums.means[i][2 * half] * share, sums.means[i][2 * half + 1] * share};
        if constexpr (VALUE_WIDTH % (16 * SLICES) == 0 && !WITH_LOG_SUM) {
          *(float2*)(own + column) = pair;
        } else {
          if (column < VALUE_WIDTH) own[column] = pair.x;
          if (column + 1 < VALUE_WIDTH) own[column + 1] = pair.y;
        }
      }
      if (WITH_LOG_SUM && first_column == 0) {
        own[VALUE_WIDTH] = total == 0.0f ? -3.40282347e38f : __fmul_rn(sums.largest[half], 1.0f / LOG2_E) + logf(total);
      }
    }
  }
};
