#include "flash_fwd_hdim64_bf16_sm80.cu"
#include "flash_fwd_hdim64_bf16_causal_sm80.cu"
#include "flash_fwd_split_hdim64_bf16_sm80.cu"
#include "flash_fwd_split_hdim64_bf16_causal_sm80.cu"
