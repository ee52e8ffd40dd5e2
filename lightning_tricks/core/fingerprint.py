"""Telling sets of weights apart, at a cost that hardly grows with their size."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_tricks.core import shards
from lightning_tricks.core.names import plain_name

VALUES_PER_TENSOR = 256


def fingerprint(module: nn.Module, state: Mapping[str, Tensor] | None = None) -> str:
    """Digest some values of each parameter: the module's own, or those of a `state_dict` for it.

    They are rounded to bf16, so that it is the same on any device, in that precision and above.
    Every rank of a sharded module must call this.
    """
    parameters = {plain_name(name): value for name, value in module.named_parameters()}
    source = parameters if state is None else {plain_name(k): v for k, v in state.items()}
    samples = []
    for name in sorted(parameters.keys() & source.keys()):
        if not nn.parameter.is_lazy(source[name]):
            values = shards.whole(source[name].detach()).flatten()
            samples.append(values[:: len(values) // VALUES_PER_TENSOR + 1].float())
    if not samples:
        return ""
    joined = torch.cat([sample.to(samples[0].device) for sample in samples]).cpu()
    return hashlib.sha256(joined.bfloat16().float().numpy().tobytes()).hexdigest()
