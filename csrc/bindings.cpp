// Takes addresses and a stream handle, so that it builds without PyTorch and outlives its upgrades.
#include <pybind11/pybind11.h>

#include "sampler.h"

namespace py = pybind11;
using fastloss::Sampler;

PYBIND11_MODULE(_native, module) {
  py::class_<Sampler>(module, "Sampler")
      .def(py::init([](uintptr_t labels, int64_t batch, int64_t ignore_index, int64_t first_class, int64_t classes,
                       int64_t wanted, uintptr_t state, uintptr_t scratch, uintptr_t out, int64_t length) {
        return Sampler{reinterpret_cast<const int64_t*>(labels), batch, ignore_index, first_class, classes, wanted,
                       reinterpret_cast<const int64_t*>(state), reinterpret_cast<uint32_t*>(scratch),
                       reinterpret_cast<int64_t*>(out), length};
      }));
  module.def("scratch_words", [](int64_t classes) {
    Sampler sampler{};
    sampler.classes = classes;
    return sampler.scratch_words();
  });
  module.def(
      "sample_on_cpu", [](const Sampler& sampler) { fastloss::sample(sampler, fastloss::Loop{}); },
      py::call_guard<py::gil_scoped_release>());
#ifdef FASTLOSS_CUDA
  module.def("cuda_is_usable", &fastloss::cuda_is_usable);
  module.def("sample_on_cuda", &fastloss::sample_on_cuda);
#endif
}
