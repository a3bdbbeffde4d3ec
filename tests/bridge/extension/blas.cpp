// A product through cuBLAS, with torch's handle.
#include <ATen/cuda/CUDAContext.h>
#include <torch/extension.h>

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("product", [](const at::Tensor& a, const at::Tensor& b, const at::Tensor& c) {
    const int rows = a.size(0), inner = a.size(1), columns = b.size(1);
    const float one = 1, zero = 0;
    return static_cast<int>(cublasSgemm(at::cuda::getCurrentCUDABlasHandle(), CUBLAS_OP_N, CUBLAS_OP_N, columns, rows,
                                        inner, &one, b.data_ptr<float>(), columns, a.data_ptr<float>(), inner, &zero,
                                        c.data_ptr<float>(), columns));
  });
}
