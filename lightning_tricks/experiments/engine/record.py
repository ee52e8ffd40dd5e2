"""What a training did, as plain data."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

Metrics = dict[str, float]
#: Which weights to judge. By default the best checkpoint's, where the run keeps one.
Weights = Literal["best", "last"]
#: The name of a number that `train` returns.
RETURNED = "score"


@dataclass
class Scores:
    """The validation metrics of some weights, and which weights those are."""

    metrics: Metrics = field(default_factory=dict)
    weights: str = "the last weights"


@dataclass
class Record:
    """What the callbacks saw of a training. It stays empty if there was no Trainer.

    Attributes:
        validated: The scores of what the fit ships.
        tested: What `validate` and `test` logged after it.
        returned: What `train` returned.
        riders: The scores of each rider, by its key.
        obstacle: Why no rider could be scored.
        monitor: The metric that the module or a callback names, and its mode.
        directions: The mode of each metric that has a known one.
        samples: What `SampleWatch` saw, for `validated` and for `tested`.
        fits: How many fits began to train.
        is_open: Whether a Trainer was left before its end.
        seconds: From the first step on.
        beginning: A digest of the weights and generators at the start of the fit.
        ending: A checksum of the last weights.
        generators: The global generators at the start of the fit, for variants to take over.
        branch_points: A digest of the run at each epoch at which a variant may branch off.
        jumped_to: The epoch at which it took over from the base's run, or from a killed one.
        is_off_track: Whether it then went otherwise than that run.
        rode: Whether it was scored within the base's run.
        trained_unseen: Whether weights were trained after the last fit that had the callbacks.
        notes: What the user should know of it.
        facts: What helps to choose tricks for this module.
    """

    validated: Scores = field(default_factory=Scores)
    tested: Metrics = field(default_factory=dict)
    returned: Metrics = field(default_factory=dict)
    riders: dict[str, Scores] = field(default_factory=dict)
    obstacle: str | None = None
    monitor: list[str | None] | None = None
    directions: dict[str, str] = field(default_factory=dict)
    samples: dict[str, Any] = field(default_factory=dict)
    fits: int = 0
    is_open: bool = False
    diverged: bool = False
    seconds: float = 0.0
    beginning: str | None = None
    ending: int | None = None
    generators: dict[str, Any] | None = None
    branch_points: dict[str, dict[str, str]] = field(default_factory=dict)
    jumped_to: int | None = None
    is_off_track: bool = False
    rode: bool = False
    trained_unseen: bool = False
    notes: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)

    def __deepcopy__(self, memo: Any) -> "Record":
        """Copies of the callbacks, as for the folds of a cross-validation, fill the same record."""
        return self

    @classmethod
    def read(cls, content: dict[str, Any]) -> "Record":
        riders = {key: Scores(**scores) for key, scores in content["riders"].items()}
        parsed: dict[str, Any] = {"validated": Scores(**content["validated"]), "riders": riders}
        return cls(**content | parsed)

    @contextmanager
    def of_a_run(self) -> Iterator[None]:
        """Take an error for the run's end if the callbacks have noted its cause here."""
        try:
            yield
        except FloatingPointError:
            self.diverged = True
            self.is_open = False
        except Exception:
            if not (self.diverged or self.is_off_track):
                raise
        except SystemExit as stop:
            # This is how Lightning ends on Ctrl-C.
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise stop.__context__ from None
            raise

    @property
    def names(self) -> list[str]:
        return sorted({*self.returned, *self.validated.metrics, *self.tested})

    def source(self, metric: str) -> Literal["returned", "validated", "tested"] | None:
        """Tell where a metric is taken from."""
        if self._is_returned(metric):
            return "returned"
        if metric in self.validated.metrics:
            return "validated"
        return "tested" if metric in self.tested else None

    def _is_returned(self, metric: str) -> bool:
        # A bare number goes by any name that nothing was logged under.
        is_logged = metric in self.validated.metrics or metric in self.tested
        return metric in self.returned or (list(self.returned) == [RETURNED] and not is_logged)

    def value(self, metric: str) -> float:
        """Return a metric, which is NaN for a run that diverged."""
        if self.diverged:
            return math.nan
        source = self.source(metric)
        if source is None:
            raise ValueError(
                f"A run did not log {metric}. Choose the metric from {self.names}, or hand the "
                "study's callbacks to the Trainer that logs it."
            )
        if source == "returned":
            return self.returned[metric if metric in self.returned else RETURNED]
        return self.tested[metric] if source == "tested" else self.validated.metrics[metric]

    def shows_in_validation(self, metric: str) -> bool:
        """Tell whether a validation gives the metric, without the code after `fit`."""
        if self.diverged or self.source(metric) == "validated":
            return True
        is_last = self.validated.weights == Scores.weights
        return is_last and self.validated.metrics.get(metric) == self.value(metric)

    def weights(self, metric: str) -> str:
        """Say which weights a metric is of."""
        source = self.source(metric)
        if source == "returned":
            return "what train returned"
        return "the weights that were tested" if source == "tested" else self.validated.weights
