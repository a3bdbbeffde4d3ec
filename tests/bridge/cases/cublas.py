"""A module that was compiled with CUDA 12.8's headers, and the cuBLAS that this torch brings."""

import blas
import pytest
import torch

X = torch.ones(2, 2)
NOT_INITIALIZED = 1


@pytest.mark.filterwarnings("error")
def test_a_call_reaches_torch_s_own_library(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_blas_handle", lambda: 0)
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "cuda", None)
        with pytest.raises(RuntimeError, match="a torch without CUDA"):
            blas.product(X, X, X)
    assert blas.product(X, X, X) == NOT_INITIALIZED  # cuBLAS's answer to a null handle; ours would warn
