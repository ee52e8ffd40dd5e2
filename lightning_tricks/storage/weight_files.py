"""Files of weights: writing them, and reading them into a network."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from lightning_tricks.core.names import plain_name
from lightning_tricks.storage.files import replacing


def write_safetensors(path: Path, weights: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    # Copies, since safetensors refuses tied weights and channels-last layout.
    copies = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in weights.items()
    }
    with replacing(path) as temporary:
        temporary.touch()
        usual_mode = temporary.stat().st_mode
        try:
            save_file(copies, temporary, metadata)
        except SafetensorError as error:
            raise OSError(f"Could not write {path}: {error}") from error
        # safetensors leaves a file that only its owner can read.
        temporary.chmod(usual_mode)


def read_file(path: Path) -> dict[str, Any]:
    """Open what `torch.save` wrote, without running any of it."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint {path}. Look for checkpoints/last.ckpt.")
    try:
        # Only the format of torch 1.6 and later can be mapped.
        saved = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (EOFError, LookupError, OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise ValueError(
            f"{path} is not a checkpoint, is cut short, or holds pickled objects."
        ) from error
    if not isinstance(saved, dict):
        raise ValueError(f"{path} is not a checkpoint: it holds a {type(saved).__name__}.")
    return saved


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file, a Lightning checkpoint or a saved state dict."""
    if path.suffix == ".safetensors":
        return load_file(path)
    saved = read_file(path)
    return saved.get("state_dict", saved)


def load_weights(network: nn.Module, weights: Mapping[str, Tensor], source: str) -> None:
    """Load strictly from the weights of a network, or of a module that holds one such network."""
    wanted = {plain_name(key): key for key in network.state_dict()}
    saved = {plain_name(key): tensor for key, tensor in weights.items()}
    first = next(iter(wanted))
    prefixes = [key.removesuffix(first) for key in saved if f".{key}".endswith(f".{first}")]
    fitting = [
        prefix
        for prefix in prefixes
        if {key.removeprefix(prefix) for key in saved if key.startswith(prefix)} == wanted.keys()
    ]
    if len(fitting) != 1:
        raise ValueError(
            f"{source} holds {len(fitting)} networks with the layers of {type(network).__name__}, "
            "not one. Pass the module that was saved."
        )
    network.load_state_dict({key: saved[fitting[0] + name] for name, key in wanted.items()})
