"""Files of weights: writing them, and reading them into a network."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, load_file, save_file
from torch import Tensor, nn

from lightning_tricks.core.names import plain_name
from lightning_tricks.storage.files import replacing
from lightning_tricks.storage.paths import may_map
from lightning_tricks.storage.torch_files import read_torch_file

TORCH_SUFFIXES = (".ckpt", ".pt", ".pth", ".safetensors")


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


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file, a Lightning checkpoint or a saved state dict."""
    if path.suffix == ".safetensors":
        try:
            return load_file(path) if may_map(path) else load(path.read_bytes())
        except SafetensorError as error:
            raise ValueError(f"{path} is no safetensors file, or is cut short: {error}") from error
    saved, _ = read_torch_file(path)
    return saved.get("state_dict", saved)


def require_fit(
    own: Mapping[str, Any], saved: Mapping[str, Any], source: object, strict: bool = True
) -> None:
    """Raise unless saved weights have the shapes and, if `strict`, all the names of one's own."""
    here = {plain_name(name): _shape(value) for name, value in own.items()}
    there = {plain_name(name): _shape(value) for name, value in saved.items()}
    for name in [*here, *there]:
        shapes = there.get(name, "absent"), here.get(name, "absent")
        excused = not strict if "absent" in shapes else "present" in shapes
        if shapes[0] != shapes[1] and not excused:
            raise ValueError(
                f"{source} holds another network and does not fit this model: {name} is "
                f"{shapes[0]} there and {shapes[1]} here."
            )


def put_weights(module: nn.Module, weights: Mapping[str, Any]) -> None:
    """Load those of a module's weights that are given, whether or not its parts are compiled."""
    keys = {plain_name(key): key for key in module.state_dict()}
    renamed = {keys.get(plain_name(key), key): value for key, value in weights.items()}
    # The original also has the versions of the layers.
    module.load_state_dict(weights if renamed.keys() == weights.keys() else renamed, strict=False)


def _shape(value: Any) -> tuple[int, ...] | str:
    known = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    return tuple(value.shape) if known else "present"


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
    chosen = {key: saved[fitting[0] + name] for name, key in wanted.items()}
    require_fit(network.state_dict(), chosen, source)
    network.load_state_dict(chosen)
