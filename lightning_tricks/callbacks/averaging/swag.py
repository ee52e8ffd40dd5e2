"""SWA-Gaussian (Maddox et al., arXiv 1902.02476)."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from lightning_tricks.callbacks.averaging.stored import StoredAverage
from lightning_tricks.callbacks.averaging.swa import SWA
from lightning_tricks.callbacks.progress import Start
from lightning_tricks.core import shards
from lightning_tricks.core.names import Patterns
from lightning_tricks.core.preserve import preserved_buffers_and_modes
from lightning_tricks.optim.averaging import add_to_variance_, remove_from_variance_


class SWAG(SWA):
    """Do what `SWA` does, and also fit a Gaussian to the weights that it averages.

    The covariance is diagonal plus low rank, which takes `rank` + 2 copies of the weights. The
    mean serves as SWA's does. After `fit`, `predict` averages the predictions of samples.

    Args:
        start: An epoch index (int) or a fraction of the run (float).
        lr: The constant rate of `SWA`. The spread of the Gaussian grows with it.
        lr_min: The end of the cyclic rate of `SWA`.
        rank: How many of the last deviations from the mean are kept; 0 for a diagonal alone.
        scale: Factor on the covariance; by default ½, or 1 for a diagonal alone.
        part: Patterns for the submodules to cover; by default all.
        device: Where to keep the copies, such as `cpu`; by default beside the weights.
        serve: Whether validation, checkpoints and the final module use the mean.
        bn_batches: Most batches to use for BatchNorm statistics; by default an epoch.
    """

    def __init__(
        self,
        start: Start = 0.75,
        lr: float | None = None,
        lr_min: float | None = None,
        rank: int = 20,
        scale: float | None = None,
        part: Patterns | None = None,
        device: str | None = None,
        serve: bool | None = None,
        bn_batches: int | None = None,
    ) -> None:
        if rank < 0 or rank == 1:
            raise ValueError(f"rank must be 0 or at least 2, not {rank}")
        if scale is not None and scale < 0:
            raise ValueError(f"scale cannot be negative, but is {scale}")
        super().__init__(start, lr, lr_min, part, device, serve, bn_batches)
        self.rank, self.scale = rank, scale

    def reset(self) -> None:
        super().reset()
        self._variance: dict[str, Tensor] = {}
        self._deviations: list[dict[str, Tensor]] = []

    def _deviation(self, name: str) -> Tensor:
        return self.store.hold(name, self.store.live(name)).sub_(self.store.average(name))

    def add(self, share: float) -> None:
        super().add(share)
        deviation = {name: self._deviation(name) for name in self.store.parameters}
        if self.count == 1:
            self._variance = {name: torch.zeros_like(zero) for name, zero in deviation.items()}
        for name, variance in self._variance.items():
            add_to_variance_(variance, deviation[name], self.count)
        self._deviations = [*self._deviations, deviation][-self.rank :] if self.rank else []

    def take_back(self) -> None:
        for name, variance in self._variance.items():
            remove_from_variance_(variance, self._deviation(name), self.count)
        del self._deviations[-1:]
        super().take_back()

    def sample(self, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        """Draw the covered parameters, by name. Sharded ranks need equally seeded generators."""
        self._require_average()
        return StoredAverage(self.state_dict() | {"scale": self.scale}).sample(generator)

    @contextmanager
    def sampled(self, generator: torch.Generator | None = None) -> Iterator[None]:
        """Put a sample, with BatchNorm statistics of its own, into the module within a block."""
        sample, store = self.sample(generator), self.store
        before = {name: store.live(name).clone() for name in store.parameters}
        with preserved_buffers_and_modes(store.network):
            try:
                store.write(sample)
                self.refitter.refit()
                yield
            finally:
                shards.reshard(store.network)
                for name, values in before.items():
                    store.live(name).copy_(values)

    def predict(self, batches: Tensor | Iterable[Any], samples: int = 30, seed: int = 0) -> Tensor:
        """Return class probabilities averaged over samples: the Bayesian model average.

        Args:
            batches: Inputs to the module's `forward`, which must return logits: one tensor, or
                batches of them. Of a tuple or list such as (images, labels), the first is used.
            samples: How many networks to draw.
            seed: Seed of the draws.
        """
        if samples < 1:
            raise ValueError(f"samples must be positive, not {samples}")
        # Read once, so that a loader that shuffles shows every network the same order.
        inputs = [batches] if isinstance(batches, Tensor) else list(batches)
        inputs = [batch[0] if isinstance(batch, tuple | list) else batch for batch in inputs]
        generator, total = torch.Generator().manual_seed(seed), torch.zeros(())
        for _ in range(samples):
            with self.sampled(generator), torch.no_grad():
                pl_module = self.refitter.pl_module
                precision = self.refitter.trainer.precision_plugin
                pl_module.eval()
                with precision.forward_context():
                    logits = [
                        pl_module(move_data_to_device(precision.convert_input(x), pl_module.device))
                        for x in inputs
                    ]
                total = total + torch.cat(logits).float().softmax(1).cpu()
        return total / samples

    def saved_state(self) -> dict[str, Any]:
        state = super().saved_state()
        if self.count and "variance" not in state:
            state["variance"] = self.store.gathered(self._variance)
            state["deviations"] = [self.store.gathered(column) for column in self._deviations]
            state["scale"] = self.scale
        return state

    def restore_average(self, state: dict[str, Any]) -> None:
        super().restore_average(state)
        self._variance = self.store.scattered(state.get("variance", {}))
        self._deviations = [self.store.scattered(column) for column in state.get("deviations", [])]
