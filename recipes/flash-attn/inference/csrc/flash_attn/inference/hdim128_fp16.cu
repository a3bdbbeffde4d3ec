#include "flash_fwd_hdim128_fp16_sm80.cu"
#include "flash_fwd_hdim128_fp16_causal_sm80.cu"
#include "flash_fwd_split_hdim128_fp16_sm80.cu"
#include "flash_fwd_split_hdim128_fp16_causal_sm80.cu"
