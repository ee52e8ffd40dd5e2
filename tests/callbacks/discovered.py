"""Every exported callback, built with the least that it needs, and what it must leave behind."""

import inspect
from pathlib import Path

import torch
from safetensors.torch import load_file

from lightning_tricks import callbacks

# Arguments without a default, or whose default does not suit a toy, by their name.
ARGUMENTS = {"threshold": 0.2, "blocks": "0", "start": 1, "cycles": 2, "every_n_steps": 4}
ARGUMENTS |= {"generator": "painter", "noise_size": 4, "l2": 0.1, "limit": 0.5, "period": 3}
OWN_TO_A_RUN = {"run", "folder", "token"}
# These need more of a module than the toys have. Their own tests hold them to the same demands.
APART = "HardSamples", "LinearProbeFineTuning"
NAMES = [name for name in callbacks.__all__ if name not in APART]


def build(name, leave_out=None):
    cls = getattr(callbacks, name)
    parameters = inspect.signature(cls).parameters.keys() - {leave_out}
    return cls(**{key: value for key, value in ARGUMENTS.items() if key in parameters})


def results(run, callback):
    """Return the module's state and the callback's, with files replaced by what they hold."""

    def comparable(value):
        if isinstance(value, dict):
            return {key: comparable(item) for key, item in value.items() if key not in OWN_TO_A_RUN}
        if isinstance(value, list):
            return [comparable(item) for item in value]
        if isinstance(value, str):
            return load_file(value) if Path(value).is_file() else list(value.encode())
        if isinstance(value, torch.Tensor):
            # Sums of float32 weights are no more exact for being kept in float64.
            return value.float() if value.dtype == torch.float64 else value.clone()
        return value

    return comparable({"module": dict(run.module.state_dict()), "state": callback.state_dict()})
