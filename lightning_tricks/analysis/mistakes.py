"""What a classifier gets wrong, and which of that may be the labels' fault."""

from typing import NamedTuple

import torch
from scipy.stats import binom
from torch import Tensor

#: A label is doubted only for a class that is likelier than all others together.
LEAST_CONFIDENCE = 0.5
#: A weak model is often sure and wrong, so that class must mostly be right where it is predicted.
LEAST_PRECISION = 0.8
CHANCE_LEVEL = 0.05


class Answers(NamedTuple):
    """For each image: its label, the predicted class, and the log-probabilities of the two."""

    labels: Tensor
    predicted: Tensor
    of_label: Tensor
    of_predicted: Tensor

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor) -> "Answers":
        log_probabilities = logits.log_softmax(1)
        predicted = logits.argmax(1)
        chosen = log_probabilities.gather(1, torch.stack([labels, predicted], 1))
        return cls(labels, predicted, *chosen.unbind(1))


def precision_recall_f1(hits: Tensor, found: Tensor, present: Tensor) -> Tensor:
    """Return the three along a new last axis, from counts. A share of nothing is NaN."""
    return torch.stack([hits / found, hits / present, 2 * hits / (found + present)], -1)


def mistakes(answers: Answers) -> tuple[Tensor, Tensor]:
    """Return the rows whose label is in doubt, and the other mistakes, each with the worst first.

    A label is in doubt if the model is as sure of another class as it is, on average, of the
    images that carry that class's label (confident learning, arXiv 1911.00068).
    """
    labels, predicted, of_label, of_predicted = answers
    classes = int(max(labels.max(), predicted.max())) + 1
    usual = labels.bincount(of_label.exp(), classes) / labels.bincount(minlength=classes)
    is_sure = of_predicted.exp() >= usual[predicted].clamp(min=LEAST_CONFIDENCE)
    hits = predicted[predicted == labels].bincount(minlength=classes)
    is_sure &= (hits / predicted.bincount(minlength=classes))[predicted] >= LEAST_PRECISION
    rows = of_label.argsort(stable=True)
    rows = rows[labels[rows] != predicted[rows]]
    return rows[is_sure[rows]], rows[~is_sure[rows]]


def is_at_chance(confusion: Tensor) -> bool:
    """Tell whether answers that ignore the images could well be right this often.

    A split too small to tell even a flawless model from such guesses is not at chance.
    """
    total = int(confusion.sum())
    chance = float((confusion.sum(0).double() * confusion.sum(1)).sum()) / total**2
    commonest = int(confusion.sum(1).max()) / total
    could_tell = commonest**total < CHANCE_LEVEL
    return could_tell and binom.sf(int(confusion.trace()) - 1, total, chance) > CHANCE_LEVEL
