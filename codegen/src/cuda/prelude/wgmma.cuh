// The asynchronous matrix products of sm_90 (wgmma), which a warpgroup of four warps starts together.

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool HAS_WGMMA = true;
#else
constexpr bool HAS_WGMMA = false;
#endif

// Lets a wgmma see what this thread has put in shared memory, once the block has synchronised.
DEVICE void publish_to_wgmma() {
  if constexpr (HAS_WGMMA) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Traps unless `matrix` is aligned to its swizzle. The swizzle goes by address, so a misaligned matrix would give wrong
// sums and no fault.
DEVICE void ensure_aligned_for_wgmma(const char* matrix) {
  if (shared_address(matrix) % 1024 != 0) __trap();
}

// An instruction names each register of its sums, so every width needs its own text and its own operands.
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_112 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_128 NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS(USE, J) USE(sums[J][0]), USE(sums[J][1]), USE(sums[J][2]), USE(sums[J][3])
#define SUMS_16(USE) SUMS(USE, 0), SUMS(USE, 1)
#define SUMS_32(USE) SUMS_16(USE), SUMS(USE, 2), SUMS(USE, 3)
#define SUMS_48(USE) SUMS_32(USE), SUMS(USE, 4), SUMS(USE, 5)
#define SUMS_64(USE) SUMS_48(USE), SUMS(USE, 6), SUMS(USE, 7)
#define SUMS_80(USE) SUMS_64(USE), SUMS(USE, 8), SUMS(USE, 9)
#define SUMS_96(USE) SUMS_80(USE), SUMS(USE, 10), SUMS(USE, 11)
#define SUMS_112(USE) SUMS_96(USE), SUMS(USE, 12), SUMS(USE, 13)
#define SUMS_128(USE) SUMS_112(USE), SUMS(USE, 14), SUMS(USE, 15)
#define WGMMA(ROWS, NUMBER, REST, USE, ...)                                                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #ROWS "k16.f32." #NUMBER "." #NUMBER " {" NAMES_##ROWS "}, " REST \
               : SUMS_##ROWS(USE) : __VA_ARGS__, "l"(descriptor))
#define LEFT_REGISTERS "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3])
#define WGMMA_OF(ROWS, INPUTS)                                                                                 \
  if constexpr (8 * OCTETS == ROWS && ADDS) WGMMA(ROWS, bf16, INPUTS ", 1, 1, 1, 0;", "+f", LEFT_REGISTERS); \
  if constexpr (8 * OCTETS == ROWS && !ADDS) WGMMA(ROWS, bf16, INPUTS ", 0, 1, 1, 0;", "=f", LEFT_REGISTERS);

// The descriptor of a matrix in shared memory that has rows of 128 bytes, swizzled as `Planes` are. Adding to it moves
// its start, in steps of 16 bytes.
DEVICE int64 describe(const char* matrix) {
  constexpr int64 SWIZZLE_128 = 1ll << 62, NEXT_EIGHT_ROWS = 1024ll / 16 << 32;
  return SWIZZLE_128 | NEXT_EIGHT_ROWS | 1 << 16 | (shared_address(matrix) & 0x3ffff) / 16;
}

// Starts the products of OCTETS calls of `mma_bf16` in each warp. Unless it ADDS, the sums start from zero.
template <int OCTETS, bool ADDS>
DEVICE void start_wgmma(float (*sums)[4], const unsigned (&left)[4], int64 descriptor) {
  static_assert(OCTETS % 2 == 0 && OCTETS <= 16);
  WGMMA_OF(16, "{%8, %9, %10, %11}, %12")
  WGMMA_OF(32, "{%16, %17, %18, %19}, %20")
  WGMMA_OF(48, "{%24, %25, %26, %27}, %28")
  WGMMA_OF(64, "{%32, %33, %34, %35}, %36")
  WGMMA_OF(80, "{%40, %41, %42, %43}, %44")
  WGMMA_OF(96, "{%48, %49, %50, %51}, %52")
  WGMMA_OF(112, "{%56, %57, %58, %59}, %60")
  WGMMA_OF(128, "{%64, %65, %66, %67}, %68")
}

// Starts the products of four calls of `mma_f16`, whose left matrix is in registers or has a descriptor.
template <bool ADDS>
DEVICE void start_scores_wgmma(float (*sums)[4], const unsigned (&left)[4], int64 descriptor) {
  if constexpr (ADDS) WGMMA(32, f16, "{%16, %17, %18, %19}, %20, 1, 1, 1, 0;", "+f", LEFT_REGISTERS);
  if constexpr (!ADDS) WGMMA(32, f16, "{%16, %17, %18, %19}, %20, 0, 1, 1, 0;", "=f", LEFT_REGISTERS);
}
template <bool ADDS>
DEVICE void start_scores_wgmma(float (*sums)[4], int64 left, int64 descriptor) {
  if constexpr (ADDS) WGMMA(32, f16, "%16, %17, 1, 1, 1, 0, 0;", "+f", "l"(left));
  if constexpr (!ADDS) WGMMA(32, f16, "%16, %17, 0, 1, 1, 0, 0;", "=f", "l"(left));
}

// Starts the products of eight calls of `mma_f16`, whose right matrix is transposed.
DEVICE void start_values_wgmma(float (*sums)[4], const unsigned (&left)[4], int64 descriptor) {
  WGMMA(64, f16, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;", "+f", LEFT_REGISTERS);
}

DEVICE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving any use of these registers past this point. It does not know when a wgmma uses them.
template <int OCTETS>
DEVICE void pin(float (*sums)[4]) {
#pragma unroll
  for (int i = 0; i < 4 * OCTETS; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4]));
}

// Lets the wgmmas that follow read STEPS of `left`, and any sums that are pinned.
template <int STEPS>
DEVICE void fence_for_wgmma(unsigned (*left)[4]) {
#pragma unroll
  for (int i = 0; i < 4 * STEPS; ++i) asm volatile("" : "+r"(left[i / 4][i % 4]));
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Starts a group of STEPS wgmmas along the reduction dimension, for each of the TERMS of `right`. The smallest come
// first.
template <int OCTETS, int STEPS, bool ADDS, int TERMS, int TERM_BYTES>
DEVICE void start_group(float (*sums)[4], unsigned (*left)[4], const char* right) {
  static_assert(STEPS == 2 || STEPS == 4);
  const int64 descriptor = describe(right + (TERMS - 1) * TERM_BYTES);
  // The compiler would not unroll a loop of these.
  start_wgmma<OCTETS, ADDS>(sums, left[0], descriptor);
  start_wgmma<OCTETS, true>(sums, left[1], descriptor + 2);
  if constexpr (STEPS == 4) {
    start_wgmma<OCTETS, true>(sums, left[2], descriptor + 4);
    start_wgmma<OCTETS, true>(sums, left[3], descriptor + 6);
  }
  if constexpr (TERMS > 1) {
    start_group<OCTETS, STEPS, true, TERMS - 1, TERM_BYTES>(sums, left, right);
  } else {
    commit_wgmmas();
  }
}

// Waits for all groups but the last LEFT. `sums` are those of the group that this completes.
template <int OCTETS, int LEFT>
DEVICE void wait_for_group(float (*sums)[4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(LEFT) : "memory");
  pin<OCTETS>(sums);
}

