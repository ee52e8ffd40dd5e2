"""Switching off TF32, with which NVIDIA's cards keep only 10 bits of each factor in fp32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute fp32 convolutions and matrix products in full precision."""
    backends: Any = torch.backends
    # `allow_tf32` cannot be read once a user has set `fp32_precision`.
    owners = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
    rounding = [owner for owner in owners if owner.fp32_precision == "tf32"]
    with ExitStack() as undo:
        for owner in rounding:
            undo.callback(setattr, owner, "fp32_precision", "tf32")
            owner.fp32_precision = "ieee"
        yield
