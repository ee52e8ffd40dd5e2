"""One way to predict, with what it scored."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_tricks.analysis.scores import SCORES, bootstrap_scores
from lightning_tricks.core.metrics import VALIDATION_WORDS, words
from lightning_tricks.experiments.compare.evaluation import Pass

#: The words by which a module's metric may be one of the scores of log-probabilities.
SCORE_WORDS = {"accuracy": {"acc", "accuracy"}, "nll": {"loss", "nll", "ce"}, "ece": {"ece"}}


@dataclass
class Row:
    """A set of weights, scored.

    Attributes:
        passes: By split.
        networks: How many run for one prediction.
        units: The judged metric of each sample or fold of the split that chooses, if they exist.
    """

    name: str
    passes: dict[str, Pass]
    networks: int = 1
    units: Tensor | None = field(default=None, repr=False)

    @property
    def metrics(self) -> dict[str, float]:
        return {
            name: value for done in self.passes.values() for name, value in done.metrics.items()
        }


def scores_of(done: Pass) -> dict[str, float]:
    """Return the accuracy, likelihood and calibration error of a pass, if it has probabilities."""
    if done.log_probabilities is None or done.labels is None:
        return {}
    values = bootstrap_scores([done.log_probabilities], done.labels, resamples=1)[0][0]
    return dict(zip(SCORES, values.tolist(), strict=True))


def matching_scores(done: Pass) -> dict[str, str]:
    """Say which logged metrics are scores of the log-probabilities, in name and in value."""
    scores = scores_of(done)
    return {
        name: score
        for name, value in done.metrics.items()
        for score in scores
        if words(name) - VALIDATION_WORDS - {"test"} <= SCORE_WORDS[score]
        if math.isclose(value, scores[score], rel_tol=1e-3, abs_tol=1e-5)
    }


def per_sample(done: Pass, score: str) -> Tensor:
    assert done.log_probabilities is not None
    assert done.labels is not None
    if score == "accuracy":
        return (done.log_probabilities.argmax(1) == done.labels).float()
    return F.nll_loss(done.log_probabilities, done.labels, reduction="none")


def derived_pass(log_probabilities: Tensor, like: Pass, seconds_per_sample: float) -> Pass:
    """Return a pass that was worked out from others. It has the metrics that follow from it."""
    done = Pass({}, like.samples, seconds_per_sample, like.checksum, log_probabilities, like.labels)
    scores = scores_of(done)
    done.metrics = {name: scores[score] for name, score in matching_scores(like).items()}
    return done


def accuracy_by_size(done: Pass) -> list[float] | None:
    """Return the accuracy of the last 1, 2, ... members of an ensemble with equal weights."""
    if done.members is None or done.labels is None:
        return None
    totals = torch.logcumsumexp(done.members.flip(0), 0)
    return (totals.argmax(2) == done.labels).float().mean(1).tolist()
