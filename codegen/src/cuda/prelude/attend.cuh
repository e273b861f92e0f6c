// A causal online softmax without tensor cores, by the whole block, for rows at consecutive positions. It serves the
// entries that flash attention cannot read. A row has HEADS queries that share their keys, and the state holds QUERIES
// in all. The block must synchronise after each method. IN_F16 rounds queries, keys and values to that format.
template <int QUERIES, int HEADS, int KEY_WIDTH, int VALUE_WIDTH, bool IN_F16>
struct Softmax {
  static constexpr int PAGE = 2 * WARP;
  // The number of lanes that share a key. Together they read 128 adjacent bytes.
  static constexpr int TEAM = 8;
  // The number of queries that use a key while it is in registers.
  static constexpr int SHARING = QUERIES < 4 ? QUERIES : 4;

  float* state;
  int count;
  int position;
  float scale;

  static DEVICE float rounded(float x) { return IN_F16 ? widen(to_f16(x)) : x; }

  DEVICE float* queries() const { return state; }
  DEVICE float* means() const { return queries() + QUERIES * KEY_WIDTH; }
  DEVICE float* scores() const { return means() + QUERIES * VALUE_WIDTH; }
  DEVICE float* largest() const { return scores() + QUERIES * PAGE; }
  DEVICE float* totals() const { return largest() + QUERIES; }
  DEVICE float* fading() const { return totals() + QUERIES; }

  DEVICE void begin(const float* from, int row_stride, int head_stride) const {
    for (int e = thread(); e < count * KEY_WIDTH; e += THREADS) {
      const int query = e / KEY_WIDTH;
      queries()[e] = rounded(from[query / HEADS * row_stride + query % HEADS * head_stride + e % KEY_WIDTH]);
    }
    for (int e = thread(); e < count * VALUE_WIDTH; e += THREADS) means()[e] = 0.0f;
    for (int query = thread(); query < count; query += THREADS) {
      largest()[query] = -infinity();
      totals()[query] = 0.0f;
    }
  }

  // Adds the keys and values of `keys_here` positions, from `first_key` on.
  template <int KEY_V, int VALUE_V, typename T>
  DEVICE void add(const T* keys, int key_stride, const T* values, int value_stride, int keys_here,
                  int first_key) const {
    score<KEY_V>(keys, key_stride, keys_here);
    __syncthreads();
    weigh(keys_here, first_key);
    __syncthreads();
    mix<VALUE_V>(values, value_stride, keys_here, first_key);
  }

  template <bool WITH_LOG_SUM>
  DEVICE void finish(float* output, int row_stride, int head_stride) const {
    constexpr int WIDTH = VALUE_WIDTH + WITH_LOG_SUM;
    for (int e = thread(); e < count * WIDTH; e += THREADS) {
      const int query = e / WIDTH, i = e % WIDTH;
      const float total = totals()[query];
      float result;
      if (i < VALUE_WIDTH) {
        result = total == 0.0f ? 0.0f : means()[query * VALUE_WIDTH + i] / total;
      } else {
        result = total == 0.0f ? -3.40282347e38f : largest()[query] + logf(total);
      }
      output[query / HEADS * row_stride + query % HEADS * head_stride + i] = result;
    }
  }

  // How many of these keys a query sees. It may be negative.
  DEVICE int visible(int query, int keys_here, int first_key) const {
    return min(keys_here, position + query / HEADS + 1 - first_key);
  }

  template <int V, typename T>
  DEVICE void score(const T* keys, int stride, int keys_here) const {
    for (int first = warp() * (WARP / TEAM); first < keys_here; first += THREADS / TEAM) {
      const int key = first + lane() / TEAM;
      for (int query = 0; query < count; query += SHARING) {
        float sums[SHARING] = {};
        if (key < keys_here) {
#pragma unroll 1
          for (int d = lane() % TEAM * V; d < KEY_WIDTH; d += TEAM * V) {
            float k[V];
            load(keys + key * stride + d, k);
#pragma unroll
            for (int s = 0; s < SHARING; ++s) {
              float q[V];
              load(queries() + min(query + s, count - 1) * KEY_WIDTH + d, q);
#pragma unroll
              for (int i = 0; i < V; ++i) sums[s] = fmaf(q[i], rounded(k[i]), sums[s]);
            }
          }
        }
#pragma unroll
        for (int s = 0; s < SHARING; ++s) {
          const float product = across_lanes<sum, 1, TEAM>(sums[s]);
          if (lane() % TEAM == 0 && key < keys_here && query + s < count) {
            scores()[(query + s) * PAGE + key] = product * scale;
          }
        }
      }
    }
  }

  // Turns scores into softmax weights, a query to a warp, and records the factor that rescales the earlier sums.
  DEVICE void weigh(int keys_here, int first_key) const {
    for (int query = warp(); query < count; query += WARPS) {
      float* const own = scores() + query * PAGE + lane();
      const int seen = visible(query, keys_here, first_key);
      const float low = lane() < seen ? own[0] : -infinity(), high = lane() + WARP < seen ? own[WARP] : -infinity();
      const float before = largest()[query];
      const float after = maximum(before, across_lanes<maximum>(maximum(low, high)));
      const float shift = after == -infinity() ? 0.0f : after;
      const float low_weight = expf(low - shift), high_weight = expf(high - shift), fade = expf(before - shift);
      const float added = across_lanes<sum>(low_weight + high_weight);
      own[0] = low_weight;
      own[WARP] = high_weight;
      __syncwarp();
      if (lane() == 0) {
        largest()[query] = after;
        totals()[query] = totals()[query] * fade + added;
        fading()[query] = fade;
      }
    }
  }

  template <int V, typename T>
  DEVICE void mix(const T* values, int stride, int keys_here, int first_key) const {
    for (int e = thread(); e < count * (VALUE_WIDTH / V); e += THREADS) {
      const int query = e / (VALUE_WIDTH / V), column = e % (VALUE_WIDTH / V) * V;
      const int seen = visible(query, keys_here, first_key);
      float sums[V] = {};
#pragma unroll 4
      for (int key = 0; key < seen; ++key) {
        float value[V];
        load(values + key * stride + column, value);
        const float weight = scores()[query * PAGE + key];
#pragma unroll
        for (int i = 0; i < V; ++i) sums[i] = fmaf(weight, rounded(value[i]), sums[i]);
      }
      float* const mean = means() + query * VALUE_WIDTH + column;
      const float fade = fading()[query];
#pragma unroll
      for (int i = 0; i < V; ++i) mean[i] = fmaf(mean[i], fade, sums[i]);
    }
  }
};

