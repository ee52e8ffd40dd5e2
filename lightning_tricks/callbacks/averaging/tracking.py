"""Following a module's weights through fits, checkpoints and resumes."""

from enum import Enum, auto
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_tricks.callbacks.averaging.refitting import Refitter
from lightning_tricks.callbacks.base import Stateful, callbacks_of, refuse_flat_weights
from lightning_tricks.callbacks.steps import StepWatcher, all_optimizers
from lightning_tricks.core.names import Patterns, select_modules
from lightning_tricks.core.namespaces import has_class
from lightning_tricks.optim.frozen import FrozenWeights
from lightning_tricks.optim.weight_store import WeightStore, checksum


class Stage(Enum):
    """Where a `WeightTracker` is in its life."""

    #: No fit runs, and there is no store. A state that was loaded waits until it is needed.
    DETACHED = auto()
    #: From `setup` until the module is on its device. A state that was loaded waits for that.
    STARTING = auto()
    #: From `on_fit_start` until `teardown` or an exception.
    TRAINING = auto()
    #: The store outlives the fit. Another fit goes on with it, unless the weights were replaced.
    FINISHED = auto()


class WeightTracker(StepWatcher, Stateful):
    """Keeps a `WeightStore` of the weights that move. Frozen ones join it when they begin to.

    Attributes:
        stage: Where it is in its life.
        count: How many sets of weights it has taken in.
    """

    store: WeightStore
    refitter: Refitter

    def __init__(
        self, part: Patterns | None, device: str | None, recompute: bool, bn_batches: int | None
    ) -> None:
        if bn_batches is not None and bn_batches < 1:
            raise ValueError(f"bn_batches must be positive, not {bn_batches}")
        self.part = part
        self.device = device
        self.recompute = recompute
        self.bn_batches = bn_batches
        self.stage = Stage.DETACHED
        self._module: LightningModule | None = None
        self.reset()

    def settings(self) -> dict[str, Any]:
        """Return the arguments that tell this one from others of its class."""
        return {"part": self.part} if self.part else {}

    @property
    def label(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self.settings().items())
        return f"{type(self).__name__}({settings})"

    @property
    def state_key(self) -> str:
        return self.label

    @property
    def is_fitting(self) -> bool:
        return self.stage in (Stage.STARTING, Stage.TRAINING)

    @property
    def has_store(self) -> bool:
        return self.stage in (Stage.TRAINING, Stage.FINISHED)

    def reset(self) -> None:
        """Forget all weights that were taken in."""
        self.count = 0
        self._waiting_state: dict[str, Any] | None = None
        self._checksum: int | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            self._module = self._module or pl_module
            return
        refuse_flat_weights(trainer, self.label)
        has_trained = trainer.global_step or trainer.current_epoch
        if not (has_trained and pl_module is self._module and self._is_untouched(pl_module)):
            self.reset()
            self.stage = Stage.DETACHED
        self.stage = Stage.TRAINING if self.has_store else Stage.STARTING
        self._module = pl_module
        trackers = callbacks_of(trainer, WeightTracker)
        # Only once each of them has compared the module with what it left.
        if self is trackers[-1]:
            for tracker in trackers:
                if tracker.has_store:
                    tracker.store.restore()

    def _is_untouched(self, pl_module: LightningModule) -> bool:
        return checksum(pl_module) == self._checksum

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        _refuse_other_movers(trainer, self.label)
        if self.stage is Stage.STARTING:
            self._make_store(pl_module)

    def _make_store(self, pl_module: LightningModule) -> None:
        parts = None if self.part is None else select_modules(pl_module, self.part)
        self.store = WeightStore(pl_module, parts, self.device)
        if not self.store.parameters:
            raise ValueError(f"{self.label} has no parameters to average.")
        self.store.leave_out_parameters()
        self._frozen = FrozenWeights(self.store)
        self.refitter = Refitter(pl_module, self.store.modules, self.recompute, self.bn_batches)
        self.stage = Stage.TRAINING if self.is_fitting else Stage.FINISHED
        if state := self._waiting_state:
            self._waiting_state = None
            self.take_over(state)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self.refitter.note_training_modes()
        self._frozen.look()

    def before_step(self) -> None:
        if self.count and self.store.left_out:
            self._follow(self._frozen.thawed(), have_moved=False)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.refitter.note_training_modes()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.catch_up()

    def find_moving_weights(self) -> None:
        """Make the store follow all that moves. This comes before weights are taken in."""
        if self.count == 0:
            self._follow(self._frozen.thawed(), have_moved=False)
        self._follow(self._frozen.moved(), have_moved=True)

    def catch_up(self) -> None:
        """Account for what others have done to the weights since some were last taken in."""
        if self.stage is Stage.TRAINING and self.count:
            if not self.store.applied:
                self.find_moving_weights()
            if masks := self.store.newly_permanent_masks():
                self.on_pruned(masks)

    def _follow(self, names: list[str], have_moved: bool) -> None:
        if not names:
            return
        self.store.follow(names)
        earlier = self._frozen.release(names)
        if self.count == 0:
            return
        if have_moved and (unknown := [name for name in names if name not in earlier]):
            rank_zero_warn(
                f"{unknown[0]} was frozen but has changed, and {self.label} kept no copy of it. "
                "Its average starts from its new value. To have it averaged from the start, "
                "leave requires_grad on and keep it out of the optimizer."
            )
        self.on_followed({name: earlier.get(name, self.store.live(name)) for name in names})

    def on_followed(self, earlier: dict[str, Tensor]) -> None:
        """Take in parameters that begin to move, given the values that they had all along."""
        for name, values in earlier.items():
            self.store.set_average(name, values)

    def on_pruned(self, masks: dict[str, Tensor]) -> None:
        """Set to zero what pruning has removed for good."""
        self.store.mask(masks)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        if self.is_fitting or (self._waiting_state and self._checksum is None):
            self._checksum = checksum(pl_module)
        if self.has_store:
            # With `sync_batchnorm`, Lightning has just put plain layers in the place of its own.
            self.refitter.replace_modules(self.store.follow_replaced_modules())
        self.stage = Stage.FINISHED if self.has_store else Stage.DETACHED

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        # Refitting waits for all ranks, and some may be dead. The module keeps its raw weights.
        if self.stage is Stage.TRAINING:
            self.store.restore()
        self.teardown(trainer, pl_module, "fit")

    def saved_state(self) -> dict[str, Any]:
        if self._waiting_state:
            return self._waiting_state
        self.catch_up()
        return self.current_state()

    def current_state(self) -> dict[str, Any]:
        """Return what `take_over` needs, as tensors and plain data."""
        state: dict[str, Any] = {
            "kind": type(self).__name__,
            "part": self.part if isinstance(self.part, str | None) else list(self.part),
            "count": self.count,
            "recompute": self.recompute,
            "bn_batches": self.bn_batches,
        }
        if self.count:
            state["frozen"] = self.refitter.frozen_layers()
        return state

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        self.reset()
        self._module = pl_module
        if not self.is_fitting:
            self.stage = Stage.DETACHED
        elif not trainer.strategy.restore_checkpoint_after_setup:
            self.stage = Stage.STARTING
        # With a changed decay or start, the state is filed under another key.
        if self.state_key not in checkpoint["callbacks"]:
            own = self.state_dict()
            claimed = {other.state_key for other in callbacks_of(trainer, WeightTracker)}
            for key, state in checkpoint["callbacks"].items():
                if key not in claimed and all(state.get(k) == own[k] for k in ("kind", "part")):
                    self.load_state_dict(state)

    def restore_state(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        if self.has_store:
            self.take_over(state)
        else:
            self._waiting_state = state

    def take_over(self, state: dict[str, Any]) -> None:
        """Go on from a saved state, once the module is on its device."""


def _refuse_other_movers(trainer: Trainer, who: str) -> None:
    for optimizer in all_optimizers(trainer):
        if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):
            raise ValueError(
                f"{type(optimizer).__name__} is schedule-free: it puts an average of its own into "
                f"the module for evaluation, and {who} would disturb that. Keep only one."
            )
    if any(has_class(callback, "ModelPruning") for callback in trainer.callbacks):  # type: ignore[attr-defined]
        raise ValueError(
            f"ModelPruning rewinds weights and rewrites checkpoints, which {who} cannot follow. "
            "Call torch.nn.utils.prune from a hook of your own, or prune after fit."
        )
