"""The code behind `torch_npu.testing`. It needs NumPy, as the vendor's does."""
