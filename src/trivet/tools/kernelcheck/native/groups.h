// The common parts of cooperative groups: the block, its parts of at most a warp, and the grid's indices.
#pragma once

namespace cooperative_groups {

struct thread_block {
  TRIVET_FN static void sync() { __syncthreads(); }
  TRIVET_FN static unsigned thread_rank() { return trivet::thread_rank(); }
  TRIVET_FN static unsigned size() { return trivet::block_size(); }
  TRIVET_FN static unsigned num_threads() { return size(); }
  TRIVET_FN static dim3 group_index() { return blockIdx; }
  TRIVET_FN static dim3 thread_index() { return threadIdx; }
  TRIVET_FN static dim3 group_dim() { return blockDim; }
  TRIVET_FN static dim3 dim_threads() { return blockDim; }
};

struct grid_group {
  TRIVET_FN static size_t block_rank() { return blockIdx.x + gridDim.x * (blockIdx.y + 1ul * gridDim.y * blockIdx.z); }
  TRIVET_FN static size_t num_blocks() { return 1ul * gridDim.x * gridDim.y * gridDim.z; }
  TRIVET_FN static size_t thread_rank() { return block_rank() * trivet::block_size() + trivet::thread_rank(); }
  TRIVET_FN static size_t size() { return num_blocks() * trivet::block_size(); }
  TRIVET_FN static size_t num_threads() { return size(); }
  TRIVET_FN static void sync() { trivet::unmodelled("a barrier across the grid"); }
};

template <unsigned N, class Parent = void> struct thread_block_tile {
  static_assert(N <= warpSize, "A tile wider than a warp is not modelled.");
  unsigned parent_size;

  TRIVET_FN static trivet::Bits mask() { return ~0ull >> (64 - N) << (trivet::lane() & -N); }
  TRIVET_FN static unsigned thread_rank() { return trivet::thread_rank() % N; }
  TRIVET_FN static constexpr unsigned size() { return N; }
  TRIVET_FN static constexpr unsigned num_threads() { return N; }
  TRIVET_FN unsigned meta_group_rank() const { return trivet::thread_rank() % parent_size / N; }
  TRIVET_FN unsigned meta_group_size() const { return (parent_size + N - 1) / N; }
  TRIVET_FN static void sync() { ballot(false); }
  TRIVET_FN static auto ballot(int vote) {
    return std::conditional_t<(N > 32), trivet::Bits, unsigned>(trivet::ballot(mask(), vote) >> (trivet::lane() & -N));
  }
  TRIVET_FN static int any(int vote) { return ballot(vote) != 0; }
  TRIVET_FN static int all(int vote) { return ballot(!vote) == 0; }
#define TRIVET_TILE_SHUFFLE(name) \
  template <class T> TRIVET_FN static T name(T value, int by) { return trivet::name(mask(), value, by, N); }
  TRIVET_TILE_SHUFFLE(shfl) TRIVET_TILE_SHUFFLE(shfl_up) TRIVET_TILE_SHUFFLE(shfl_down) TRIVET_TILE_SHUFFLE(shfl_xor)
};

// A handle to any of the other groups, chosen at run time.
struct thread_group {
  trivet::Bits lanes;  // Zero if the group is the whole block.

  TRIVET_FN explicit thread_group(trivet::Bits lanes) : lanes(lanes) {}
  TRIVET_FN thread_group(thread_block) : lanes(0) {}
  template <unsigned N, class P> TRIVET_FN thread_group(thread_block_tile<N, P> tile) : lanes(tile.mask()) {}
  TRIVET_FN trivet::Bits mask() const { return lanes; }
  TRIVET_FN unsigned size() const { return lanes ? __popcll(lanes) : trivet::block_size(); }
  TRIVET_FN unsigned num_threads() const { return size(); }
  TRIVET_FN unsigned thread_rank() const {
    return lanes ? __popcll(lanes & ~(~0ull << trivet::lane())) : trivet::thread_rank();
  }
  TRIVET_FN void sync() const { lanes ? (void)trivet::ballot(lanes, false) : __syncthreads(); }
};

struct coalesced_group : thread_group {
  template <class T> TRIVET_FN T shfl(T value, unsigned rank) const {
    trivet::Bits from = lanes;
    for (rank %= size(); rank; --rank) from &= from - 1;
    return trivet::shuffle(lanes, value, __builtin_ctzll(from), warpSize);
  }
};

TRIVET_FN coalesced_group coalesced_threads() { return {thread_group(trivet::ballot(trivet::ACTIVE, true))}; }
TRIVET_FN thread_group tiled_partition(thread_group, int size) {
  return thread_group(~0ull >> (64 - size) << (trivet::lane() & -size));
}
TRIVET_FN thread_block this_thread_block() { return {}; }
TRIVET_FN grid_group this_grid() { return {}; }
template <unsigned N, class G> TRIVET_FN thread_block_tile<N> tiled_partition(const G &group) { return {group.size()}; }
template <class G> TRIVET_FN void sync(const G &group) { group.sync(); }

#ifndef TRIVET_HIP
#define TRIVET_FUNCTOR(name, value) \
  template <class T> struct name { TRIVET_FN T operator()(T a, T b) const { return value; } };
TRIVET_FUNCTOR(plus, a + b) TRIVET_FUNCTOR(less, b < a ? b : a) TRIVET_FUNCTOR(greater, a < b ? b : a)
TRIVET_FUNCTOR(bit_and, a & b) TRIVET_FUNCTOR(bit_or, a | b) TRIVET_FUNCTOR(bit_xor, a ^ b)

template <class G, class T, class F> TRIVET_FN T reduce(const G &tile, T value, F combine) {
  return trivet::fold(tile.mask(), value, combine);
}
template <class G, class T, class F = plus<T>> TRIVET_FN T inclusive_scan(const G &tile, T value, F combine = {}) {
  return trivet::fold(tile.mask(), value, combine, trivet::lane());
}
template <class G, class T, class F = plus<T>> TRIVET_FN T exclusive_scan(const G &tile, T value, F combine = {}) {
  const T before = tile.shfl_up(inclusive_scan(tile, value, combine), 1);
  return tile.thread_rank() ? before : T();
}
#endif

}  // namespace cooperative_groups
