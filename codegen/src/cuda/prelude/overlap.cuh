// The wait and the prefetches with which a launch overlaps the one before it.

// Waits until the previous launch has finished and its writes are visible, and then lets the next one start. Every
// thread calls this at some time, so the end of a launch implies the end of all earlier ones.
DEVICE void follow_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Prefetches BYTES into the L2 cache. They are whole, aligned pieces of 16 bytes.
template <int BYTES>
DEVICE void prefetch_line(const void* line) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(line), "n"(BYTES));
#else
#pragma unroll 1
  for (int byte = 0; byte < BYTES; byte += 128) asm volatile("prefetch.global.L2 [%0];" :: "l"((const char*)line + byte));
#endif
}

// Prefetches the first BYTES of LINES lines. A warp issues its lanes' requests in turn, so neighbouring lines go to
// different warps.
template <int LINES, int BYTES>
DEVICE void prefetch(const void* first, int stride) {
  constexpr int PIECE = __CUDA_ARCH__ >= 900 ? BYTES : 128, PIECES = parts_of(BYTES, PIECE);
#pragma unroll 1
  for (int e = lane() * WARPS + warp(); e < LINES * PIECES; e += THREADS) {
    prefetch_line<PIECE>((const char*)first + (int64)(e / PIECES) * stride + e % PIECES * PIECE);
  }
}

// Prefetches this `member`'s share of `count` entries of a KV cache.
template <int MEMBERS, int BYTES, typename KeyAt>
DEVICE void prefetch_entries(int count, int member, const KeyAt key_at) {
#pragma unroll 1
  for (int nth = member * THREADS + thread(); nth < count; nth += MEMBERS * THREADS) prefetch_line<BYTES>(key_at(nth));
}
