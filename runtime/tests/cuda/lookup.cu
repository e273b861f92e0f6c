// A model whose logits for a token are that token's row of a matrix, times a constant.
//
// It also stores each position's number in the cache, and spoils the logits unless the tables agree with each other and
// the position before is stored already.

__device__ float* slot(float* cache, const unsigned* pages, int position) {
    return cache + pages[position / 64] * 64 + position % 64;
}

extern "C" __global__ void remember(float* cache, const unsigned* pages, const int* first_pages, const int* positions,
                                    const int* runs) {
    for (int row = threadIdx.x; row < runs[0]; row += blockDim.x) {
        *slot(cache, pages + first_pages[row], positions[row]) = positions[row];
    }
}

extern "C" __global__ void look_up(float* logits, const float* const* stack, const float* scale, const int* tokens,
                                   float* cache, const unsigned* pages, const int* first_pages, const int* positions,
                                   const int* runs) {
    int row = blockIdx.x;
    if (row >= runs[0]) return;
    int earlier = max(positions[row] - 1, 0);
    bool is_sound = *slot(cache, pages + first_pages[row], earlier) == earlier && runs[2 + runs[1]] == runs[0];
    const float* source = stack[1] + tokens[row] % 8 * VOCABULARY;
    for (int id = threadIdx.x; id < VOCABULARY; id += blockDim.x) {
        logits[row * VOCABULARY + id] = is_sound ? source[id] * *scale : __int_as_float(0x7fc00000);
    }
}

// Stores each row's token, position and row among all tokens as its entry of a ring.
extern "C" __global__ void keep_in_ring(int* ring, const int* ring_positions, const int* slots, const int* positions,
                                        const int* tokens, const int* token_rows, const int* runs) {
    for (int row = threadIdx.x; row < runs[0]; row += blockDim.x) {
        int* entry = ring + 3 * (slots[row] * *ring_positions + positions[row] % *ring_positions);
        entry[0] = tokens[row];
        entry[1] = positions[row];
        entry[2] = token_rows[row];
    }
}
