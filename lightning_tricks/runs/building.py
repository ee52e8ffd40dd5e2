"""Building a model and its data, from a user's config or from a checkpoint's."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from lightning_tricks.core.preserve import preserved_rng, seed_generators
from lightning_tricks.runs.inheriting import inherit_section, read_section
from lightning_tricks.runs.linking import (
    inline_cfg_files,
    is_ours,
    link_data,
    link_networks,
    link_task,
    size_torchvision_heads,
)
from lightning_tricks.runs.pretrained import (
    link_image_size,
    link_length,
    link_pretrained_input,
    settle_start,
)
from lightning_tricks.storage.checkpoints import Checkpoint, Config
from lightning_tricks.storage.described import Described
from lightning_tricks.storage.formats import ARGUMENT_KEYS
from lightning_tricks.storage.paths import as_path
from lightning_tricks.storage.torch_files import read_torch_file
from lightning_tricks.storage.trust import Trust

# Unrelated datasets may share a few files.
TOLERATED_SHARE = 0.02


class Builder(Protocol):
    """Turns the sections of a config into objects."""

    def section(self, name: str, description: Config) -> Any:
        """Return the `model` or the `data`."""

    def trainer_options(self, settings: Config) -> dict[str, Any]:
        """Return the keyword arguments of the Trainer."""


@dataclass
class StoredBuilder:
    """Builds a config that came, at least in part, from a checkpoint."""

    checkpoint: Checkpoint
    trust: Trust

    def section(self, name: str, description: Config) -> Any:
        reader = self.checkpoint.reader(self.trust)
        with self.checkpoint.blamed():
            build: Callable[[], Any] = read_section(reader, name, description).build
            built = self.checkpoint.build(build, reader) if name == "model" else build()
        if not isinstance(built, LightningModule if name == "model" else LightningDataModule):
            raise ValueError(f"{self.checkpoint.path} has a {type(built).__name__} as its {name}.")
        self._keep_hyperparameters_plain(name, built, description)
        if name == "data":
            self.checkpoint.restore_data(built)
        return built

    def rebuilt(self, name: str, **changed: Any) -> Any:
        """Build the checkpoint's own `model` or `data`, with some arguments replaced."""
        description = inherit_section(self.checkpoint, name, self.trust)
        description["init_args"] = description.get("init_args", {}) | changed
        return self.section(name, description)

    @contextmanager
    def as_in_training(self) -> Iterator[None]:
        """Seed the generators as the fit did before it built its data, for a block."""
        with preserved_rng(torch.device("cpu")):
            if self.checkpoint.seed is not None:
                seed_generators(self.checkpoint.seed)
            yield

    def rewind(self, **changed: Any) -> None:
        """Draw what the fit had drawn by the time of `setup`: for its data, then its model."""
        seed_generators(self.checkpoint.seed or 0)
        if "data" in self.checkpoint.config:
            self.rebuilt("data", **changed)
        self.rebuilt("model")

    def _keep_hyperparameters_plain(self, name: str, built: Any, description: Config) -> None:
        """Leave `hparams` as LightningCLI does, so that the next checkpoint pickles nothing."""
        arguments = description.get("init_args", {}) | description.get("dict_kwargs", {})
        if isinstance(built, Described):
            built.adopt_arguments(arguments)
            return
        earlier = self.checkpoint.content.get(ARGUMENT_KEYS[name], {})
        if built.hparams:
            built.hparams.update({key: arguments[key] for key in built.hparams if key in arguments})
            # The module's own `load_from_checkpoint` needs what LightningCLI noted there.
            built.hparams.update({k: v for k, v in earlier.items() if str(k).startswith("_")})

    def trainer_options(self, settings: Config) -> dict[str, Any]:
        with self.checkpoint.blamed():
            return self.checkpoint.reader(self.trust).arguments(Trainer, settings).build()


class DataCache:
    """Keeps the last of our DataModules for the next new run that asks for the same."""

    key: str | None = None
    data: Any = None


def build_new(
    config: Config, builder: Builder, cache: DataCache | None = None
) -> tuple[LightningModule, LightningDataModule | None]:
    """Build the `model` and `data` of a new run, and write back what they decided."""
    data = None
    settle_start(config)
    if config.get("data"):
        link_data(config)
        link_pretrained_input(config)
        data = _cached_data(config["data"], builder, cache or DataCache())
        decided = getattr(data, "network_arguments", {})
        link_networks(config, decided)
        link_image_size(config, data)
        link_length(config, data)
        link_task(config, data)
        size_torchvision_heads(config, decided)
        _refuse_validation_that_trained(config, data)
    model = builder.section("model", config["model"])
    inline_cfg_files(config)
    for name, built in {"model": model, "data": data}.items():
        if isinstance(built, Described):
            built.adopt_arguments(config[name].get("init_args", {}))
    return model, data


def _refuse_validation_that_trained(config: Config, data: Any) -> None:
    """Raise if the weights that a run starts from were trained on its validation images."""
    weights = config["model"].get("init_args", {}).get("weights")
    if not (
        isinstance(weights, str) and weights.endswith(".ckpt") and hasattr(data, "share_seen_by")
    ):
        return
    if as_path(weights).is_file():
        states = [
            state
            for state in read_torch_file(as_path(weights))[0].values()
            if isinstance(state, dict)
        ]
        share = max((data.share_seen_by(state) for state in states), default=0)
        if share > TOLERATED_SHARE:
            raise ValueError(
                f"{weights} was trained on {share:.0%} of this run's validation images. Keep that "
                "run's val_fraction, split_seed and fold, or give the data a val folder."
            )


def _cached_data(description: Config, builder: Builder, cache: DataCache) -> Any:
    key = json.dumps(description)
    if not is_ours(description) or cache.key != key:
        # Free the old images before the new ones come.
        cache.key = cache.data = None
        cache.data = builder.section("data", description)
        cache.key = key
    return cache.data


def build_stored(
    config: Config, builder: StoredBuilder, relink: bool
) -> tuple[LightningModule, LightningDataModule | None]:
    """Build the `model` and `data` for a checkpoint, whose weights are left to the caller.

    Args:
        config: The checkpoint's config, with any flags laid over it.
        builder: Has the checkpoint.
        relink: Whether flags touched either. They may have undone what the data decided.
    """
    inline_cfg_files(config)
    data = None
    if config.get("data"):
        link_data(config)
        data = builder.section("data", config["data"])
        if relink:
            link_networks(config, getattr(data, "network_arguments", {}))
    return builder.section("model", config["model"]), data
