// The sampler's steps as CUDA kernels.
#include <cuda_runtime.h>

#include <stdexcept>

#include "sampler.h"

namespace fastloss {
namespace {

constexpr int kThreads = 128;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <typename Step>
__global__ void step_kernel(const Sampler sampler, int64_t count) {
  const int64_t i = static_cast<int64_t>(blockIdx.x) * kThreads + threadIdx.x;
  if (i < count) Step::run(sampler, i);
}

struct Launch {
  cudaStream_t stream;

  template <typename Step>
  void run(const Sampler& sampler, int64_t count) const {
    if (!count) return;
    step_kernel<Step><<<ceil_div(count, kThreads), kThreads, 0, stream>>>(sampler, count);
    check(cudaGetLastError());
  }
};

}  // namespace

// False where the driver is older than this toolkit, or the toolkit has no code for the card.
bool cuda_is_usable() {
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, step_kernel<Clear>);
  return cudaGetLastError() == cudaSuccess;
}

void sample_on_cuda(const Sampler& sampler, int device, uintptr_t stream) {
  check(cudaSetDevice(device));
  sample(sampler, Launch{reinterpret_cast<cudaStream_t>(stream)});
}

}  // namespace fastloss
