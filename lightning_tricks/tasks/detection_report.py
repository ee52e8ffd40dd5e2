"""The sections of a detector's report."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_tricks.analysis.box_matches import MIN_OVERLAP, Matches, match
from lightning_tricks.analysis.calibration import best_threshold
from lightning_tricks.analysis.mistakes import precision_recall_f1
from lightning_tricks.answers.calibration import Calibration, origin
from lightning_tricks.layers.detections import Boxes, confident
from lightning_tricks.reporting.box_plots import draw_boxes, plot_against_threshold
from lightning_tricks.reporting.page import Card, Cell, Section, Table
from lightning_tricks.tasks.scored_images import NO_PICTURES, ScoredImages

THRESHOLDS = [step / 20 for step in range(1, 20)]
COUNTS = ["hits", "misses", "false alarms", "precision", "recall", "F1"]
SHOWN_IMAGES = 12
SIDE = 340


def detection_sections(
    pairs: Sequence[tuple[Boxes, Boxes]],
    average_precisions: dict[int, float],
    names: Sequence[str],
    images: ScoredImages | None,
    calibration: Calibration,
    may_choose: bool,
) -> list[Section]:
    """`pairs` are each image's detections and true boxes. A test split `may_choose` nothing."""
    threshold = calibration.threshold
    assert threshold is not None
    matches = [match(*pair) for pair in pairs]
    truths, false = (
        {key: torch.cat([boxes[key] for boxes in side]) for key in ("labels", "scores")}
        for side in zip(*matches, strict=True)
    )
    missed = [_missed(each, threshold) for each in matches]
    alarms = [confident(each.false, threshold) for each in matches]
    found = [confident(detections, threshold) for detections, _ in pairs]
    true = [each.truths for each in matches]
    return [
        _thresholds(truths["scores"], false["scores"], threshold, origin(calibration), may_choose),
        _classes(truths, false, average_precisions, names, threshold),
        _gallery("Misses", "what the model found", missed, found, names, images, threshold),
        _gallery("False alarms", "the true boxes", alarms, true, names, images, threshold),
    ]


def _missed(matches: Matches, threshold: float) -> Boxes:
    is_missed = matches.truths["scores"] < threshold
    return {key: matches.truths[key][is_missed] for key in ("boxes", "labels")}


def _counts(truth_scores: Tensor, false_scores: Tensor, threshold: float) -> list[Cell]:
    hits = (truth_scores >= threshold).sum()
    alarms = (false_scores >= threshold).sum()
    shares = precision_recall_f1(hits, hits + alarms, torch.tensor(len(truth_scores)))
    return [int(hits), len(truth_scores) - int(hits), int(alarms), *shares.tolist()]


def _thresholds(
    truth_scores: Tensor, false_scores: Tensor, in_use: float, source: str, may_choose: bool
) -> Section:
    thresholds = sorted({*THRESHOLDS, in_use})
    rows = [[value, *_counts(truth_scores, false_scores, value)] for value in thresholds]
    columns = dict(zip(["threshold", *COUNTS], zip(*rows, strict=True), strict=True))
    curves = {name: columns[name] for name in ("precision", "recall", "F1")}
    note = f"A hit has the class of a true box, and an IoU of {MIN_OVERLAP} with it. {source}"
    if may_choose and (best := best_threshold(truth_scores, false_scores)):
        f1 = _counts(truth_scores, false_scores, best)[-1]
        note += f" On these images F1 is highest, {f1:.3f}, at {best:g}."
    figure = plot_against_threshold(thresholds, curves)
    return Section("Thresholds", note, Table(list(columns), rows), figure)


def _classes(
    truths: Boxes,
    false: Boxes,
    average_precisions: dict[int, float],
    names: Sequence[str],
    threshold: float,
) -> Section:
    rows = []
    for label in sorted(range(len(names)), key=lambda c: average_precisions.get(c, math.inf)):
        own = [side["scores"][side["labels"] == label] for side in (truths, false)]
        counts = _counts(own[0], own[1], threshold)
        if any(counts[:3]):
            rows.append([names[label], average_precisions.get(label, math.nan), *counts])
    note = f"The weakest come first. All but AP are at a threshold of {threshold:g}."
    return Section("Classes", note, Table(["class", "AP", *COUNTS], rows))


def _gallery(
    title: str,
    context: str,
    errors: list[Boxes],
    outlined: list[Boxes],
    names: Sequence[str],
    images: ScoredImages | None,
    threshold: float,
) -> Section:
    counts = [len(boxes["labels"]) for boxes in errors]
    worst = sorted(filter(counts.__getitem__, range(len(counts))), key=lambda row: -counts[row])
    rows: list[list[Cell]] = []
    cards = []
    for row in worst[:SHOWN_IMAGES]:
        name = images.names[row] if images else f"image {row}"
        rows.append([name, counts[row]])
        if images:
            picture, zoom = images.picture(row, SIDE)
            for boxes, colour in (outlined[row], "white"), (errors[row], None):
                scaled = boxes | {"boxes": boxes["boxes"].float() * zoom}
                picture = draw_boxes(picture, scaled, names, colour)
            cards.append(Card(picture, [f"{title.lower()}: {counts[row]}", name]))
    note = f"{sum(counts):,} in {len(worst):,} image(s), at a threshold of {threshold:g}."
    if cards:
        note += f" These have the most. White lines show {context}."
    elif rows:
        note += f" {NO_PICTURES}"
    return Section(title, note, Table(["image", title.lower()], rows), cards=cards)
