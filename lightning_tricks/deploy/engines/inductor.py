"""`torch.compile`, with the weights as constants."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def compiled(network: nn.Module) -> Callable[..., Any]:
    """Return a function that compiles the network for the shapes of its first call."""
    from torch._inductor import config

    def call(*args: Any) -> Any:
        return network(*args)

    # Freezing takes the weights for constants, so no two networks may share a code object.
    call.__code__ = call.__code__.replace()
    compiled_call = torch.compile(call, fullgraph=True, dynamic=False)

    def run(*args: Any) -> Any:
        with config.patch(freezing=True):
            return compiled_call(*(x.clone() if isinstance(x, Tensor) else x for x in args))

    return run
