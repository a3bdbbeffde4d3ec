// A strided tensor as a kernel's argument, for any number of dimensions.
#pragma once

#include <wheelkiln/bridge/aten.h>

#define MAX_TENSORINFO_DIMS 25

namespace at::cuda::detail {
WHEELKILN_PRIVATE {

template <class T, class Index>
struct TensorInfo {
  void reduceDim(int dim) {
    TORCH_CHECK(0 <= dim && dim < dims, "expected dim between 0 and dims - 1");
    sizes[dim] = 1;
  }
  C10_HOST_DEVICE bool isContiguous() const { return dims == 1 && strides[0] == 1; }

  T* data = nullptr;
  Index sizes[MAX_TENSORINFO_DIMS] = {}, strides[MAX_TENSORINFO_DIMS] = {};
  int dims = 0;
};

template <class T, class Index>
TensorInfo<T, Index> getTensorInfo(const Tensor& tensor) {
  TORCH_CHECK(tensor.dim() < MAX_TENSORINFO_DIMS, "CUDA Tensors cannot have more than 25 dimensions");
  TensorInfo<T, Index> info;
  info.data = tensor.data_ptr<T>();
  for (; info.dims < tensor.dim(); ++info.dims) {
    info.sizes[info.dims] = static_cast<Index>(tensor.size(info.dims));
    info.strides[info.dims] = static_cast<Index>(tensor.stride(info.dims));
  }
  return info;
}

// Where the element of this number lies. With Dims of -1, the number of dimensions is the tensor's.
template <class T, class Index, int Dims>
struct IndexToOffset {
  C10_HOST_DEVICE static Index get(Index number, const TensorInfo<T, Index>& info) {
    Index offset = 0;
    for (int dim = (Dims < 0 ? info.dims : Dims) - 1; dim > 0; --dim) {
      offset += number % info.sizes[dim] * info.strides[dim];
      number /= info.sizes[dim];
    }
    return offset + number * info.strides[0];
  }
};

inline bool canUse32BitIndexMath(const Tensor& tensor, std::int64_t limit = INT32_MAX) {
  std::int64_t furthest = 0;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) furthest += (tensor.size(dim) - 1) * tensor.stride(dim);
  return tensor.numel() < limit && (tensor.numel() == 0 || furthest < limit);
}

}  // WHEELKILN_PRIVATE
}  // namespace at::cuda::detail
