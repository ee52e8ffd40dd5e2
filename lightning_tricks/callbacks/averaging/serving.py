"""Which average serves, and how it gets into every checkpoint."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_tricks.core.namespaces import has_class


def averagers(trainer: Trainer) -> list[Any]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [callback for callback in callbacks if has_class(callback, "WeightAverage")]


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


class CheckpointHook:
    """Stands in front of a module's `on_save_checkpoint` during one Trainer's fit.

    That is the only hook that Lightning calls for a weights-only checkpoint.
    """

    def __init__(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.trainer, self.pl_module = trainer, pl_module
        self.shadowed = vars(pl_module).get("on_save_checkpoint")

    @classmethod
    def install(cls, trainer: Trainer, pl_module: LightningModule) -> None:
        cls.remove(pl_module)
        vars(pl_module)["on_save_checkpoint"] = cls(trainer, pl_module)

    @classmethod
    def remove(cls, pl_module: LightningModule) -> None:
        if isinstance(hook := vars(pl_module).get("on_save_checkpoint"), cls):
            del vars(pl_module)["on_save_checkpoint"]
            if hook.shadowed:
                vars(pl_module)["on_save_checkpoint"] = hook.shadowed

    def __call__(self, checkpoint: dict[str, Any]) -> None:
        # After a crash the hook stays for a last checkpoint, but must not serve another Trainer.
        if self.trainer is not None and self.pl_module.trainer is self.trainer:
            for averager in averagers(self.trainer):
                averager.put_into_checkpoint(checkpoint)
        if self.shadowed:
            self.shadowed(checkpoint)
        else:
            type(self.pl_module).on_save_checkpoint(self.pl_module, checkpoint)

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the module must not drag the Trainer along.
        return vars(self) | {"trainer": None}
