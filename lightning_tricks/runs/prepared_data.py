"""Setting a user's data up once, so that everything sees the split that training saw."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn

from lightning_tricks.core.namespaces import provides_loader
from lightning_tricks.core.preserve import preserved_rng, shadowed
from lightning_tricks.storage.described import Described


class Batches:
    """Batches that a Trainer takes as they are. It remakes a DataLoader, and a list is several."""

    def __init__(self, batches: Any) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


class PreparedData:
    """Keeps each new Trainer from calling `setup` again, where a `random_split` would be redrawn.

    Args:
        owner: A DataModule or a module with loaders. Anything else needs no setup.
        rewind: Puts the global generators where they were at the fit's `setup`, if that is known.
    """

    def __init__(self, owner: Any, rewind: Callable[[], None] | None = None) -> None:
        self.owner = owner
        self.rewind = rewind
        self._is_ready = False

    @contextmanager
    def held(self) -> Iterator[None]:
        # Our DataModules record their split.
        if isinstance(self.owner, Described) or not hasattr(self.owner, "prepare_data"):
            yield
            return
        if not self._is_ready:
            self._set_up()
            self._is_ready = True
        setup = self.owner.setup

        def later_setup(stage: str) -> None:
            if stage == "test":
                setup(stage)

        with shadowed(self.owner, setup=later_setup):
            yield

    def _set_up(self) -> None:
        with preserved_rng(torch.device("cpu")):
            if self.rewind:
                self.rewind()
            elif self._has_loaders():
                return
            self.owner.prepare_data()
            before = torch.get_rng_state()
            self.owner.setup("fit")
            if not self.rewind and not before.equal(torch.get_rng_state()):
                rank_zero_warn(
                    f"{type(self.owner).__name__}.setup draws random numbers. If it splits the "
                    "data with them, this is not the split of training: give the split a seed of "
                    "its own."
                )

    def _has_loaders(self) -> bool:
        """Tell whether it was set up before, as by the fit itself."""
        stages = [stage for stage in ("train", "val") if provides_loader(self.owner, stage)]
        try:
            loaders = [getattr(self.owner, f"{stage}_dataloader")() for stage in stages]
        except (AttributeError, LookupError, TypeError):
            return False
        return all(getattr(loader, "dataset", loader) is not None for loader in loaders)
