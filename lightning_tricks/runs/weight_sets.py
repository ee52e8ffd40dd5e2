"""The sets of weights that a checkpoint holds or points to."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_tricks.callbacks.averaging.snapshots import find_member
from lightning_tricks.callbacks.averaging.stored import StoredAverage
from lightning_tricks.callbacks.averaging.stored_history import StoredHistory
from lightning_tricks.core.names import plain_name
from lightning_tricks.optim.weight_store import WeightStore
from lightning_tricks.runs.ensembling import can_ensemble
from lightning_tricks.storage.checkpoints import Checkpoint
from lightning_tricks.storage.formats import displaced_weights, weight_records
from lightning_tricks.storage.weight_files import load_weights, read_weights

RAW = "raw"
#: The weights of a file that does not say whether they are raw or averaged.
STORED = "stored"
SAMPLES = ", samples"
HISTORY_NAME = re.compile(
    r"EMA\(decay=(?P<decay>\d*\.?\d+)(, warmup=False)?\)"
    r"|SWA\(start=(?P<start>\d*\.?\d+)(, every=1)?\)"
)
MAX_HISTORY_STEPS = 10**8
#: Where Lightning's own `WeightAveraging` keeps the raw weights.
LIGHTNINGS_RAW_KEY = "current_model_state"


@dataclass(frozen=True)
class Weights:
    """One network's weights.

    Attributes:
        load: Puts them into a module that holds the checkpoint's own. None if they are those.
        needs_data: Whether `load` recomputes BatchNorm, and so must run in a rehearsal.
        run: The other run whose module takes them, for an ensemble of runs.
    """

    load: Callable[[LightningModule], None] | None = None
    needs_data: bool = False
    run: Any = None


@dataclass(frozen=True)
class WeightSet:
    """One network, or the members of an ensemble with their shares."""

    name: str
    members: Sequence[Weights]
    given_shares: Sequence[float] | None = None

    @property
    def shares(self) -> Tensor:
        shares = torch.tensor(self.given_shares or [1.0] * len(self.members))
        if len(shares) != len(self.members):
            raise ValueError(f"{self.name} has other members than when it was compared.")
        return shares / shares.sum()


def served_name(checkpoint: Checkpoint) -> str:
    """Name the weights that the checkpoint's `state_dict` holds."""
    if LIGHTNINGS_RAW_KEY in checkpoint.content:
        return "WeightAveraging"
    if checkpoint.averaged is None:
        return STORED
    return " + ".join(checkpoint.averaged) or RAW


def weight_sets(
    checkpoint: Checkpoint, model: LightningModule, swag_samples: int
) -> dict[str, list[Weights]]:
    """Return the raw weights, if the checkpoint has them, then each average and ensemble."""
    sets: dict[str, list[Weights]] = {}
    if raw := displaced_weights(checkpoint.content):
        sets[RAW] = [Weights(lambda module: WeightStore(module).write(raw))]
    elif theirs := checkpoint.content.get(LIGHTNINGS_RAW_KEY):
        sets[RAW] = [Weights(partial(load_weights, weights=theirs, source=str(checkpoint.path)))]
    served = served_name(checkpoint)
    if served not in weight_records(checkpoint.content):
        sets[served] = [Weights()]
    for label, state in weight_records(checkpoint.content).items():
        if "average" in state:
            sets |= _averages(label, StoredAverage(state), model, swag_samples)
        if state.get("members") and can_ensemble(model):
            sets[label] = [
                Weights(partial(_load_member, checkpoint, path)) for path in state["members"]
            ]
    return sets


def _averages(
    label: str, average: StoredAverage, model: LightningModule, samples: int
) -> dict[str, list[Weights]]:
    is_in_place = average.is_served and not average.state["stale"]
    mean = Weights() if is_in_place else Weights(average.load, average.needs_training_data(model))
    if not (average.is_posterior and can_ensemble(model)):
        return {label: [mean]}
    needs_data = average.needs_training_data(model, sampled=True)
    drawn = [Weights(partial(_load_sample, average, seed), needs_data) for seed in range(samples)]
    return {label: [mean], label + SAMPLES: drawn}


def _history(checkpoint: Checkpoint) -> StoredHistory | None:
    for state in weight_records(checkpoint.content).values():
        if state["kind"] == "AverageHistory" and state["count"]:
            if state["count"] > MAX_HISTORY_STEPS:
                raise ValueError(
                    f"{checkpoint.path} has a history of over {MAX_HISTORY_STEPS:,} steps."
                )
            return StoredHistory(state, checkpoint.path)
    return None


def _rebuilt(history: StoredHistory, model: LightningModule, way: str, value: float) -> Weights:
    """Return an average of the history. It is worked out when it is loaded."""
    outline = StoredAverage(history.state | {"stale": True, "recompute": True})
    return Weights(
        lambda module: getattr(history, way)(value).load(module), outline.needs_training_data(model)
    )


def history_sweep(checkpoint: Checkpoint, model: LightningModule) -> dict[str, Weights]:
    """Return the usual averages that an `AverageHistory` can rebuild, by their label."""
    if (history := _history(checkpoint)) is None:
        return {}
    return {label: _rebuilt(history, model, *choice) for label, choice in history.choices().items()}


def from_history(checkpoint: Checkpoint, model: LightningModule, name: str) -> Weights | None:
    """Return the average that a name such as `EMA(decay=0.98)` asks of the history, if any."""
    match = HISTORY_NAME.fullmatch(name)
    if match is None or (history := _history(checkpoint)) is None:
        return None
    if match["decay"]:
        return _rebuilt(history, model, "ema", float(match["decay"]))
    start = int(match["start"]) if match["start"].isdecimal() else float(match["start"])
    return _rebuilt(history, model, "swa", start)


def soup_of(states: Sequence[dict[str, Any]], model: LightningModule) -> Weights:
    """Return the mean of several state dicts, with BatchNorm statistics of its own."""
    names = WeightStore(model).names
    plain = [{plain_name(key): value for key, value in state.items()} for state in states]
    covered = [name for name in names if all(name in state for state in plain)]
    mean = {name: sum(state[name].double() for state in plain) / len(plain) for name in covered}
    # Statistics that all the runs share were frozen in training.
    frozen = [
        name.removesuffix(".running_mean")
        for name in covered
        if name.endswith(".running_mean")
        and all(state[name].equal(plain[0][name]) for state in plain)
    ]
    average = StoredAverage({"average": mean, "stale": True, "recompute": True, "frozen": frozen})
    return Weights(average.load, average.needs_training_data(model))


def _load_sample(average: StoredAverage, seed: int, module: LightningModule) -> None:
    average.load(module, average.sample(torch.Generator().manual_seed(seed)))


def _load_member(checkpoint: Checkpoint, saved: Any, module: LightningModule) -> None:
    path = find_member(saved, checkpoint.path)
    load_weights(module, read_weights(path), str(path))
