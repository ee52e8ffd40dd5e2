"""Predicting with networks that are drawn from SWAG's Gaussian."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device, rank_zero_warn
from torch import Tensor

from lightning_tricks.callbacks.averaging.refitting import Refitter
from lightning_tricks.callbacks.averaging.stored import StoredAverage
from lightning_tricks.callbacks.rehearsal import quiet_lightning, quiet_trainer, rehearse
from lightning_tricks.core import shards
from lightning_tricks.core.namespaces import provides_loader
from lightning_tricks.core.preserve import preserved_buffers_and_modes
from lightning_tricks.optim.ensembling import mean_and_spread, mean_prediction
from lightning_tricks.optim.output_kinds import Kind, read_outputs
from lightning_tricks.optim.outputs import (
    Call,
    call_on_batch,
    concatenate_outputs,
    map_outputs,
    stack_outputs,
)
from lightning_tricks.optim.weight_store import WeightStore


class Posterior:
    """SWAG's Gaussian over the weights of a module. Its methods leave the module as it was.

    Args:
        stored: The Gaussian.
        pl_module: The module that samples are put into.
        precision: The Lightning precision in which it was trained.
        data: A DataModule or training loader, for BatchNorm; by default the module's own.
        refitter: That of a fit in this process, which knows the data and the device.
    """

    def __init__(
        self,
        stored: StoredAverage,
        pl_module: LightningModule,
        precision: Any = "32-true",
        data: Any = None,
        refitter: Refitter | None = None,
    ) -> None:
        self.stored = stored
        self.pl_module = pl_module
        self.precision = precision
        self.data = data
        self.refitter = refitter

    @contextmanager
    def sampled(self, generator: torch.Generator | None = None) -> Iterator[None]:
        """Put a sample, with BatchNorm statistics of its own, into the module within a block."""
        sample = self.stored.sample(generator)
        with self._preserved():
            self._with_trainer(lambda trainer: self._load(sample))
            yield

    def outputs(
        self, batches: Any, samples: int = 30, seed: int = 0, call: Call = call_on_batch
    ) -> Any:
        """Return each sampled network's raw outputs, stacked on a new first axis, on the CPU.

        Args:
            batches: One batch, or a loader or list of batches.
            samples: How many networks to draw. The paper uses 30.
            seed: Seed of the draws.
            call: Takes the module and a batch. By default `forward` gets what it asks for.
        """
        if samples < 1:
            raise ValueError(f"samples must be positive, not {samples}")
        # Read once, so that a loader that shuffles shows every network the same order.
        inputs = [batches] if _is_one_batch(batches) else list(batches)
        if not inputs:
            raise ValueError("There are no batches to predict.")
        generator = torch.Generator().manual_seed(seed)
        members = []

        def predict_with_each(trainer: Trainer) -> None:
            for _ in range(samples):
                self._load(self.stored.sample(generator))
                with preserved_buffers_and_modes(self.pl_module), torch.no_grad():
                    self.pl_module.eval()
                    outputs = [self._output(trainer, batch, call) for batch in inputs]
                members.append(concatenate_outputs(outputs))

        with self._preserved():
            self._with_trainer(predict_with_each)
        return stack_outputs(members)

    def predict(
        self,
        batches: Any,
        samples: int = 30,
        seed: int = 0,
        call: Call = call_on_batch,
        kind: Kind | None = None,
        class_axis: int | None = None,
    ) -> Any:
        """Return the Bayesian model average: mean probabilities, or for regression the mean.

        The first arguments are those of `outputs`.

        Args:
            kind: What `forward` returns; by default what the training loss took it for.
            class_axis: The axis of the classes, if an output has more than two.
        """
        members = self.outputs(batches, samples, seed, call)
        trained_as = self.stored.state.get("trained_as")
        reading = read_outputs(self.pl_module, members, kind, class_axis, trained_as)
        return mean_prediction(members, reading)

    def mean_and_spread(
        self, batches: Any, samples: int = 30, seed: int = 0, call: Call = call_on_batch
    ) -> tuple[Any, Any]:
        """Return the mean and the standard deviation of `outputs` over the samples."""
        return mean_and_spread(self.outputs(batches, samples, seed, call))

    def _output(self, trainer: Trainer, batch: Any, call: Call) -> Any:
        plugin = trainer.precision_plugin
        batch = move_data_to_device(plugin.convert_input(batch), self.pl_module.device)
        with plugin.forward_context():
            return map_outputs(call(self.pl_module, batch), Tensor.cpu)

    def _load(self, sample: dict[str, Tensor]) -> None:
        if self.refitter:
            WeightStore(self.pl_module).write(self.stored.state["average"] | sample)
            self.refitter.refit()
        else:
            self.stored.load(self.pl_module, sample)

    def _with_trainer(self, work: Callable[[Trainer], None]) -> None:
        """Do work that loads samples, with a Trainer that has the training data if they count."""
        pl_module = self.pl_module
        if self.refitter:
            with self.refitter.on_training_device():
                work(self.refitter.trainer)
        elif self.stored.needs_training_data(pl_module, sampled=True):
            lacks_loader = not provides_loader(pl_module, "train")
            if self.data is None and lacks_loader:
                raise ValueError(
                    "Each sample needs BatchNorm statistics of its own, from the training data. "
                    "Use SWAG.from_checkpoint(path, module, data)."
                )
            rehearse(pl_module, self.data, self.precision, work)
        else:
            with quiet_lightning():
                trainer = quiet_trainer(pl_module, self.precision)
            trainer.precision_plugin.convert_module(pl_module)
            work(trainer)

    @contextmanager
    def _preserved(self) -> Iterator[None]:
        store = WeightStore(self.pl_module)
        shards.reshard(self.pl_module)
        before = {name: store.live(name).clone() for name in self.stored.state["average"]}
        with preserved_buffers_and_modes(self.pl_module):
            try:
                yield
            finally:
                shards.reshard(self.pl_module)
                for name, values in before.items():
                    store.live(name).copy_(values)


def _is_one_batch(given: Any) -> bool:
    """Tell a batch such as (images, labels) from a list of batches."""
    if not (isinstance(given, list | tuple) and all(isinstance(x, Tensor) for x in given)):
        return isinstance(given, Tensor | Mapping)
    if len({len(part) for part in given}) != 1:
        return False
    if len({(part.shape[1:], part.dtype) for part in given}) > 1:
        return True
    if len(given) == 2:
        rank_zero_warn(
            "Taking two tensors of one shape for two batches. For one batch of inputs and "
            "targets, pass [batch]."
        )
    return False
