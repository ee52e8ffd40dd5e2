"""The layout of what this library adds to a checkpoint."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

FORMAT_VERSION = 2

FORMAT_KEY = "lightning_tricks_format"
#: The whole config of a run from the command line.
CONFIG_KEY = "run_config"
#: The labels of the averages that `state_dict` holds. The list is empty for raw weights.
AVERAGED_KEY = "averaged"
#: The Trainer's precision.
PRECISION_KEY = "trained_precision"
#: The import paths of the classes of the `model` and the `data`.
CLASSES_KEY = "trained_classes"
#: The temperature or threshold that was fitted to `state_dict`, if one was.
CALIBRATION_KEY = "calibration"
#: Where Lightning keeps the constructor arguments of each.
ARGUMENT_KEYS = {"model": "hyper_parameters", "data": "datamodule_hyper_parameters"}


def require_known_version(version: Any) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ValueError("The checkpoint was written by a newer lightning_tricks. Upgrade it.")


def weight_records(checkpoint: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the states of the averages and ensembles that a checkpoint holds, by their label."""
    records = {}
    for label, state in checkpoint.get("callbacks", {}).items():
        if isinstance(state, dict) and {"version", "kind"} <= state.keys():
            require_known_version(state["version"])
            records[label] = state
    return records


def displaced_weights(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the raw weights in whose place a checkpoint's `state_dict` holds an average."""
    raw: dict[str, Tensor] = {}
    for state in weight_records(checkpoint).values():
        raw |= state.get("raw", {})
    return raw
