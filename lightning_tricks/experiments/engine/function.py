"""A study of a plain function."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from copy import deepcopy
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_tricks.core.namespaces import LIGHTNING_PACKAGES, has_class
from lightning_tricks.core.preserve import seed_generators
from lightning_tricks.core.signature import signature
from lightning_tricks.experiments.engine.digests import Description
from lightning_tricks.experiments.engine.plan import Plan
from lightning_tricks.experiments.engine.record import RETURNED, Metrics, Record
from lightning_tricks.experiments.engine.shared_state import left_as_found
from lightning_tricks.experiments.engine.subject import Subject, Variant, texts_in
from lightning_tricks.storage.files import file_name


class FunctionSubject(Subject):
    """Calls `train(seed, callbacks, **settings)`."""

    def __init__(self, train: Callable[..., Any]) -> None:
        self.function = train
        self.name = file_name(getattr(train, "__name__", "train"))
        self._require_accepted("base", {})

    def variant(self, name: str, given: Any) -> Variant:
        """Read a callback, a list of them, or a dict of settings, which may have `callbacks`."""
        settings = dict(given) if isinstance(given, Mapping) else {"callbacks": given}
        callbacks = settings.pop("callbacks", [])
        callbacks = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
        if wrong := [callback for callback in callbacks if not has_class(callback, "Callback")]:
            raise TypeError(
                f"The variant {name!r} has {wrong[0]!r}. A variant is a callback such as EMA(), a "
                "list of them, or a dict of settings."
            )
        self._require_accepted(name, settings)
        return Variant(name, callbacks, settings or None, None if settings else callbacks)

    def _require_accepted(self, name: str, settings: dict[str, Any]) -> None:
        try:
            signature(self.function).bind(0, [], **settings)
        except TypeError as error:
            raise TypeError(
                f"{name!r} cannot be run as {self.name}(seed, callbacks, **{settings}): {error}"
            ) from None

    def identity(self, variant: Variant) -> Any:
        return self.function, variant.settings, list(variant.callbacks)

    def named_paths(self, variant: Variant) -> list[str]:
        parameters = signature(self.function).parameters.values()
        return texts_in([variant.settings, [parameter.default for parameter in parameters]])

    def path_hints(self) -> list[str]:
        return texts_in(self._variables())

    def _variables(self) -> dict[str, Any]:
        return Description(self.function).variables

    def train(self, variant: Variant, seed: int, plan: Plan, spool: Path | None) -> Record:
        record = Record()
        callbacks = plan.new_callbacks(record)
        # A setting may be a module, which the first run would leave trained for the next.
        settings = {name: _fresh(value) for name, value in (variant.settings or {}).items()}
        with ExitStack() as undo, record.of_a_run():
            for logger in map(logging.getLogger, LIGHTNING_PACKAGES):
                undo.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.WARNING)
            undo.enter_context(left_as_found(self._variables(), settings, record.notes))
            undo.enter_context(register_optimizer_step_post_hook(partial(_note_step, record)))
            seed_generators(seed)
            record.returned = _metrics_in(self.function(seed, callbacks, **settings))
        return record


def _note_step(record: Record, *_: Any) -> None:
    record.trained_unseen |= record.fits > 0 and not record.is_open


def _fresh(value: Any) -> Any:
    return deepcopy(value) if has_class(value, "Module", "Callback", "dict", "list") else value


def _metrics_in(result: Any) -> Metrics:
    """Read a number, a dict of numbers, or the list of dicts that `validate` and `test` return."""
    if isinstance(result, list) and all(isinstance(item, Mapping) for item in result):
        result = {name: value for item in result for name, value in item.items()}
    named = result if isinstance(result, Mapping) else {RETURNED: result}
    metrics = {}
    for name, value in named.items():
        if isinstance(value, Real) or hasattr(value, "shape"):
            with suppress(RuntimeError, TypeError, ValueError):
                metrics[str(name)] = float(value)
    return metrics
