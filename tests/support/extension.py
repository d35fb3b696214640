"""A C++ extension that reads a tensor's memory without any of torch's operators."""

import shutil
from functools import cache

from outside import skip_without
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <ATen/ops/empty.h>
#include <torch/csrc/utils/pybind.h>
at::Tensor filled(at::Tensor squares, const float* given) {
    for (int64_t i = 0, count = squares.numel(); i < count; i++) squares.data_ptr<float>()[i] = given[i] * given[i];
    return squares;
}
at::Tensor square(at::Tensor x) {
    at::Tensor squares = at::empty(x.sizes());
    return filled(squares, x.data_ptr<float>());
}
at::Tensor square_address_first(at::Tensor x) {
    const float* given = x.data_ptr<float>();
    return filled(at::empty(x.sizes()), given);
}
PYBIND11_MODULE(sweeper_test_squares, module) {
    module.def("square", &square);
    module.def("square_address_first", &square_address_first);
}
"""


@cache
def load():
    if not (shutil.which("g++") and shutil.which("ninja")):
        skip_without("g++ and ninja")
    return load_inline("sweeper_test_squares", SOURCE, no_implicit_headers=True)
