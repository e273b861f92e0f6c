// output[r, c] = sum of input[r, d] * weights[c, d], by the whole block. V numbers are loaded at a time: the generator
// has shown that addresses, strides and lengths allow that. Weights are read through a `Plain` or a `Packed`.

template <typename T>
struct Plain {
  const T* numbers;
  int stride;

  template <int V>
  DEVICE void read(int row, int column, float (&to)[V]) const {
    load(numbers + (i64)row * stride + column, to);
  }
};

template <typename T>
DEVICE Plain<T> plain(const T* numbers, int stride) { return {numbers, stride}; }

// For few rows, and weights stored as [COLUMNS, DEPTH]. A warp streams a column, and uses it for ROWS rows.
template <int ROWS, int COLUMNS, int DEPTH, int V, typename I, typename W>
DEVICE void dot_streamed(const I* input, int input_stride, const W weights, float* output, int output_stride,
                         int rows) {
  for (int column = warp(); column < COLUMNS; column += WARPS) {
    for (int first = 0; first < rows; first += ROWS) {
      float sums[ROWS] = {};
#pragma unroll(ROWS > 1 ? 1 : V > 8 ? 2 : 4)
      for (int d = lane() * V; d < DEPTH; d += WARP * V) {
        float w[V];
        weights.read(column, d, w);
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
          if (ROWS > 1 && first + r >= rows) break;
          float x[V];
          load(input + (first + r) * input_stride + d, x);
#pragma unroll
          for (int i = 0; i < V; ++i) sums[r] = fmaf(x[i], w[i], sums[r]);
        }
      }
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const float total = across_lanes<sum>(sums[r]);
        if (lane() == 0 && first + r < rows) output[(first + r) * output_stride + column] = total;
      }
    }
  }
}

// For few rows, and weights stored as [DEPTH, COLUMNS]. A warp takes a strip of 16 columns, with some lanes across it
// and the others down. Where there are fewer strips than warps, several share one's depth and meet in `partial`.
template <int COLUMNS, int DEPTH, int V, typename W>
DEVICE void dot_streamed_transposed(const float* input, int input_stride, const W weights, float* output,
                                    int output_stride, int rows, float* partial) {
  constexpr int STRIP = 16, ACROSS = STRIP / V, DOWN = WARP / ACROSS;
  constexpr int STRIPS = COLUMNS <= STRIP ? 1 : COLUMNS <= 2 * STRIP ? 2 : COLUMNS <= 4 * STRIP ? 4 : WARPS;
  for (int row = 0; row < rows; ++row) {
#pragma unroll 1
    for (int first = 0; first < COLUMNS; first += STRIPS * STRIP) {
      const int within = lane() % ACROSS * V, column = first + warp() % STRIPS * STRIP + within;
      float sums[V] = {};
      if (column < COLUMNS) {
#pragma unroll 4
        for (int d = warp() / STRIPS * DOWN + lane() / ACROSS; d < DEPTH; d += WARPS / STRIPS * DOWN) {
          float w[V];
          weights.read(d, column, w);
          const float x = input[row * input_stride + d];
#pragma unroll
          for (int i = 0; i < V; ++i) sums[i] = fmaf(x, w[i], sums[i]);
        }
      }
#pragma unroll
      for (int i = 0; i < V; ++i) {
        const float total = across_lanes<sum, ACROSS>(sums[i]);
        if (lane() < ACROSS) partial[warp() * STRIP + within + i] = total;
      }
      __syncthreads();
      if (thread() < STRIPS * STRIP && first + thread() < COLUMNS) {
        float total = 0.0f;
        for (int e = thread(); e < WARPS * STRIP; e += STRIPS * STRIP) total += partial[e];
        output[row * output_stride + first + thread()] = total;
      }
      __syncthreads();
    }
  }
}

// A panel is [PANEL_DEPTH, PANEL] in shared memory. The padding spreads its transposing stores over the banks.
constexpr int PANEL = 64;
constexpr int PANEL_DEPTH = 32;
constexpr int PANEL_STRIDE = PANEL + 4;

// Fills a panel from a matrix of `count` rows that are DEPTH long, with zeros beyond those.
template <int V, int DEPTH, typename M>
DEVICE void fill_panel(float* panel, const M from, int count, int first, int first_d) {
  for (int e = thread(); e < PANEL * PANEL_DEPTH / V; e += THREADS) {
    const int row = e / (PANEL_DEPTH / V), d = e % (PANEL_DEPTH / V) * V;
    float x[V] = {};
    if (first + row < count && first_d + d < DEPTH) from.read(first + row, first_d + d, x);
#pragma unroll
    for (int i = 0; i < V; ++i) panel[(d + i) * PANEL_STRIDE + row] = x[i];
  }
}

// The same, from DEPTH rows that are `count` long.
template <int V, int DEPTH, typename M>
DEVICE void fill_panel_transposed(float* panel, const M from, int count, int first, int first_d) {
  for (int e = thread(); e < PANEL * PANEL_DEPTH / V; e += THREADS) {
    const int d = e / (PANEL / V), column = e % (PANEL / V) * V;
    float x[V] = {};
    if (first_d + d < DEPTH && first + column < count) from.read(first_d + d, first + column, x);
#pragma unroll
    for (int i = 0; i < V; ++i) panel[d * PANEL_STRIDE + column + i] = x[i];
  }
}

// For many rows. Both operands go through `panels`, and each thread keeps 4 x 4 sums.
template <bool TRANSPOSED, int COLUMNS, int DEPTH, int V, typename I, typename W>
DEVICE void dot_tiled(const I* input, int input_stride, const W weights, float* output, int output_stride, int rows,
                      float* panels) {
  float* const inputs = panels;
  float* const columns = panels + PANEL_DEPTH * PANEL_STRIDE;
  const int my_row = thread() / (PANEL / 4) * 4, my_column = thread() % (PANEL / 4) * 4;
  for (int row = 0; row < rows; row += PANEL) {
#pragma unroll 1
    for (int column = 0; column < COLUMNS; column += PANEL) {
      const bool is_needed = row + my_row < rows && column + my_column < COLUMNS;
      float sums[4][4] = {};
#pragma unroll 1
      for (int d = 0; d < DEPTH; d += PANEL_DEPTH) {
        fill_panel<TRANSPOSED ? 1 : V, DEPTH>(inputs, plain(input, input_stride), rows, row, d);
        if constexpr (TRANSPOSED) {
          fill_panel_transposed<V, DEPTH>(columns, weights, COLUMNS, column, d);
        } else {
          fill_panel<V, DEPTH>(columns, weights, COLUMNS, column, d);
        }
        __syncthreads();
        if (is_needed) {
#pragma unroll 4
          for (int k = 0; k < PANEL_DEPTH; ++k) {
            float x[4], w[4];
            load(inputs + k * PANEL_STRIDE + my_row, x);
            load(columns + k * PANEL_STRIDE + my_column, w);
#pragma unroll
            for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] = fmaf(x[i / 4], w[i % 4], sums[i / 4][i % 4]);
          }
        }
        __syncthreads();
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int r = row + my_row + i / 4, c = column + my_column + i % 4;
        if (r < rows && c < COLUMNS) output[r * output_stride + c] = sums[i / 4][i % 4];
      }
    }
  }
}

