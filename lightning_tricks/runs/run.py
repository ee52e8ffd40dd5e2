"""A run, opened from its folder or from any checkpoint."""

import re
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_tricks.callbacks.rehearsal import rehearse
from lightning_tricks.callbacks.replay import training_batches
from lightning_tricks.core.finite import finite_names, first_non_finite
from lightning_tricks.core.hardware import AUTOCAST, autocast, preferred_precision
from lightning_tricks.core.namespaces import provides_loader
from lightning_tricks.core.preserve import preserved_rng
from lightning_tricks.runs.building import StoredBuilder
from lightning_tricks.runs.ensembling import Ensembled, Member, ensembled
from lightning_tricks.runs.preparation import Preparation
from lightning_tricks.runs.recipes import Ingredient, Recipe, read_recipes
from lightning_tricks.runs.weight_sets import (
    RAW,
    STORED,
    Weights,
    WeightSet,
    from_history,
    history_sweep,
    served_name,
    soup_of,
    weight_sets,
)
from lightning_tricks.storage.checkpoints import Checkpoint
from lightning_tricks.storage.described import Described
from lightning_tricks.storage.formats import weight_records
from lightning_tricks.storage.paths import PathLike
from lightning_tricks.storage.run_folder import RunFolder
from lightning_tricks.storage.trust import Trust
from lightning_tricks.storage.weight_files import put_weights, require_fit

SWAG_SAMPLES = 30


class NeedsDataError(ValueError):
    """A set of weights cannot be made without the training data."""


class Run:
    """A trained model, with every set of weights that its run recorded. Get one from `open`.

    Attributes:
        model: In evaluation mode, with the weights that the checkpoint serves.
        checkpoint: The file that was opened.
        swag_samples: How many networks an ensemble of SWAG's samples has.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: LightningModule,
        data: Callable[[], Any],
        rewind: Callable[[], None] | None = None,
        trust: Collection[str] | None = (),
        is_data_rebuilt: bool = False,
    ) -> None:
        self.checkpoint = checkpoint
        self.model = model
        self.swag_samples = SWAG_SAMPLES
        #: The ensemble that `model` answers as, within `using`.
        self.ensemble: Ensembled | None = None
        self._make_data = data
        self.preparation = Preparation(model, lambda: self.data, rewind, is_data_rebuilt)
        self._trust = trust
        self._served = self._restore_model()

    @classmethod
    def open(
        cls,
        path: PathLike,
        model: LightningModule | None = None,
        data: Any = None,
        trust: Collection[str] = (),
        root: PathLike | None = None,
    ) -> "Run":
        """Open a run of our command, or of any Trainer. Nothing in its files is executed.

        Args:
            path: A checkpoint or a run folder, local or a URL of fsspec. A folder gives its
                `last.ckpt`, or else its only checkpoint.
            model: The module to load the weights into, where the file cannot rebuild it.
            data: Likewise its DataModule or training loader. Only weights whose BatchNorm
                statistics must be recomputed need one.
            trust: Packages whose classes the checkpoint may name, beside the known ones.
            root: Where the data is now, if it has moved.
        """
        # Training may go on, and replace the file.
        return cls._of(Checkpoint.read(path, mapped=False), model, data, trust, root)

    @classmethod
    def _of(
        cls, checkpoint: Checkpoint, model: Any, data: Any, trust: Collection[str], root: Any
    ) -> "Run":
        builder = StoredBuilder(checkpoint, Trust.of(trust))
        moved = {} if root is None else {"root": str(root)}

        def make_data() -> Any:
            if isinstance(data, Described):
                checkpoint.restore_data(data)
            if data is not None or not (moved or "data" in checkpoint.config):
                return data
            with builder.as_in_training():
                return builder.rebuilt("data", **moved)

        is_given = model is not None
        if not is_given:
            with preserved_rng(torch.device("cpu")):
                model = builder.rebuilt("model")
        can_rewind = data is None and checkpoint.seed is not None and "model" in checkpoint.config
        rewind = partial(builder.rewind, **moved) if can_rewind else None
        return cls(checkpoint, model, make_data, rewind, None if is_given else trust, data is None)

    def _restore_model(self) -> dict[str, Any]:
        """Load the checkpoint as Lightning would, and return the weights that it serves."""
        if unopened := self.checkpoint.unopened:
            rank_zero_warn(f"The pickled objects under {', '.join(unopened)} were left unread.")
        self.preparation.set_up_model()
        if str(self.checkpoint.precision).startswith("64"):
            self.model.double()
        self._must_be_finite = finite_names(self.model)
        served = self.checkpoint.restore_module(self.model)
        self._require_finite(self.served)
        self.model.eval()
        return served

    def _require_finite(self, name: str) -> None:
        if spoilt := first_non_finite(self.model, self._must_be_finite):
            raise FloatingPointError(
                f"The {name} weights of {self.checkpoint.path} cannot be used: {spoilt} is not "
                "finite. That run diverged."
            )

    @cached_property
    def data(self) -> Any:
        """The run's DataModule, built on first use, or None if the checkpoint describes none."""
        return self._make_data()

    def use_data(self, data: Any) -> None:
        """Take training batches from this DataModule from now on."""
        if vars(self).get("data") is not data:
            self.data = data
            self.preparation = Preparation(self.model, lambda: data)

    @property
    def folder(self) -> Path:
        return RunFolder.around(self.checkpoint.path).path

    @property
    def precision(self) -> Any:
        """The precision of training or, where that is not recorded, the module's own choice."""
        return self.checkpoint.precision or preferred_precision(self.model)

    def autocast(self) -> torch.autocast:
        """Return a context in which the model computes in the run's precision."""
        return autocast(self.model.device, AUTOCAST.get(self.precision, torch.float32))

    @property
    def served(self) -> str:
        """The name of the weights that `model` holds outside of `using`."""
        return served_name(self.checkpoint)

    @property
    def names(self) -> list[str]:
        """`raw`, each average by its label, each ensemble, and what `compare` has added."""
        return list({**self.recorded(), **self.recipes})

    def recorded(self) -> dict[str, list[Weights]]:
        """Return the members of each set of weights that training left, by its name."""
        return weight_sets(self.checkpoint, self.model, self.swag_samples) | self._sweep

    @cached_property
    def _sweep(self) -> dict[str, list[Weights]]:
        taken = weight_records(self.checkpoint.content)
        sweep = history_sweep(self.checkpoint, self.model)
        return {name: [weights] for name, weights in sweep.items() if name not in taken}

    @cached_property
    def recipes(self) -> dict[str, Recipe]:
        """What `compare` has made of this checkpoint's weights and those of other runs."""
        own = Ingredient.of(self.checkpoint, "", self.folder)
        return {
            name: recipe
            for name, recipe in read_recipes(self.folder).items()
            if (recipe.source.path, recipe.source.step) == (own.path, own.step)
        }

    def weight_set(self, name: str) -> WeightSet:
        """Find a set of weights by its name, or by its kind: `swa` finds the only `SWA(...)`.

        A run with `AverageHistory` also takes any `EMA(decay=...)` and `SWA(start=...)`.
        """
        recorded = self.recorded()
        alike = [
            full
            for full in recorded.keys() - self._sweep.keys()
            if re.fullmatch(rf"(?i){re.escape(name)}(\([^()]*\))?", full)
        ]
        if name not in recorded and len(alike) == 1:
            name = alike[0]
        if name in recorded:
            return WeightSet(name, recorded[name])
        if name in self.recipes:
            return self._cooked(name, self.recipes[name])
        if rebuilt := from_history(self.checkpoint, self.model, name):
            return WeightSet(name, [rebuilt])
        reason = ""
        if name == RAW and self.served == STORED:
            reason = " It holds only weights, and does not say whether they are an average."
        elif name == RAW:
            reason = f" It holds only the average {self.served}; the raw ones are in last.ckpt."
        raise ValueError(
            f"{self.checkpoint.path} has no weights called {name!r}.{reason} Choose from "
            f"{', '.join(map(repr, self.names))}."
        )

    def _cooked(self, name: str, recipe: Recipe) -> WeightSet:
        checkpoints = [ingredient.read(self.folder) for ingredient in recipe.ingredients]
        if recipe.kind == "soup":
            for checkpoint in checkpoints:
                require_fit(self._served, checkpoint.weights, checkpoint.path)
            return WeightSet(name, [soup_of([other.weights for other in checkpoints], self.model)])
        members = []
        for ingredient, checkpoint in zip(recipe.ingredients, checkpoints, strict=True):
            run = self._sibling(checkpoint)
            run.recipes = {}
            members += [
                replace(weights, run=run) for weights in run.weight_set(ingredient.name).members
            ]
        return WeightSet(name, members, recipe.shares)

    def _sibling(self, checkpoint: Checkpoint) -> "Run":
        """Open another run, in this one's module if that was given or has the same description."""
        is_alike = checkpoint.config.get("model") == self.checkpoint.config.get("model")
        model = self.model if is_alike or self._trust is None else None
        with self.kept():
            run = self._of(checkpoint, model, None, self._trust or (), None)
        run.model.to(self.model.device)
        run.swag_samples = self.swag_samples
        run._make_data = lambda: self.data
        run.preparation = self.preparation.lent_to(run.model)
        return run

    @contextmanager
    def using(self, name: str) -> Iterator[LightningModule]:
        """Put a set of weights into `model` for the length of a `with` block.

        For an ensemble, calling the model runs every member and averages their outputs: as
        probabilities if the module has `log_probabilities`, and otherwise as they are.
        """
        chosen = self.weight_set(name)
        if self.checkpoint.is_assumed_raw:
            rank_zero_warn(
                f"{self.checkpoint.path} holds only weights, which are taken to be raw. If it was "
                "saved after a fit with an averager, they are that average."
            )
        first = chosen.members[0]
        with self.kept(), ExitStack() as undo:
            if len(chosen.members) == 1 and (first.run or self).model is self.model:
                (first.run or self).load(first, chosen.name)
            else:
                members: list[Member] = []
                for run in self.each_member(chosen):
                    members.append(Member.of(run.model, members))
                undo.callback(setattr, self, "ensemble", self.ensemble)
                self.ensemble = undo.enter_context(ensembled(self.model, members, chosen.shares))
            yield self.model

    def each_member(self, chosen: WeightSet) -> Generator["Run", None, None]:
        """Load one network of a set after another, and yield the run whose model holds it."""
        with self.kept():
            for weights in chosen.members:
                run = weights.run or self
                run.load(weights, chosen.name)
                yield run

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Restore the model's weights after a block."""
        before = {
            key: value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
            for key, value in self.model.state_dict().items()
        }
        try:
            yield
        finally:
            self.model.load_state_dict(before, strict=False)

    def load(self, weights: Weights, name: str) -> None:
        """Put one network's weights into the model, and redo what follows from them."""
        recalibrate = getattr(self.model, "recalibrate", None) if weights.load else None

        def work(trainer: Trainer | None = None) -> None:
            put_weights(self.model, self._served)
            if weights.load:
                weights.load(self.model)
            if trainer and recalibrate:
                with training_batches(trainer, self.model) as batches, self.autocast():
                    recalibrate(batches)

        if weights.needs_data or recalibrate:
            data = self._training_data(name)
            with self.preparation.held(scored=False):
                rehearse(self.model, data, self.precision, work)
        else:
            work()
        self._require_finite(name)

    def _training_data(self, name: str) -> Any:
        if self.data is None and not provides_loader(self.model, "train"):
            raise NeedsDataError(
                f"{name} needs statistics from the training data. Pass its DataModule or training "
                "loader, as in Run.open(path, data=...)."
            )
        return self.data

    def require(
        self, command: str, model: Collection[str] = (), data: Collection[str] = ()
    ) -> None:
        """Raise unless the model and the data have the optional members that a command needs."""
        for owner, members in (self.model, model), (self.data if data else None, data):
            if missing := [member for member in members if not hasattr(owner, member)]:
                who = "run without a DataModule" if owner is None else type(owner).__name__
                raise ValueError(
                    f"{command} cannot use {self.checkpoint.path}: its {who} has no {missing[0]}."
                )
