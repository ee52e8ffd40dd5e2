"""Switching off TF32, with which NVIDIA's cards keep only 10 bits of each factor in fp32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute fp32 convolutions and matrix products in full precision."""
    backends: Any = torch.backends
    # Since torch 2.9, the older flags cannot be read once a user has set the newer ones.
    if hasattr(backends.cudnn, "conv"):
        owners = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
        changes: Any = [(o, "fp32_precision", "ieee") for o in owners if o.fp32_precision == "tf32"]
    else:
        owners = [backends.cudnn, backends.cuda.matmul]
        changes = [(owner, "allow_tf32", False) for owner in owners if owner.allow_tf32]
    with ExitStack() as undo:
        for owner, flag, value in changes:
            undo.callback(setattr, owner, flag, getattr(owner, flag))
            setattr(owner, flag, value)
        yield
