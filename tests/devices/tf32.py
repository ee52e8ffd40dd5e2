"""TF32, to which NVIDIA's cards round the factors of fp32 products where torch's flags allow it."""

import torch

DROPPED_BITS = 13
# The places of the two factors among each operator's arguments.
FACTORS = {"convolution": (0, 1), "mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2)}


def is_allowed(operator):
    is_convolution = operator == "convolution"
    if hasattr(torch.backends.cudnn, "conv"):
        flags = torch.backends.cudnn.conv if is_convolution else torch.backends.cuda.matmul
        return flags.fp32_precision == "tf32"
    return (torch.backends.cudnn if is_convolution else torch.backends.cuda.matmul).allow_tf32


def rounded(values):
    bits = values.view(torch.int32) + (1 << DROPPED_BITS - 1)
    return (bits & -(1 << DROPPED_BITS)).view(torch.float32)


def rounded_arguments(operator, args):
    if operator not in FACTORS or args[0].dtype != torch.float32 or not is_allowed(operator):
        return args
    return [rounded(x) if place in FACTORS[operator] else x for place, x in enumerate(args)]
