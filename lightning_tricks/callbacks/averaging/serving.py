"""Which average serves."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_tricks.core.namespaces import has_class


def averagers(trainer: Trainer) -> list[Any]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [callback for callback in callbacks if has_class(callback, "WeightAverage")]


@contextmanager
def raw_weights(trainer: Trainer) -> Iterator[None]:
    """Take every average out of the module for the length of a `with` block."""
    with ExitStack() as undo:
        for averager in averagers(trainer):
            if averager.has_store and averager.store.applied:
                averager.store.restore()
                undo.callback(averager.store.apply)
        yield


def choose_servers(trainer: Trainer, covered: dict[Any, set[str]]) -> list[Any]:
    """Pick among averagers, given the tensors that each covers, so that no two overlap.

    One with `serve=True` comes first, and then the one that is listed last.
    """
    servers: list[Any] = []
    by_priority = sorted(covered, key=lambda averager: bool(averager.serve))
    for averager in reversed(by_priority):
        rival = next((server for server in servers if covered[server] & covered[averager]), None)
        if rival and averager.serve:
            raise ValueError(
                f"{averager.label} and {rival.label} cover the same weights, so only one of them "
                "can have serve=True."
            )
        if not rival and averager.serve is not False:
            servers.append(averager)
    builtins = "StochasticWeightAveraging", "WeightAveraging"
    if servers and any(has_class(callback, *builtins) for callback in trainer.callbacks):  # type: ignore[attr-defined]
        raise ValueError(
            f"{servers[0].label} and Lightning's own weight averaging would overwrite each other. "
            "Keep only one."
        )
    if servers and (others := [averager.label for averager in covered if averager not in servers]):
        rank_zero_info(
            f"Validation, checkpoints and the final module use "
            f"{', '.join(server.label for server in servers)}. Only recorded: {', '.join(others)}."
        )
    return servers
