KERNELS = {}
from contextlib import nullcontext


def fused_kernels(device):
    return nullcontext()
