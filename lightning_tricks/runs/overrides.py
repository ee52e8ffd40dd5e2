"""Refusing a flag that a checkpoint would overrule."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_tricks.core.preserve import preserved_rng, seed_generators
from lightning_tricks.runs.building import StoredBuilder
from lightning_tricks.storage.checkpoints import Checkpoint, Config
from lightning_tricks.storage.formats import weight_records
from lightning_tricks.storage.starting_points import is_starting_point


def changes(before: Any, after: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the flag and the new value of each setting that differs between two configs.

    >>> list(changes({"a": {"init_args": {"lr": 1}}}, {"a": {"init_args": {"lr": 2}}}))
    [('a.lr', 2)]
    """
    if before is None and isinstance(after, dict):
        before = {}
    if not (isinstance(before, dict) and isinstance(after, dict)):
        if before != after:
            yield key, after
        return
    for name in before | after:
        inner = key if name in ("init_args", "dict_kwargs") else f"{key}.{name}".lstrip(".")
        yield from changes(before.get(name), after.get(name), inner)


def overruled(flag: str, remedy: str = "Leave out that change, or start a new run.") -> ValueError:
    return ValueError(
        f"{flag} differs from the checkpoint's, whose state would overrule it. {remedy}"
    )


def refuse_overruled(
    stored: Config, wanted: Config, model: LightningModule, builder: StoredBuilder, training: bool
) -> None:
    """Raise if the flags changed a stored config where that can have no effect."""
    if stored.get("seed_everything", wanted["seed_everything"]) != wanted["seed_everything"]:
        raise ValueError(
            "--seed_everything differs from the checkpoint's. A resumed run keeps its generators, "
            "and another seed could split the data otherwise. Leave it out."
        )
    changed = dict(changes(stored.get("model", wanted["model"]), wanted["model"], "model"))
    restored = model.restored_arguments(training) if hasattr(model, "restored_arguments") else []  # type: ignore[operator]
    for flag, value in changed.items():
        if is_starting_point(flag.rpartition(".")[2], value):
            remedy = "Give either --ckpt_path or weights to start from. --use picks stored ones."
            raise overruled(flag, remedy)
        if (argument := ".".join(flag.split(".")[:2])).removeprefix("model.") in restored:
            raise overruled(argument)
    if changed and (tensor := _changed_tensor(stored["model"], wanted["model"], builder, changed)):
        raise overruled(f"With {', '.join(changed)}, {tensor}")


def _changed_tensor(
    before: Config, after: Config, builder: StoredBuilder, flags: Collection[str]
) -> str | None:
    """Name a stored tensor that the flags set, such as YOLO's anchors or an initial weight."""
    # Another flag, such as an activation, may change the initial weights and still have an effect.
    initialises = any("init" in flag.rpartition(".")[2].split("_") for flag in flags)

    def tensors(description: Config) -> dict[str, torch.Tensor]:
        with preserved_rng(torch.device("cpu")):
            seed_generators(0)
            model: nn.Module = builder.section("model", description)
        named = [*model.named_buffers(), *(model.named_parameters() if initialises else ())]
        return {name: values for name, values in named if name in builder.checkpoint.weights}

    old = tensors(before)
    for name, values in tensors(after).items():
        if name in old and values.shape == old[name].shape and not values.equal(old[name]):
            return name
    return None


def refuse_other_average(checkpoint: Checkpoint, averagers: list[Any]) -> None:
    """Raise if averaging callbacks ask for other weights than a checkpoint is scored with."""
    willing = [averager for averager in averagers if averager.serve is not False]
    served = checkpoint.averaged or []
    waiting = [
        label
        for label, state in weight_records(checkpoint.content).items()
        if not state.get("count", 1)
    ]
    asking = [averager for averager in willing if averager.serve] or willing[-1:]
    declining = [averager for averager in averagers if averager.serve is False]
    unmet = [averager for averager in asking if averager.label not in (*served, *waiting)]
    unmet += [averager for averager in declining if averager.label in served]
    if unmet:
        raise ValueError(
            f"{unmet[0].label} acts only in training, and {checkpoint.path} is scored with "
            f"{', '.join(served) or 'its raw weights'}. Choose other weights with --use NAME."
        )
