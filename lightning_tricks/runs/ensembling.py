"""Making a module answer as an ensemble of several sets of its weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.func import functional_call

from lightning_tricks.core.preserve import shadowed, uncalibrated
from lightning_tricks.runs.ensemble_outputs import NoEnsembleError, combined


class Member(NamedTuple):
    """A module, and the parameters and buffers with which to run it."""

    module: nn.Module
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, module: nn.Module, earlier: Sequence["Member"] = ()) -> "Member":
        """Take a copy of a module's weights. Frozen ones are shared with the earlier members."""
        shared = earlier[-1].tensors if earlier and earlier[-1].module is module else {}
        tensors = {
            name: shared[name]
            if name in shared and shared[name].equal(live)
            else live.detach().clone()
            for name, live in _tensors(module).items()
        }
        return cls(module, tensors)

    def run(self, name: str, args: Any, kwargs: Any) -> Any:
        part = self.module.get_submodule(name)
        prefix = f"{name}." if name else ""
        tensors = {key: self.tensors[prefix + key].to(t) for key, t in _tensors(part).items()}
        return functional_call(part, tensors, args, kwargs)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


def returns_logits(module: nn.Module) -> bool:
    return hasattr(module, "log_probabilities")


def can_ensemble(module: nn.Module) -> bool:
    return getattr(module, "ensemble_part", "") is not None


class Ensembled:
    """Stands in for the `forward` of the module, and of its network if it has just one.

    Attributes:
        outputs: What each member returned in the latest call.
    """

    def __init__(self, members: Sequence[Member], shares: Tensor, logits: bool) -> None:
        self.members = members
        self.shares = shares
        self.logits = logits
        self.outputs: list[Any] = []
        self._is_running = False

    def forward(self, name: str, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running:
            return plain(*args, **kwargs)
        self._is_running = True
        try:
            self.outputs = [member.run(name, args, kwargs) for member in self.members]
        finally:
            self._is_running = False
        return combined(self.outputs, self.logits, self.shares, (args, kwargs))

    def refuse_direct_call(self, name: str, *_: Any) -> None:
        if not self._is_running:
            raise NoEnsembleError(
                f"An ensemble averages what the module's forward returns, but {name} is called "
                "directly. Call the module, or name the submodule to average in `ensemble_part`."
            )


@contextmanager
def ensembled(module: nn.Module, members: Sequence[Member], shares: Tensor) -> Iterator[Ensembled]:
    """Make calls of a module run every member, and combine their outputs."""
    stand_in = Ensembled(members, shares, returns_logits(module))
    entries = _entry_points(module)
    with ExitStack() as undo:
        # The module still holds its own weights, which no longer answer.
        undo.enter_context(uncalibrated(module))
        for name, part in module.named_modules():
            if name in entries:
                undo.enter_context(
                    shadowed(part, forward=partial(stand_in.forward, name, part.forward))
                )
            elif list(part.parameters(recurse=False)) and _lies_in(name, entries):
                undo.enter_context(
                    part.register_forward_pre_hook(partial(stand_in.refuse_direct_call, name))
                )
        yield stand_in


class Joined(nn.Module):
    """Separate networks as one module, for export. Its weights are named as `Ensemble`'s are."""

    weights: Tensor

    def __init__(self, members: Sequence[nn.Module], shares: Tensor, logits: bool) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.logits = logits
        self.register_buffer("weights", shares)

    def forward(self, *inputs: Any) -> Any:
        return combined(
            [member(*inputs) for member in self.members], self.logits, self.weights, inputs
        )

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "members":
                raise
            # Such as a detector's anchors, which all members share.
            return getattr(self.members[0], name)


def _entry_points(module: nn.Module) -> list[str]:
    if part := getattr(module, "ensemble_part", ""):
        return [part]
    networks = [name for name, child in module.named_children() if list(child.parameters())]
    is_whole = len(networks) == 1 and not list(module.parameters(recurse=False))
    return ["", *networks] if is_whole else [""]


def _lies_in(name: str, entries: list[str]) -> bool:
    return any(not entry or name.startswith(f"{entry}.") for entry in entries)
