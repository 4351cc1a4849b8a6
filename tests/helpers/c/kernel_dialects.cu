// Right kernels in many styles, among host code that no device compiler would take. Each copies `in` to `out`.
#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdio.h>

#include <cassert>
#include <chrono>
#include <limits>
#include <string>
#include <vector>

using namespace std;
using namespace std::chrono;
namespace cg = cooperative_groups;

#define HD __host__ __device__ __forceinline__
#define BLOCK 64

static const char *banner = "__global__ void fake() { cudaMalloc }";
std::vector<float> in;

typedef struct __align__(8) {
  float value;
  int index;
} Best;

struct Scale {
  float by;
  HD float operator()(float x) const { return x * by; }
  void show() const { std::cout << by << std::endl; }
};

enum class Mode { PLAIN, TWICE };
__constant__ float weights[2];
__device__ unsigned finished = 0;
__device__ int lock;

HD float4 operator+(float4 a, float4 b) { return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w); }
HD Best better(Best a, Best b) { return a.value >= b.value ? a : b; }
__device__ int depth(int n) { return n ? 1 + depth(n - 1) : 0; }

__device__ float atomicMax(float *address, float value) {
  int *bits = (int *)address, old = *bits, assumed;
  do {
    assumed = old;
    old = atomicCAS(bits, assumed, __float_as_int(fmaxf(value, __int_as_float(assumed))));
  } while (assumed != old);
  return __int_as_float(old);
}

namespace demo {

template <typename T, int N = BLOCK>
__global__ void __launch_bounds__(N, 2) styles(const T *__restrict__ in, T *out, float *sums, size_t n, Scale scale,
                                               double one, bool on, half quarter, Mode mode, const int *none) {
  __shared__ Best best[N];
  __shared__ __align__(16) float staged[N], flag;
  extern __shared__ unsigned char raw[];
  cg::thread_block block = cg::this_thread_block();
  auto tile = cg::tiled_partition<16>(block);
  const int tid = threadIdx.x, i = blockIdx.x * N + tid;
  assert(on && !none && mode == Mode::TWICE && one == 1.0);
  if (i == 0) printf("n is %d\n", (int)n);

  const float x = i < n ? in[i] : 0.0f;
  best[tid] = better({x, tid}, {-std::numeric_limits<float>::infinity(), -1});
  staged[tid] = x, flag = 1;
  reinterpret_cast<half *>(raw)[tid] = quarter;
  block.sync();
  const float4 four = reinterpret_cast<float4 *>(staged)[tid / 4] + make_float4(0, 0, 0, 0);
  const float2 halves = __half22float2(__hadd2(((half2 *)raw)[tid / 2], __float2half2_rn(0.25f)));
  const float parts[] = {four.x, four.y, four.z, four.w};
  float y = parts[tid % 4] * (halves.x + halves.y) * __bfloat162float(__float2bfloat16(flag));
  y += better(best[tid ^ 1], best[tid ^ 1]).value - tile.shfl_xor(x, 1);
  if (tid % 32 < 8) y += __shfl_sync(0xff, x, tid % 32, 8) * 0;
  __syncwarp();
  y *= __any_sync(0xffffffff, tid % 32 == 5) * __syncthreads_count(tid == 3) * std::sqrt(powf(1, 2)) * min(1, 2u);
  const cg::thread_group whole = block, eight = cg::tiled_partition(block, 8);
  const uint3 index = threadIdx;
  whole.sync(), eight.sync();
  assert(whole.thread_rank() == index.x && eight.thread_rank() == tid % 8 && eight.size() == 8);
  assert(__byte_perm(0x33221100, 0x77665544, 0x0527) == 0x00552277);
  if (tid % 4 == 1) {
    const auto active = cg::coalesced_threads();
    assert(active.shfl(tid, active.thread_rank()) == tid);
  }
  if (i < n) out[i] = scale(y) * weights[0] * weights[1];

  float sum = x;
  for (int offset = tile.size() / 2; offset > 0; offset /= 2) sum += tile.shfl_down(sum, offset);
  if (tile.thread_rank() == 0) atomicAdd(sums, sum);
}

}  // namespace demo

// The last block to finish does all the work, and a lock guards the sum.
__global__ void signals(const float *in, float *out, float *staging, float *sum, int n) {
  __shared__ bool last;
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) {
    staging[i] = in[i] * depth(1);
    while (atomicCAS(&lock, 0, 1) != 0) {}
    __threadfence();
    *sum += in[i];
    __threadfence();
    atomicExch(&lock, 0);
  }
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) last = atomicInc(&finished, gridDim.x) == gridDim.x - 1;
  __syncthreads();
  for (int j = threadIdx.x; last && j < n; j += blockDim.x) out[j] = staging[j];
  if (last && threadIdx.x == 0) finished = 0;
}

__global__ void largest(const float *in, float *out, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) atomicMax(out, in[i]);
}

// In place, on a grid of three dimensions. It returns early, and reads shared memory that no result needs.
__global__ void relaxed(float *data, int n) {
  __shared__ float staged[BLOCK];
  const int tid = threadIdx.z * 32 + threadIdx.y * 8 + threadIdx.x, i = blockIdx.z * BLOCK + tid;
  if (i >= n) return;
  staged[tid] = data[i];
  __syncthreads();
  const float next = staged[(tid + 1) % BLOCK];
  data[i] = i + 1 < n && tid + 1 < BLOCK ? next : 0;
}

int main() {
  std::string text = R"(unbalanced } ")";
  demo::styles<float, BLOCK><<<1, BLOCK>>>(nullptr, nullptr, nullptr, 0, Scale{1}, 1, true, half(), Mode::PLAIN,
      nullptr);
  return cudaDeviceSynchronize() != cudaSuccess;
}
