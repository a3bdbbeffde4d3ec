// fp4attn_cuda, with upstream's signature. It refuses what the kernel would get wrong.
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>

#include <limits>
#include <optional>
#include <tuple>

#include "api.h"

namespace {

constexpr int64_t kTile = 128;

// The second result stands for the log-sum-exp, which upstream allocates and the kernel never writes.
std::tuple<at::Tensor, std::optional<at::Tensor>> fwd(
    at::Tensor q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& q_scales, const at::Tensor& k_scales,
    const at::Tensor& v_scales, const at::Tensor& delta_s, int64_t keys, std::optional<at::Tensor> given_out,
    double softmax_scale, bool is_causal, bool per_block_mean, bool is_bf16) {
  TORCH_CHECK(!is_causal, "SageAttention 3's causal kernels compute wrong, and are not built. Use torch's own attention.");
  TORCH_CHECK(q.dim() == 4 && k.dim() == 4, "q and k must have four dimensions");
  const int64_t batch = q.size(0), heads = q.size(1), queries = q.size(2), size = 2 * q.size(3), padded = k.size(2);
  TORCH_CHECK(size == 64 || size == 128, "SageAttention 3 has kernels for head sizes 64 and 128, not ", size);
  TORCH_CHECK(queries % kTile == 0 && padded % kTile == 0 && padded - kTile < keys && keys <= padded,
              "q and k must be padded to the next multiple of 128 tokens, as preprocess_qkv does");
  TORCH_CHECK(delta_s.scalar_type() == at::kFloat && delta_s.is_contiguous() &&
                  delta_s.sizes() == at::IntArrayRef({batch, heads, per_block_mean ? queries / kTile : 1, padded}),
              "delta_s must be what preprocess_qkv returns for the same per_block_mean");
  TORCH_CHECK(delta_s.numel() <= std::numeric_limits<int32_t>::max(),
              "delta_s has 2^31 elements or more, where the kernel's offsets wrap. Pass fewer heads at a time.");

  // The kernel masks padding by a key's place among the permuted keys, which is the wrong place unless their
  // number is a multiple of 32. Every score starts from delta_s, which is in the true order, so that masks instead.
  if (keys < padded) delta_s.narrow(3, keys, padded - keys).fill_(-std::numeric_limits<double>::infinity());

  TORCH_CHECK(q.is_cuda() && delta_s.is_cuda(), "q and delta_s must be on CUDA");
  const at::cuda::CUDAGuard guard(q.device());
  at::Tensor out = given_out ? *given_out
                             : at::empty({batch, heads, queries, size}, q.options().dtype(is_bf16 ? at::kBFloat16 : at::kHalf));
  sageattn3_fp4_attn(q, k, v, q_scales, k_scales, v_scales, delta_s, padded, out, softmax_scale, false, per_block_mean,
                     is_bf16, 0);
  return {out, std::nullopt};
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("fwd", &fwd); }
