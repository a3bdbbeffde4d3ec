// fp4quant_cuda, with upstream's names.
#include <torch/extension.h>

#include "api.h"

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("scaled_fp4_quant", &sageattn3_scaled_fp4_quant);
  m.def("scaled_fp4_quant_permute", &sageattn3_scaled_fp4_quant_permute);
  m.def("scaled_fp4_quant_trans", &sageattn3_scaled_fp4_quant_trans);
}
