"""SWA-Gaussian (Maddox et al., arXiv 1902.02476)."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_tricks.callbacks.averaging.posterior import Posterior
from lightning_tricks.callbacks.averaging.starting import AverageStart
from lightning_tricks.callbacks.averaging.stored import StoredAverage
from lightning_tricks.callbacks.averaging.swa import SWA
from lightning_tricks.callbacks.replay import training_loader
from lightning_tricks.core.names import Patterns
from lightning_tricks.optim.averaging import add_to_variance_, remove_from_variance_
from lightning_tricks.optim.output_kinds import Kind, kind_of_loss
from lightning_tricks.optim.weight_store import WeightStore
from lightning_tricks.storage.checkpoints import Checkpoint
from lightning_tricks.storage.formats import displaced_weights, weight_records
from lightning_tricks.storage.paths import PathLike


class SWAG(SWA):
    """Do what `SWA` does, and also fit a Gaussian to the weights that it averages.

    The covariance is diagonal plus low rank, which takes `rank` + 2 copies of the weights. The
    mean serves as SWA's does. After `fit`, `outputs`, `predict` and `mean_and_spread` run
    networks that are drawn from it. `from_checkpoint` offers the same without a fit.

    Args:
        start: An epoch index (int), a fraction of the run (float), `"plateau"` or a `Plateau`.
        lr: The constant rate of `SWA`. The spread of the Gaussian grows with it.
        lr_min: The end of the cyclic rate of `SWA`.
        rank: How many of the last deviations from the mean are kept; 0 for a diagonal alone.
        scale: Factor on the covariance; by default ½, or 1 for a diagonal alone.
        part: Patterns for the submodules to cover; by default all.
        device: Where to keep the copies, such as `cpu`; by default beside the weights.
        serve: Whether validation, checkpoints and the final module use the mean.
        bn_batches: Most batches to use for BatchNorm statistics; by default an epoch.
        every: Take the weights every so many steps, in place of each epoch's end. Aim at `rank`
            samples or more.
    """

    def __init__(
        self,
        start: AverageStart = 0.75,
        lr: float | None = None,
        lr_min: float | None = None,
        rank: int = 20,
        scale: float | None = None,
        part: Patterns | None = None,
        device: str | None = None,
        serve: bool | None = None,
        bn_batches: int | None = None,
        every: int | None = None,
    ) -> None:
        if rank < 0 or rank == 1:
            raise ValueError(f"rank must be 0 or at least 2, not {rank}")
        if scale is not None and scale < 0:
            raise ValueError(f"scale cannot be negative, but is {scale}")
        super().__init__(start, lr, lr_min, part, device, serve, bn_batches, every)
        self.rank = rank
        self.scale = scale
        self._training_data: Any = None

    def reset(self) -> None:
        super().reset()
        self._variance: dict[str, Tensor] = {}
        self._deviations: list[dict[str, Tensor]] = []
        self._trained_as: Kind | None = None
        self._kinds_of_loss: set[Kind | None] = set()

    def steps_between_samples(self, steps_left: int) -> int:
        # The deviations of neighbouring steps would all point the same way.
        return max(1, steps_left // max(self.rank, 20))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._training_data = training_loader(trainer)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        # A resumed run knows the kind already, and a compiled loss would hide it.
        is_known = trainer.global_step > 0 and self._trained_as is not None
        if not (self.has_stepped or is_known):
            self._kinds_of_loss.add(kind_of_loss(loss))
            agreed = len(self._kinds_of_loss) == 1
            self._trained_as = next(iter(self._kinds_of_loss)) if agreed else None

    def _deviation(self, name: str) -> Tensor:
        return self.store.hold(name, self.store.live(name)).sub_(self.store.average(name))

    def add(self, share: float) -> None:
        super().add(share)
        deviation = {name: self._deviation(name) for name in self.store.parameters}
        if self.count == 1:
            self._deviations = []
            self._variance = {name: torch.zeros_like(zero) for name, zero in deviation.items()}
        for name, variance in self._variance.items():
            add_to_variance_(variance, deviation[name], self.count)
        self._deviations = [*self._deviations, deviation][-self.rank :] if self.rank else []

    def take_back(self) -> None:
        for name, variance in self._variance.items():
            remove_from_variance_(variance, self._deviation(name), self.count)
        del self._deviations[-1:]
        super().take_back()

    def on_followed(self, earlier: dict[str, Tensor]) -> None:
        super().on_followed(earlier)
        for moment in self._variance, *self._deviations:
            moment.update({name: torch.zeros_like(self.store.average(name)) for name in earlier})

    def on_pruned(self, masks: dict[str, Tensor]) -> None:
        super().on_pruned(masks)
        for moment in self._variance, *self._deviations:
            for name, mask in masks.items():
                moment[name].mul_(mask.to(moment[name].device))

    def posterior(self) -> Posterior:
        """Return the Gaussian as it is now. Every rank must call this, and its methods."""
        self._require_average()
        state = self.state_dict()
        # A mean that serves lies in the module, where samples will overwrite it.
        mean = {name: values.clone() for name, values in state["average"].items()}
        stored = StoredAverage(state | {"average": mean, "scale": self.scale})
        trainer = self.refitter.trainer
        # A Trainer lets go of the training data when it validates or tests.
        refitter = None if trainer.train_dataloader is None else self.refitter
        datamodule = getattr(trainer, "datamodule", None)
        data = self._training_data if datamodule is None else datamodule
        return Posterior(stored, self.refitter.pl_module, trainer.precision, data, refitter)

    @staticmethod
    def from_checkpoint(
        path: PathLike, pl_module: LightningModule, data: Any = None, label: str | None = None
    ) -> Posterior:
        """Load a checkpoint's weights into a module, and return the Gaussian that it holds.

        Args:
            path: A run with SWAG, or a checkpoint of it that is not weights-only.
            pl_module: A module like the one that was trained, on the device to predict on.
            data: The training loader or DataModule. Only BatchNorm needs it.
            label: Which SWAG, such as `SWAG(start=0.75)`, if the run had several.
        """
        checkpoint = Checkpoint.read(path, mapped=False)
        records = {
            name: StoredAverage(state) for name, state in weight_records(checkpoint.content).items()
        }
        found = [name for name, stored in records.items() if stored.is_posterior]
        wanted = [name for name in found if label in (None, name)]
        if len(wanted) != 1:
            raise ValueError(
                f"{path} holds these SWAGs that have begun: {found}. It takes one, in a checkpoint "
                "that is not weights-only; label= picks among several."
            )
        stored = records[wanted[0]]
        checkpoint.restore_module(pl_module)
        if not stored.is_served:
            WeightStore(pl_module).write(displaced_weights(checkpoint.content))
        return Posterior(stored, pl_module, checkpoint.precision or "32-true", data)

    def sample(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        """Draw the covered parameters, by name. Sharded ranks need equally seeded generators."""
        return self.posterior().stored.sample(generator)

    def sampled(self, generator: torch.Generator | None = None) -> AbstractContextManager[None]:
        """Put a sample, with BatchNorm statistics of its own, into the module within a block."""
        return self.posterior().sampled(generator)

    def outputs(self, batches: Any, samples: int = 30, seed: int = 0, **options: Any) -> Any:
        """Return each sampled network's raw outputs, stacked. See `Posterior.outputs`."""
        return self.posterior().outputs(batches, samples, seed, **options)

    def predict(self, batches: Any, samples: int = 30, seed: int = 0, **options: Any) -> Any:
        """Return mean probabilities, or for regression the mean. See `Posterior.predict`."""
        return self.posterior().predict(batches, samples, seed, **options)

    def mean_and_spread(
        self, batches: Any, samples: int = 30, seed: int = 0, **options: Any
    ) -> tuple[Any, Any]:
        """Return the mean and the standard deviation of `outputs` over the samples."""
        return self.posterior().mean_and_spread(batches, samples, seed, **options)

    def current_state(self) -> dict[str, Any]:
        state = super().current_state()
        if self.count:
            # In the module's order, which decides each parameter's share of the random numbers.
            variance = {name: self._variance[name] for name in self.store.parameters}
            state["variance"] = self.store.gathered(variance)
            state["deviations"] = [self.store.gathered(column) for column in self._deviations]
            state["scale"] = self.scale
            state["trained_as"] = self._trained_as
        return state

    def take_over(self, state: dict[str, Any]) -> None:
        super().take_over(state)
        self._variance = self.store.scattered(state.get("variance", {}))
        self._deviations = [self.store.scattered(column) for column in state.get("deviations", [])]
        self._trained_as = state.get("trained_as")
