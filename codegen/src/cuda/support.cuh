// The functions that the runtime launches by name after a step's last kernel. They sample tokens, and advance the
// step's tables.
//
// One block serves one row of logits. It gives the token and the log-probabilities that the runtime's `Sampling`
// defines. Nothing is sorted: each filter finds the rank of its last token by narrowing a histogram. All sums are of
// integers, so the result does not depend on the order in which threads arrive.

namespace sampling {

typedef unsigned int u32;
typedef unsigned long long u64;

// The runtime launches blocks of this many threads. A histogram has a bucket for each, and the warps' results fill one
// warp.
constexpr u32 THREADS = 1024;
constexpr int BUCKET_BITS = 10;
// The loads that a thread has in flight. More would spill, since a block of this size leaves each thread 64 registers.
constexpr u32 LOADS_IN_FLIGHT = 8;

// Probabilities are summed as integers, called masses. The best token has this mass, 2^40, so the masses of 2^23 tokens
// fit in a sum.
constexpr float UNIT_MASS = 1099511627776.0f;
// A token has no mass if the logarithm of its probability, relative to the best token's, is below this.
constexpr float NEGLIGIBLE_LOG_WEIGHT = -29.0f;

constexpr float LARGEST = 3.402823466e38f;
constexpr u32 MAX_TOP_LOGPROBS = 20;

// The value of a setting that is absent, and the token of a row that holds an infinity or a NaN.
constexpr u32 NONE = 0xffffffffu;

struct Settings {
    u64 seed;
    float temperature;  // 0 is greedy.
    u32 top_k;          // 0 keeps all.
    float top_p;
    float min_p;
    float repetition_penalty;
    u32 first_adjustment;  // This and `mask` count words of the alterations.
    u32 adjustments;
    u32 mask;
    u32 logprobs;
    u32 given;
};

struct Adjustment {
    u32 token;  // The highest bit says whether the repetition penalty applies.
    float offset;
    float original;  // The kernel keeps the logit here while it is changed.
};

struct Scores {
    float chosen;
    struct {
        u32 id;
        float logprob;
    } top[MAX_TOP_LOGPROBS];
};

struct Shared {
    u64 warps[THREADS / 32];
    u32 counts[THREADS];
    // Masses are kept in halves, because only 32-bit additions to shared memory are native.
    u32 low_masses[THREADS];
    u32 high_masses[THREADS];
    // The bucket in which a search continues, and how much it has yet to admit there. The remainder is 0 if it admits
    // the whole bucket.
    u32 bucket;
    u64 remainder;
};

// A token's rank. Better tokens rank higher, as does the lower id among equals. The two zeros are equal.
__device__ __forceinline__ u64 rank_of(float value, u32 id) {
    u32 bits = __float_as_uint(value);
    u32 magnitude = bits & 0x7fffffffu;
    u32 ordered = bits == magnitude ? 0x80000000u + magnitude : 0x80000000u - magnitude;
    return (u64)ordered << 32 | ~id;
}

__device__ __forceinline__ u64 lowest_rank_of(float value) { return rank_of(value, 0xffffffffu); }

// The logit that has a rank, or an infinity if the rank lies beyond all.
__device__ __forceinline__ float logit_of(u64 rank) {
    u32 ordered = rank >> 32, is_positive = ordered >> 31;
    float magnitude = __uint_as_float(min(is_positive ? ordered - 0x80000000u : 0x80000000u - ordered, 0x7f800000u));
    return is_positive ? magnitude : -magnitude;
}

__device__ __forceinline__ u32 id_of(u64 rank) { return ~(u32)rank; }

__device__ __forceinline__ u64 larger(u64 a, u64 b) { return a > b ? a : b; }

struct Row {
    const float* logits;
    u32 vocabulary;
    float temperature;
    float best;
    const u32* allowed;  // Null allows every token.

    // Calls `visit(logit, id)` for the allowed tokens in this thread's share of the row, in order. It skips the logits
    // below that of `floor`. Whole warps call `meet` between batches.
    template <typename Visit, typename Meet>
    __device__ __forceinline__ void each(u64 floor, Visit visit, Meet meet) const {
        float least = logit_of(floor);
        u32 start = 0;
        // One multiprocessor goes through the whole row, so every instruction for a token counts.
#pragma unroll 1
        for (; !allowed && start + THREADS * LOADS_IN_FLIGHT <= vocabulary; start += THREADS * LOADS_IN_FLIGHT) {
            const float* own = logits + start + threadIdx.x;
            float loaded[LOADS_IN_FLIGHT];
#pragma unroll
            for (u32 i = 0; i < LOADS_IN_FLIGHT; i++) loaded[i] = own[i * THREADS];
#pragma unroll
            for (u32 i = 0; i < LOADS_IN_FLIGHT; i++) {
                if (!(loaded[i] < least)) visit(loaded[i], start + threadIdx.x + i * THREADS);
            }
            meet();
        }
#pragma unroll 4
        for (u32 id = start + threadIdx.x; id < vocabulary; id += THREADS) {
            float logit = logits[id];
            if ((!allowed || allowed[id / 32] >> id % 32 & 1) && !(logit < least)) visit(logit, id);
        }
    }

    template <typename Visit>
    __device__ __forceinline__ void each(u64 floor, Visit visit) const {
        each(floor, visit, [] {});
    }

    // A token's probability, relative to that of the best.
    __device__ __forceinline__ float weight(float logit) const { return expf((logit - best) / temperature); }

    __device__ __forceinline__ u64 mass(float logit) const { return __float2ull_rn(weight(logit) * UNIT_MASS); }

    // The lowest rank of a token whose weight has the logarithm `log_weight`.
    __device__ __forceinline__ u64 floor_at(float log_weight) const {
        return lowest_rank_of(best + log_weight * temperature);
    }
};

// Combines the values of all threads, and gives each the result.
template <typename Combine>
__device__ __forceinline__ u64 reduce(Shared& shared, u64 value, Combine combine) {
    for (u32 lanes = 16; lanes > 0; lanes /= 2) value = combine(value, __shfl_xor_sync(~0u, value, lanes));
    if (threadIdx.x % 32 == 0) shared.warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = shared.warps[threadIdx.x % 32];
    __syncthreads();
    for (u32 lanes = 16; lanes > 0; lanes /= 2) value = combine(value, __shfl_xor_sync(~0u, value, lanes));
    return value;
}

__device__ __forceinline__ u64 largest(Shared& shared, u64 value) {
    return reduce(shared, value, [](u64 a, u64 b) { return larger(a, b); });
}

__device__ __forceinline__ u64 sum_through_lane(u64 value) {
    for (u32 lanes = 1; lanes < 32; lanes *= 2) {
        u64 earlier = __shfl_up_sync(~0u, value, lanes);
        if (threadIdx.x % 32 >= lanes) value += earlier;
    }
    return value;
}

// The sum of the values of the threads before this one.
__device__ __forceinline__ u64 sum_before(Shared& shared, u64 value) {
    u64 within_warp = sum_through_lane(value);
    if (threadIdx.x % 32 == 31) shared.warps[threadIdx.x / 32] = within_warp;
    __syncthreads();
    u64 of_warp = shared.warps[threadIdx.x % 32];
    __syncthreads();
    return __shfl_sync(~0u, sum_through_lane(of_warp) - of_warp, threadIdx.x / 32) + within_warp - value;
}

__device__ __forceinline__ void add_mass(Shared& shared, u32 bucket, u64 mass) {
    u32 low = (u32)mass;
    u32 carry = atomicAdd(&shared.low_masses[bucket], low) + low < low;
    u32 high = (u32)(mass >> 32) + carry;
    if (high != 0) atomicAdd(&shared.high_masses[bucket], high);
}

// Admits the fewest best tokens, among those ranked from `low` to `high`, whose number or mass reaches `wanted`.
// Returns a rank that only the admitted tokens reach.
template <bool BY_MASS>
__device__ __forceinline__ u64 threshold(Shared& shared, const Row& row, u64 low, u64 high, u64 wanted) {
    while (wanted != 0) {
        int shift = max(0, 64 - BUCKET_BITS - __clzll(high - low));
        shared.counts[threadIdx.x] = shared.low_masses[threadIdx.x] = shared.high_masses[threadIdx.x] = 0;
        __syncthreads();
        row.each(low, [&](float logit, u32 id) {
            u64 rank = rank_of(logit, id);
            if (rank < low || rank > high) return;
            u32 bucket = (u32)((high - rank) >> shift);
            atomicAdd(&shared.counts[bucket], 1u);
            if (BY_MASS) add_mass(shared, bucket, row.mass(logit));
        });
        __syncthreads();

        u32 count = shared.counts[threadIdx.x];
        u64 held = BY_MASS ? (u64)shared.high_masses[threadIdx.x] << 32 | shared.low_masses[threadIdx.x] : count;
        u64 before = sum_before(shared, held);
        // If all the tokens fall short, the last bucket in use ends the search.
        u32 last = (u32)((high - low) >> shift);
        if (before < wanted && (before + held >= wanted || threadIdx.x == last)) {
            shared.bucket = threadIdx.x;
            shared.remainder = count > 1 && before + held > wanted ? wanted - before : 0;
        }
        __syncthreads();

        high -= (u64)shared.bucket << shift;
        if (shared.bucket != last) low = high - ((1ull << shift) - 1);
        wanted = shared.remainder;
    }
    return low;
}

// The mass of the tokens from `floor` up.
__device__ __forceinline__ u64 mass_from(Shared& shared, const Row& row, u64 floor) {
    u64 total = 0;
    row.each(floor, [&](float logit, u32 id) {
        if (rank_of(logit, id) >= floor) total += row.mass(logit);
    });
    return reduce(shared, total, [](u64 a, u64 b) { return a + b; });
}

// The highest rank under `limit`. A logit that is not finite outranks any limit.
__device__ __forceinline__ u64 best_under(Shared& shared, const Row& row, u64 limit) {
    float most = logit_of(limit), best = logit_of(0), zero = 0.0f;
    u32 best_id = NONE;
    row.each(0, [&](float logit, u32 id) {
        zero = fmaf(logit, 0.0f, zero);
        if (logit > best && (logit < most || (logit == most && id > id_of(limit)))) best = logit, best_id = id;
    });
    return largest(shared, zero != 0.0f ? ~0ull : best_id == NONE ? 0 : rank_of(best, best_id));
}

// The rank that top-p sampling cuts off at: that of the fewest best tokens which hold `top_p` of the mass from `floor`
// up. `top_p` is below 1.
__device__ __forceinline__ u64 nucleus(Shared& shared, const Row& row, u64 floor, u64 top, float top_p) {
    u64 total = mass_from(shared, row, floor);
    u64 share = __float2ull_rn(top_p * 18446744073709551616.0f);
    u64 wanted = larger(__umul64hi(total, share) + (total * share != 0), 1);
    // Tokens this light cannot add up to the mass that is to be dropped, so the histograms can do without them.
    float too_light = 0.5f * (1.0f - top_p) / row.vocabulary;
    return threshold<true>(shared, row, larger(floor, row.floor_at(logf(too_light))), top, wanted);
}

// SplitMix64's output for one value of its counter.
__device__ __forceinline__ u64 hash(u64 seed, u32 counter) {
    u64 bits = seed + (counter + 1ull) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return bits ^ bits >> 31;
}

// Draws a token by Gumbel-max, without its outer logarithm: each admitted token waits an exponential time whose rate is
// its weight, and the first to arrive wins.
__device__ __forceinline__ u32 draw(Shared& shared, const Row& row, u64 floor, float min_p, u64 stream) {
    u64 first = 0;
    // `bar` is the best score that the warp has seen. A token's wait is longer than its uniform number, so a rough
    // weight is enough to show that most tokens fall short of the bar.
    float bar = 0.0f, to_base_2 = fminf(1.44269504f / row.temperature, LARGEST);
    auto visit = [&](float logit, u32 id) {
        // The largest values would round to 1, whose wait is infinite.
        float uniform = fminf(((u32)(hash(stream, id) >> 32) + 0.5f) * (1.0f / 4294967296.0f), 0.99999994f), rough;
        asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(fmaf(logit - row.best, to_base_2, 0.01f)));
        if (rough < bar * uniform) return;
        float weight = row.weight(logit);
        if (rank_of(logit, id) < floor || weight < min_p) return;
        first = larger(first, rank_of(weight / -log1pf(-uniform), id));
    };
    row.each(floor, visit, [&] { bar = logit_of((u64)__reduce_max_sync(~0u, (u32)(first >> 32)) << 32); });
    return id_of(largest(shared, first));
}

// Samples from a row whose best token has the rank `top`.
__device__ __forceinline__ u32 filter_and_draw(Shared& shared, Row row, u64 top, const Settings& settings,
                                               u32 position) {
    if (settings.temperature == 0.0f) return id_of(top);
    row.temperature = settings.temperature;
    row.best = row.logits[id_of(top)];
    u64 floor = row.floor_at(NEGLIGIBLE_LOG_WEIGHT);
    floor = threshold<false>(shared, row, floor, top, settings.top_k);
    if (settings.top_p < 1.0f) floor = nucleus(shared, row, floor, top, settings.top_p);
    return draw(shared, row, floor, settings.min_p, hash(hash(settings.seed, 0), position));
}

// Like `filter_and_draw`, under the row's adjustments and mask. The logits are left as they were.
__device__ __forceinline__ u32 alter_and_draw(Shared& shared, float* logits, Row row, u64 top, const Settings& settings,
                                              u32* alterations, u32 position) {
    Adjustment* adjustments = (Adjustment*)(alterations + settings.first_adjustment);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < settings.adjustments; i += THREADS) {
        u32 token = adjustments[i].token;
        float logit = logits[token & 0x7fffffffu], penalty = token >> 31 ? settings.repetition_penalty : 1.0f;
        adjustments[i].original = logit;
        // The intrinsics keep this from being fused, which would round otherwise than the CPU does.
        logit = __fadd_rn(logit > 0.0f ? logit / penalty : __fmul_rn(logit, penalty), adjustments[i].offset);
        logits[token & 0x7fffffffu] = fminf(fmaxf(logit, -LARGEST), LARGEST);
    }
    __syncthreads();
    if (settings.mask != NONE) row.allowed = alterations + settings.mask;
    if (settings.adjustments != 0 || row.allowed) top = best_under(shared, row, ~0ull);
    u32 token = filter_and_draw(shared, row, top, settings, position);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < settings.adjustments; i += THREADS) {
        logits[adjustments[i].token & 0x7fffffffu] = adjustments[i].original;
    }
    __syncthreads();
    return token;
}

// Writes the log-probabilities of `token` and of the `count` best tokens, of which the first has the rank `top`.
__device__ __forceinline__ void score(Shared& shared, Row row, u64 top, u32 token, u32 count, Scores& scores) {
    row.best = row.logits[id_of(top)];
    u64 mass = mass_from(shared, row, 0);
    float log_mass = logf(((float)(u32)(mass >> 32) * 4294967296.0f + (float)(u32)mass) * (1.0f / UNIT_MASS));
    if (threadIdx.x == 0) scores.chosen = row.logits[token] - row.best - log_mass;
#pragma unroll 1
    for (u32 i = 0; i < count; i++) {
        if (i > 0) top = best_under(shared, row, top);
        if (threadIdx.x == 0) scores.top[i] = {id_of(top), row.logits[id_of(top)] - row.best - log_mass};
    }
}

// Samples a token for each of the `*rows` output rows, and readies the tables for a step that feeds those tokens back.
//
// Tables are `stride` entries apart. The first `token_tables` hold tokens and the next `position_tables` positions,
// of which the first is that of the output rows.
extern "C" __global__ void __launch_bounds__(THREADS)
    dsc_sample(float* logits, const u32* rows, const Settings* all_settings, u32* alterations, u32* sampled,
               Scores* scores, u32* tables, u64 vocabulary, u64 stride, u64 token_tables, u64 position_tables) {
    __shared__ Shared shared;
    u32 row = blockIdx.x;
    if (row >= *rows) return;
    u32* tokens = tables + row;
    u32* positions = tokens + token_tables * stride;
    u32 position = *positions;
    const Settings& settings = all_settings[row];
    logits += row * vocabulary;
    Row plain = {logits, (u32)vocabulary, 1.0f, 0.0f, nullptr};
    u64 top = best_under(shared, plain, ~0ull);
    u32 token = NONE;
    if (top != ~0ull) {
        token = settings.given;
        if (token == NONE) token = alter_and_draw(shared, logits, plain, top, settings, alterations, position);
        if (settings.logprobs != NONE) score(shared, plain, top, token, settings.logprobs, scores[row]);
    }
    // The threads have synchronised since they read the position.
    if (threadIdx.x == 0) sampled[row] = token;
#pragma unroll 1
    for (u32 table = threadIdx.x; table < token_tables; table += THREADS) tokens[table * stride] = token;
#pragma unroll 1
    for (u32 table = threadIdx.x; table < position_tables; table += THREADS) positions[table * stride] += 1;
}

}  // namespace sampling
