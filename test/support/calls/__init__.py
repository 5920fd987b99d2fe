"""Sample calls of torch_npu's ops, by family. Each makes the arguments for `n` tokens."""

import torch


def randn(*shape):
    return torch.randn(shape).npu()


def places(n):
    return torch.randperm(n, dtype=torch.int32).npu()


def int8(*shape):
    return torch.randint(-9, 9, shape, dtype=torch.int8).npu()
