// Temperature, top-k, top-p, min-p and one draw, with no sort.
//
// A cheap bound first drops the tokens that cannot pass the filters. The rest are listed in order of id, each warp
// listing its own stretch of the vocabulary:
//
//   list   | warp 0: candidates ... unused | warp 1: candidates ... unused | ...
//
// A radix search then finds each filter's exact threshold, and the draw walks what is left. Weights are fixed-point,
// so that sums do not depend on the order of the atomic additions.
#include "block.cuh"

#define ONE 1099511627776.0f  // 2^40: the weight of the likeliest token
#define BINS 256

struct Candidate {
    int token;
    float logit;
};

struct Weigher {
    float peak, inverse_temperature;
    __device__ u64 operator()(float logit) const {
        return (u64)(ONE * (logit == peak ? 1 : expf((logit - peak) * inverse_temperature)));
    }
};

struct Counter {
    __device__ u64 operator()(float) const { return 1; }
};

// Candidates with a key above `key` stay, and the first `ties` of those that equal it.
struct Cut {
    unsigned key;
    u64 ties;
};

// The fewest candidates, largest first, whose amounts reach `goal`. Together they all must reach it.
template <class Amount>
__device__ Cut find_cut(const Candidate *list, int count, u64 goal, Amount amount) {
    __shared__ u64 bins[BINS], missing;
    __shared__ unsigned digit;
    unsigned key = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        if (threadIdx.x < BINS) bins[threadIdx.x] = 0;
        __syncthreads();
        for (int i = lane(); i < count; i += WARP) {
            unsigned own = order_key(list[i].logit);
            if ((own ^ key) >> shift < BINS) atomicAdd(&bins[own >> shift & (BINS - 1)], amount(list[i].logit));
        }
        __syncthreads();
        u64 total, held = threadIdx.x < BINS ? bins[BINS - 1 - threadIdx.x] : 0, above = block_scan(held, &total);
        if (above < goal && goal <= above + held) digit = BINS - 1 - threadIdx.x, missing = goal - above;
        __syncthreads();
        key |= digit << shift, goal = missing;
    }
    u64 each = amount(from_key(key));
    return {key, (goal + each - 1) / each};
}

// Appends the lanes' candidates that are `wanted` to the warp's list, and returns its new length.
__device__ inline int append(Candidate *list, int count, Candidate candidate, bool wanted) {
    unsigned lanes = __ballot_sync(ALL_LANES, wanted);
    if (wanted) list[count + __popc(lanes & ((1u << lane()) - 1))] = candidate;
    return count + __popc(lanes);
}

__device__ int apply_cut(Candidate *list, int count, Cut cut) {
    u64 ties = 0, total;
    for (int i = lane(); i < count; i += WARP) ties += order_key(list[i].logit) == cut.key;
    u64 earlier = __shfl_sync(ALL_LANES, block_scan(ties, &total), 0);
    int kept = 0;
    for (int first = 0; first < count; first += WARP) {
        bool exists = first + lane() < count;
        Candidate candidate = exists ? list[first + lane()] : Candidate{0, 0};
        bool tie = exists && order_key(candidate.logit) == cut.key;
        unsigned tied = __ballot_sync(ALL_LANES, tie);
        bool stays = tie ? earlier + __popc(tied & ((1u << lane()) - 1)) < cut.ties : exists && order_key(candidate.logit) > cut.key;
        kept = append(list, kept, candidate, stays);
        earlier += __popc(tied);
    }
    __syncwarp();
    return kept;
}

// The weight of the lists of the warps before this one, and in *total of all. Weights below `least` do not count.
__device__ u64 weigh_lists(const Candidate *list, int count, Weigher weigh, u64 least, u64 *total) {
    u64 sum = 0;
    for (int i = lane(); i < count; i += WARP) {
        u64 weight = weigh(list[i].logit);
        if (weight >= least) sum += weight;
    }
    return __shfl_sync(ALL_LANES, block_scan(sum, total), 0);
}

// `scratch` has room for `size` + THREADS candidates. top_k 0, top_p 1 and min_p 0 are off. `draw` is in [0, 1).
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    sample(const float *logits, int size, float inverse_temperature, int top_k, double top_p, double min_p, double draw,
           Candidate *scratch, Choice *choice) {
    const u64 own_best = thread_best(logits, size), best = block_max(own_best);
    if (token_of(best) < 0) {
        if (threadIdx.x == 0) choice->token = token_of(best);
        return;
    }
    const Weigher weigh = {from_key(best >> 32), inverse_temperature};
    const u64 least = (u64)(min_p * ONE);
    if (top_k >= size) top_k = 0;

    unsigned floor_key = 0;
    u64 floor_weight = top_k ? 1 : least > 1 ? least : 1, total = 0;
    if (top_k && top_k <= THREADS) {  // the k-th largest of the threads' maxima is at most the k-th largest logit
        __shared__ Candidate maxima[THREADS];
        maxima[threadIdx.x] = {0, own_best ? from_key(own_best >> 32) : -INFINITE};
        floor_key = find_cut(maxima + warp() * WARP, WARP, top_k, Counter()).key;
    } else if (!top_k && top_p < 1) {  // all the weights below this floor together are less than what top-p cuts
        u64 sum = 0;
        each_logit(logits, size, [&](int, float x) { sum += weigh(x); });
        block_scan(sum, &total);
        u64 floor = (u64)((1 - top_p) * total / size);
        if (floor > floor_weight) floor_weight = floor < (u64)ONE ? floor : (u64)ONE;
    }

    const int stretch = (size + THREADS - 1) / THREADS * WARP, begin = warp() * stretch;
    const int end = begin + stretch < size ? begin + stretch : size;
    Candidate *list = scratch + begin;
    int count = 0;
    for (int first = begin + lane(); first - lane() < end; first += LOADS * WARP) {
        float values[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) values[i] = first + i * WARP < end ? logits[first + i * WARP] : -INFINITE;
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            count = append(list, count, {first + i * WARP, values[i]}, order_key(values[i]) >= floor_key && weigh(values[i]) >= floor_weight);
    }
    __syncwarp();

    u64 listed;
    if (top_k) {
        block_scan(lane() ? 0 : count, &listed);
        if (listed > top_k) count = apply_cut(list, count, find_cut(list, count, top_k, Counter()));
    }
    if (top_p < 1) {
        weigh_lists(list, count, weigh, 0, &listed);
        u64 goal = (u64)ceil(top_p * (top_k ? listed : total));
        if (goal < listed) count = apply_cut(list, count, find_cut(list, count, goal ? goal : 1, weigh));
    }

    u64 passed = weigh_lists(list, count, weigh, least, &total), target = (u64)(draw * total);
    if (target >= total) target = total - 1;
    for (int first = 0; first < count && passed <= target; first += WARP) {
        u64 weight = first + lane() < count ? weigh(list[first + lane()].logit) : 0;
        if (weight < least) weight = 0;
        u64 reached = passed + warp_scan(weight);
        if (reached - weight <= target && target < reached) choice->token = list[first + lane()].token;
        passed = __shfl_sync(ALL_LANES, reached, WARP - 1);
    }
}
