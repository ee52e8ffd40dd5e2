"""The life of an average within a Trainer, shared by SWA, EMA and SWAG."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_tricks.callbacks.averaging.refitting import Refitter
from lightning_tricks.callbacks.averaging.serving import averagers, choose_servers
from lightning_tricks.callbacks.base import Stateful, refuse_flat_weights
from lightning_tricks.callbacks.checkpoint_editing import CheckpointEditor
from lightning_tricks.callbacks.progress import Start, check_start, require_length
from lightning_tricks.core.names import Patterns, select_modules
from lightning_tricks.optim.weight_store import WeightStore, checksum


class WeightAverage(CheckpointEditor, Stateful):
    """Keeps an average and serves it to validation, to checkpoints and after `fit`.

    Training and resuming use the raw weights. A subclass decides when to call `add`.

    Attributes:
        count: How many sets of weights the average holds.
        serves: Whether this is the average in use, as opposed to one that is only recorded.
    """

    store: WeightStore
    refitter: Refitter

    def __init__(
        self,
        start: Start,
        part: Patterns | None,
        device: str | None,
        serve: bool | None,
        recompute: bool,
        bn_batches: int | None,
    ) -> None:
        if bn_batches is not None and bn_batches < 1:
            raise ValueError(f"bn_batches must be positive, not {bn_batches}")
        self.start, self.part, self.device, self.serve = check_start(start), part, device, serve
        self.recompute, self.bn_batches = recompute, bn_batches
        self.serves = False
        self._fitting = False
        self._module: LightningModule | None = None
        self.reset()

    def settings(self) -> dict[str, Any]:
        """Return the arguments that tell this average from others of its class."""
        return {"start": self.start} | ({"part": self.part} if self.part else {})

    @property
    def label(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self.settings().items())
        return f"{type(self).__name__}({settings})"

    @property
    def state_key(self) -> str:
        return self.label

    def reset(self) -> None:
        """Forget the average."""
        self.count = 0
        self._stale = False
        self._bound = False
        self._pending: dict[str, Any] | None = None
        self._checksum: int | None = None

    def add(self, share: float) -> None:
        """Move the average towards the live weights. The first call copies them."""
        if self.count == 0:
            self.store.start(self.store.names)
        else:
            averaged = self.store.parameters if self.recompute else self.store.names
            self.store.move_towards_live(averaged, share)
        self.count += 1
        self._stale = True

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the module for the length of a `with` block, after `fit`."""
        self._require_average()
        was_applied = self.store.applied
        try:
            self._apply()
            yield
        finally:
            if not was_applied:
                self.store.restore()

    def _require_average(self) -> None:
        if self._module is None or self.count == 0:
            raise RuntimeError(f"{self.label} has averaged nothing yet.")
        if self.serves and not self._fitting and not self._is_untouched(self._module):
            raise RuntimeError(f"The module's weights were replaced, and with them {self.label}.")
        if self._pending:
            self.serves = "raw" in self._pending
            self._bind(self._module)
            if self.serves:
                self.store.apply()

    def _apply(self) -> None:
        if self._stale and self.recompute:
            self.store.start(self.store.buffers)
        self.store.apply()
        if self._stale:
            self.refitter.refit()
            self.store.keep_live_buffers()
            self._stale = False

    def _bind(self, pl_module: LightningModule) -> None:
        parts = None if self.part is None else select_modules(pl_module, self.part)
        self.store, self._bound = WeightStore(pl_module, parts, self.device), True
        if not self.store.parameters:
            raise ValueError(f"{self.label} has no parameters to average.")
        self.refitter = Refitter(pl_module, self.store.modules, self.recompute, self.bn_batches)
        if state := self._pending:
            self._pending = None
            self.restore_average(state)

    def _is_untouched(self, pl_module: LightningModule) -> bool:
        return checksum(pl_module) == self._checksum

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._fitting = stage == "fit"
        if not self._fitting:
            self._module = self._module or pl_module
            return
        refuse_flat_weights(trainer, self.label)
        if isinstance(self.start, float) and self.start > 0:
            require_length(trainer, self.label)
        # A second `fit` of a Trainer goes on from the raw weights, unless the user loaded others.
        if not (
            trainer.global_step and pl_module is self._module and self._is_untouched(pl_module)
        ):
            self.reset()
        elif self._bound:
            self.store.restore()
        self._module = pl_module

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        if not self._bound:
            self._bind(pl_module)
        if self is averagers(trainer)[-1]:
            covered = {other: set(other.store.names) for other in averagers(trainer)}
            servers = choose_servers(trainer, covered)
            for other in covered:
                other.serves = other in servers

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.refitter.check(self.label)
        self.refitter.note_training_modes()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.refitter.note_training_modes()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fitting and self.serves and self.count:
            self._apply()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fitting:
            self.store.restore()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.count == 0 and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            rank_zero_warn(
                f"The run ended before {self.label} began. The weights are the raw ones."
            )
        if self.serves and self.count:
            self._apply()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A resumed run with nothing left to do never reaches on_train_end.
        if self.serves and self.count:
            self._apply()
        super().on_fit_end(trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._fitting or (self._pending and self._checksum is None):
            self._checksum = checksum(pl_module)
        self._fitting = False

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        # Refitting waits for all ranks, and some may be dead. The module keeps its raw weights.
        if self._fitting and self._bound:
            self.store.restore()
        self.teardown(trainer, pl_module, "fit")

    @property
    def served_label(self) -> str | None:
        """The label, while checkpoints hold this average in place of the raw weights."""
        return self.label if self._bound and self.serves and self.count else None

    def edit_checkpoint(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Make a checkpoint's `state_dict` hold the average, if this one serves."""
        if not self.served_label:
            return
        if self._stale:
            self._apply()
            self.store.restore()
            if "callbacks" in checkpoint:
                checkpoint["callbacks"][self.state_key] = self.state_dict()
        self.store.substitute(checkpoint["state_dict"])

    def saved_state(self) -> dict[str, Any]:
        if self._pending:
            return self._pending
        state: dict[str, Any] = {
            "kind": type(self).__name__,
            "part": self.part if isinstance(self.part, str | None) else list(self.part),
            "count": self.count,
            "stale": self._stale,
            "recompute": self.recompute,
            "bn_batches": self.bn_batches,
        }
        if self.count:
            store = self.store
            state["frozen"] = self.refitter.frozen_layers()
            state["average"] = store.gathered({name: store.average(name) for name in store.names})
            if self.serves:
                state["raw"] = store.gathered({name: store.raw(name) for name in store.names})
        return state

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        started = self._fitting and trainer.strategy.restore_checkpoint_after_setup
        self.reset()
        self._module, self._bound = pl_module, started
        # With a changed decay or start, the state is filed under another key. It is still needed:
        # it has the raw weights.
        if self.state_key not in checkpoint["callbacks"]:
            own, claimed = self.state_dict(), {other.state_key for other in averagers(trainer)}
            for key, state in checkpoint["callbacks"].items():
                if key not in claimed and all(state.get(k) == own[k] for k in ("kind", "part")):
                    self.load_state_dict(state)

    def restore_state(self, state: dict[str, Any]) -> None:
        if self._bound:
            self.restore_average(state)
        else:
            self._pending = state
            self.count = state["count"]

    def restore_average(self, state: dict[str, Any]) -> None:
        """Take over a saved state, once the module is on its device."""
        self.count, self._stale = state["count"], state["stale"]
        if self.count:
            self.store.load(state["average"], state.get("raw", {}))
