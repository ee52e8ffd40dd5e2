"""Random numbers that do not depend on the device, so that its results can be held to the CPU's."""

import zlib
from collections import Counter

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

NEW = {torch.rand, torch.randn, torch.randint, torch.randperm}
FROM_A_TENSOR = {torch.rand_like, torch.randn_like, torch.bernoulli, torch.multinomial}
FROM_A_TENSOR |= {Tensor.multinomial, F.dropout, F.dropout2d, F.gumbel_softmax}
IN_PLACE = {Tensor.bernoulli_, Tensor.exponential_, Tensor.normal_, Tensor.uniform_}


class SameDraws(TorchFunctionMode):
    """Draws on the CPU, seeded by the function's name and the number of its calls."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function not in NEW | FROM_A_TENSOR | IN_PLACE:
            return function(*args, **kwargs)
        kwargs.pop("generator", None)
        self.calls[function] += 1
        seed = zlib.crc32(f"{function.__name__} {self.calls[function]}".encode())
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            if function in NEW:
                device = kwargs.pop("device", None) or "cpu"
                return function(*args, **kwargs).to(device)
            # The layout decides which value gets which draw.
            on_host = [x.cpu().contiguous() if isinstance(x, Tensor) else x for x in args]
            drawn = function(*on_host, **kwargs)
        return args[0].copy_(drawn) if function in IN_PLACE else drawn.to(args[0].device)
