import pytest
import torch
from scipy import stats
from torchmetrics.functional.classification import multiclass_calibration_error

from lightning_tricks.analysis.scores import bootstrap_scores, interval
from lightning_tricks.analysis.selection import cross_fitted_mixture


def predictions(count=600):
    labels = torch.randint(5, (count,))
    logits = torch.randn(count, 5) + 2 * torch.nn.functional.one_hot(labels)
    return [logits.log_softmax(1), (logits + 0.3 * torch.randn(count, 5)).log_softmax(1)], labels


def test_scores_equal_torch_and_torchmetrics():
    (first, _), labels = predictions()
    expected = [
        (first.argmax(1) == labels).float().mean().item(),
        torch.nn.functional.cross_entropy(first, labels).item(),
        multiclass_calibration_error(first.exp(), labels, 5, 15).item(),
    ]
    assert bootstrap_scores([first], labels, 10)[0][0].tolist() == pytest.approx(expected, abs=1e-6)


def test_intervals_equal_scipys_paired_bootstrap():
    both, labels = predictions()
    resampled = bootstrap_scores(both, labels)[1]
    first, second = (-each[torch.arange(600), labels].numpy() for each in both)
    expected = stats.bootstrap(
        [second - first], lambda x, axis: x.mean(axis), method="percentile", random_state=0
    )
    ours = interval(resampled[:, 1, 1] - resampled[:, 0, 1]).tolist()
    assert ours == pytest.approx(list(expected.confidence_interval), abs=2e-3)


def test_a_sample_is_never_mixed_with_weights_fitted_on_it():
    both, labels = predictions(20)
    changed = labels.clone()
    changed[3] = (labels[3] + 1) % 5
    before, after = (cross_fitted_mixture(torch.stack(both), each) for each in (labels, changed))
    assert torch.equal(before[3], after[3])
    assert not torch.equal(before[4], after[4])
