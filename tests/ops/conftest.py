import pytest
import torch

from rankwise.ops import matmul


@pytest.fixture(params=["torch", "ours", "onednn"])
def kernel(request, monkeypatch):
    """Sends every matmul to one kernel, whatever the processor and however small."""
    if request.param == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    assert matmul.loads(matmul.load_gemm)
    feature = {"ours": "avx2", "onednn": "avx512_f"}.get(request.param)
    monkeypatch.setattr(matmul, "_is_amd_with", lambda asked: asked == feature)
    monkeypatch.setattr(matmul, "_LEAST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(matmul, "_LEAST_SIDE", 1)
