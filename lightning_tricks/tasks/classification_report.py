"""The sections of a classifier's report."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_tricks.analysis.mistakes import Answers, mistakes, precision_recall_f1
from lightning_tricks.answers.calibration import Calibration, origin
from lightning_tricks.reporting.page import Card, Cell, Section, Table
from lightning_tricks.reporting.plots import MAX_LABELLED_TICKS, plot_confusion_matrix
from lightning_tricks.tasks.scored_images import NO_PICTURES, ScoredImages

SHOWN_IMAGES = 24
SHOWN_CONFUSIONS = 20
SIDE = 160


def calibration_section(
    calibration: Calibration, scores: Mapping[str, tuple[Tensor, Tensor]], split: str
) -> Section:
    """`scores` has each metric before and after the temperature or threshold is applied."""
    note = origin(calibration)
    if not calibration.images:
        return Section("Calibration", note)
    note += " The sections below use it."
    if split == "val":
        note += " Images that it was fitted on flatter it, so go by the test split's figures."
    rows: list[list[Cell]] = [[name, *map(float, pair)] for name, pair in scores.items()]
    return Section("Calibration", note, Table(["metric", "before", "after"], rows))


def single_label_sections(
    answers: Answers, names: Sequence[str], images: ScoredImages | None
) -> list[Section]:
    labels, predicted = answers.labels, answers.predicted
    hits, found, present = (
        values.bincount(minlength=len(names))
        for values in (labels[labels == predicted], predicted, labels)
    )
    doubted, others = mistakes(answers)

    def gallery(title: str, note: str, rows: Tensor) -> Section:
        def guess(classes: Tensor, log_probabilities: Tensor, row: int) -> str:
            return f"{names[int(classes[row])]} ({log_probabilities[row].exp():.0%})"

        described = {
            row: (guess(labels, answers.of_label, row), guess(predicted, answers.of_predicted, row))
            for row in rows[:SHOWN_IMAGES].tolist()
        }
        return _gallery(title, note, len(rows), described, images)

    return [
        _classes(names, hits, found, present),
        _confusions(answers, names, present),
        gallery(
            "Likely wrong labels",
            "The model is sure of another class, and is mostly right about that class. "
            "Check them by eye.",
            doubted,
        ),
        gallery("Worst mistakes", "The other mistakes, by how unlikely their label seems.", others),
    ]


def multi_label_sections(
    logits: Tensor,
    targets: Tensor,
    threshold: float,
    names: Sequence[str],
    images: ScoredImages | None,
) -> list[Section]:
    truth = targets > 0.5
    found = logits.sigmoid() >= threshold
    margins = logits - torch.tensor(threshold).logit(1e-6)
    surest_error = (margins.abs() * (found != truth)).amax(1)
    rows = surest_error.argsort(descending=True, stable=True)
    rows = rows[(found != truth).any(1)[rows]]

    def listed(marks: Tensor, row: int) -> str:
        chosen = marks[row].nonzero()[:, 0].tolist()
        return ", ".join(f"{names[c]} ({logits[row, c].sigmoid():.0%})" for c in chosen) or "none"

    described = {
        row: (listed(truth, row), listed(found, row)) for row in rows[:SHOWN_IMAGES].tolist()
    }
    note = "Images with a label too many or too few, by how sure the model is. Some may be right."
    return [
        _classes(names, (found & truth).sum(0), found.sum(0), truth.sum(0)),
        _gallery("Worst mistakes", note, len(rows), described, images),
    ]


def _classes(names: Sequence[str], hits: Tensor, found: Tensor, present: Tensor) -> Section:
    scores = precision_recall_f1(hits, found, present)
    order = scores[:, 2].argsort(stable=True).tolist()
    rows = [[names[label], int(present[label]), *scores[label].tolist()] for label in order]
    table = Table(["class", "images", "precision", "recall", "F1"], rows)
    return Section("Classes", "The weakest come first.", table)


def _confusions(answers: Answers, names: Sequence[str], present: Tensor) -> Section:
    pairs = Counter(zip(answers.labels.tolist(), answers.predicted.tolist(), strict=True))
    rows: list[list[Cell]] = [
        [names[label], names[guess], count, count / int(present[label])]
        for (label, guess), count in pairs.most_common()
        if label != guess
    ]
    table = Table(["label", "taken for", "images", "share of the label"], rows[:SHOWN_CONFUSIONS])
    figure = None
    if len(names) <= MAX_LABELLED_TICKS:
        counts = torch.zeros(len(names), len(names), dtype=torch.long)
        for pair, count in pairs.items():
            counts[pair] = count
        figure = plot_confusion_matrix(counts.numpy(), names)
    return Section("Confusions", "" if rows else "There are none.", table, figure)


def _gallery(
    title: str,
    note: str,
    count: int,
    described: dict[int, tuple[str, str]],
    images: ScoredImages | None,
) -> Section:
    """`described` has the label and the answer of each row to show, out of `count`."""
    rows: list[list[Cell]] = []
    cards = []
    for row, (label, answer) in described.items():
        name = images.names[row] if images else f"image {row}"
        rows.append([name, label, answer])
        if images:
            lines = [f"label: {label}", f"answer: {answer}", name]
            cards.append(Card(images.picture(row, SIDE)[0], lines))
    note += f" Shown: {len(rows)} of {count:,}." if count else " There are none."
    if rows and not images:
        note += f" {NO_PICTURES}"
    return Section(title, note, Table(["image", "label", "answer"], rows), cards=cards)
