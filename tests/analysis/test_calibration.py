import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.special import log_softmax, softmax
from sklearn.metrics import f1_score

from lightning_tricks.analysis.calibration import THRESHOLDS, best_threshold, fit_temperature
from lightning_tricks.tasks import kept_logits


def calibrated_answers(rng, count, separation, classes=10):
    """Return the exact log-odds of unit Gaussians whose means lie on the axes, and the labels."""
    labels = rng.integers(classes, size=count)
    points = rng.normal(size=(count, classes)) + separation * np.eye(classes)[labels]
    return separation * points, labels


def fitted(logits, labels):
    return fit_temperature(torch.tensor(logits), torch.tensor(labels))


def loss_and_error(logits, labels):
    log_probabilities = log_softmax(logits, 1)
    confidence = np.exp(log_probabilities.max(1))
    gaps = confidence - (logits.argmax(1) == labels)
    error = np.abs(np.bincount(np.minimum(confidence * 15, 14).astype(int), gaps)).sum()
    return -log_probabilities[np.arange(len(labels)), labels].mean(), error / len(labels)


@pytest.mark.parametrize("scale", [0.1, 1, 8])
def test_many_images_give_the_likeliest_temperature(scale):
    logits, labels = calibrated_answers(np.random.default_rng(0), 5000, 2)
    logits *= scale
    own = logits[np.arange(len(labels)), labels]

    def slope(temperature):
        return ((softmax(logits / temperature, 1) * logits).sum(1) - own).mean()

    assert fitted(logits, labels) == pytest.approx(brentq(slope, 0.01, 100), rel=0.01)


@pytest.mark.parametrize(("count", "error"), [(20, 0.07), (30, 0.06), (200, 0.035), (2000, 0.02)])
@pytest.mark.parametrize("separation", [2.5, 4, 5.5])
@pytest.mark.parametrize("scale", [0.4, 2])
def test_few_images_give_sensible_probabilities_on_new_ones(count, error, separation, scale):
    rng = np.random.default_rng(0)
    new_logits, new_labels = calibrated_answers(rng, 5000, separation)
    scores = []
    for _ in range(10):
        logits, labels = calibrated_answers(rng, count, separation)
        temperature = fitted(scale * logits, labels)
        scores.append(loss_and_error(scale * new_logits / temperature, new_labels))
    mean_loss, mean_error = np.mean(scores, 0)
    assert mean_error < error
    assert mean_loss < loss_and_error(new_logits, new_labels)[0] + error


def test_no_mistake_among_thirty_is_no_certainty():
    labels = np.arange(30) % 3
    logits = 20.0 * np.eye(3)[labels]
    assert 0.95 < softmax(logits[0] / fitted(logits, labels)).max() < 0.995


def test_too_few_or_diverged_answers_give_no_temperature():
    logits, labels = calibrated_answers(np.random.default_rng(0), 50, 2)
    assert fitted(logits[:9], labels[:9]) is None
    assert fitted(logits * np.nan, labels) is None
    masked = np.pad(logits, [(0, 0), (0, 1)], constant_values=-np.inf)
    assert fitted(masked, labels) == pytest.approx(fitted(logits, labels), rel=1e-3)


def test_the_threshold_has_the_best_f1():
    rng = np.random.default_rng(0)
    truth = rng.random(500) < 0.2
    scores = rng.beta(1 + 2 * truth, 5).astype(np.float32)
    found = best_threshold(torch.tensor(scores[truth]), torch.tensor(scores[~truth]))
    best = max(f1_score(truth, scores >= value) for value in THRESHOLDS)
    assert f1_score(truth, scores >= found) == best


def test_a_gap_is_cut_in_its_middle_and_nothing_found_gives_no_threshold():
    true = torch.full([10], 0.9)
    false = torch.full([10], 0.5)
    assert best_threshold(true, false) == pytest.approx(0.7, abs=0.011)
    assert best_threshold(true[:9], false) is None
    assert best_threshold(-true, false) is None


def test_a_long_pass_keeps_evenly_spaced_rows(monkeypatch):
    monkeypatch.setattr(kept_logits, "MAX_VALUES", 0)
    monkeypatch.setattr(kept_logits, "MIN_CAPACITY", 20)
    kept = kept_logits.KeptLogits(1)
    for rows in torch.arange(150).split(7):
        kept.add(rows[:, None].float(), rows)
    assert torch.cat(kept.labels).tolist() == list(range(0, 150, 8))
    assert torch.cat(kept.logits)[:, 0].tolist() == list(range(0, 150, 8))


def test_a_threshold_leaves_the_usual_one_only_on_enough_evidence():
    true = torch.tensor([0.9] * 15 + [0.1] * 3 + [0.02] * 2)
    false = torch.tensor([0.2] * 4)
    assert best_threshold(true, false) < 0.11
    assert best_threshold(true, false, usual=0.5) == 0.5
    assert best_threshold(true.repeat(1000), false.repeat(1000), usual=0.5) < 0.11
