"""Setting a user's module and data up once, so that everything sees what training saw."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn

from lightning_tricks.callbacks.rehearsal import quiet_lightning, quiet_trainer
from lightning_tricks.core.namespaces import provides_loader
from lightning_tricks.core.preserve import (
    RandomState,
    preserved_rng,
    rng_state,
    set_rng_state,
    shadowed,
)

CPU = torch.device("cpu")
LIBRARIES = "lightning.", "lightning_tricks.", "pytorch_lightning."


class Batches:
    """Batches that a Trainer takes as they are. It remakes a DataLoader, and a list is several."""

    def __init__(self, batches: Any) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


class Preparation:
    """Runs a user's `prepare_data` and `setup` once, as the fit did, and keeps Trainers from it.

    Each call would redraw a `random_split`, or replace a trained layer by a new one.

    Args:
        model: The module.
        data: Returns its DataModule, or anything else if it has none.
        rewind: Puts the global generators where they were at the fit's `setup`, if that is known.
        is_rebuilt: Whether the data comes from the checkpoint, so that nobody has chosen its seed.
    """

    def __init__(
        self,
        model: LightningModule,
        data: Callable[[], Any],
        rewind: Callable[[], None] | None = None,
        is_rebuilt: bool = False,
    ) -> None:
        self.model = model
        self.data = data
        self.rewind = rewind
        self.is_rebuilt = is_rebuilt
        self._is_model_ready = not has_users_setup(model) or _has_met_a_trainer(model)
        self._is_data_ready = False
        self._has_unknown_split = False
        self._generators = rng_state(CPU)

    def lent_to(self, model: LightningModule) -> "Preparation":
        """Return the preparation of another module, which is set up, on this one's data."""
        self.set_up_data()
        other = copy.copy(self)
        other.model = model
        return other

    def set_up_data(self) -> None:
        if not self._is_data_ready:
            self._set_up()

    def set_up_model(self) -> None:
        """Let the module make its layers and read its data, before it gets its weights."""
        if self._is_model_ready:
            return
        try:
            self._set_up()
        except (AttributeError, OSError, ValueError) as error:
            rank_zero_warn(
                f"{type(self.model).__name__} goes without what its setup does, which failed: "
                f"{error!r}. If it needs data, pass that, as in Run.open(path, data=...)."
            )
        self._is_model_ready = True

    @contextmanager
    def held(self, scored: bool = True) -> Iterator[None]:
        """Keep the setup for the Trainers of a block. Data that is `scored` must be the fit's."""
        self.set_up_data()
        data = self.data()
        if self._has_unknown_split and scored:
            if self.is_rebuilt:
                raise unknown_split(data, "Pass the data in Python, with the split of training.")
            rank_zero_warn(str(unknown_split(data, "Give its split a seed of its own.")))
        with ExitStack() as undo:
            for owner in filter(has_users_setup, (data, self.model)):
                later = partial(self._later_setup, owner, owner.setup)
                undo.enter_context(shadowed(owner, prepare_data=lambda: None, setup=later))
            yield

    def _set_up(self) -> None:
        data = self.data()
        owners = [data] if has_users_setup(data) and not self._is_set_up(data) else []
        if not self._is_model_ready:
            owners.append(self.model)
        if owners:
            self._attach(data)
        with preserved_rng(CPU):
            if owners and self.rewind:
                self.rewind()
            self._generators = rng_state(CPU)
            for owner in owners:
                owner.prepare_data()
            for owner in owners:
                owner.setup("fit")
                if owner is data and not self.rewind:
                    self._has_unknown_split = has_drawn(self._generators)
        self._is_data_ready = True

    def _attach(self, data: Any) -> None:
        """Give both the Trainer that their hooks may ask for."""
        with quiet_lightning():
            trainer: Any = quiet_trainer(self.model, "32-true")
        self.model.trainer = trainer
        if hasattr(data, "prepare_data"):
            trainer.datamodule = data
            data.trainer = trainer

    def _is_set_up(self, data: Any) -> bool:
        """Tell whether a DataModule that the user gave was set up before, as by the fit itself."""
        if self._is_data_ready or self.rewind or self.is_rebuilt:
            return self._is_data_ready
        stages = [stage for stage in ("train", "val") if provides_loader(data, stage)]
        try:
            loaders = [getattr(data, f"{stage}_dataloader")() for stage in stages]
        except (AttributeError, LookupError, TypeError):
            return False
        return all(getattr(loader, "dataset", loader) is not None for loader in loaders)

    def _later_setup(self, owner: Any, setup: Callable[[str], None], stage: str) -> None:
        # These two stages may have data of their own.
        if stage not in ("test", "predict"):
            return
        weights = self.model.state_dict() if owner is self.model else None
        with preserved_rng(CPU):
            set_rng_state(self._generators, CPU)
            setup(stage)
        if weights:
            self.model.load_state_dict(weights, strict=False)


def has_users_setup(owner: Any) -> bool:
    hooks = [getattr(type(owner), name, None) for name in ("prepare_data", "setup")]
    return any(hook and not hook.__module__.startswith(LIBRARIES) for hook in hooks)


def _has_met_a_trainer(model: LightningModule) -> bool:
    try:
        return model.trainer is not None
    except RuntimeError:
        return False


def has_drawn(before: RandomState) -> bool:
    now = rng_state(CPU)
    moved = any(now[key] != before[key] for key in ("python", "numpy"))
    return moved or not now["torch"].equal(before["torch"])


def unknown_split(data: Any, remedy: str) -> ValueError:
    return ValueError(
        f"{type(data).__name__} draws random numbers as it is set up, and the checkpoint does not "
        f"record its seed. A split that is drawn so would score samples that trained. {remedy}"
    )


@contextmanager
def refusing_unknown_split(data: Any) -> Iterator[None]:
    """Raise in a Trainer whose DataModule is set up with other random numbers than the fit's."""

    def checked(hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        before = rng_state(CPU)
        hook(*args, **kwargs)
        if has_drawn(before):
            raise unknown_split(data, "Give the --seed_everything of its training.")

    names = ("prepare_data", "setup") if has_users_setup(data) else ()
    hooks = {name: partial(checked, getattr(data, name)) for name in names}
    with shadowed(data, **hooks) if hooks else nullcontext():
        yield
