import pytest
import torch
import torch.nn.functional as F

from lightning_tricks.analysis.mistakes import Answers, is_at_chance, mistakes


def test_swapped_labels_are_doubted_and_hard_images_are_not():
    truth = torch.arange(300) % 3
    logits = 6.0 * F.one_hot(truth) + 0.1 * torch.randn(300, 3)
    labels = truth.clone()
    swapped = torch.arange(0, 100, 10)
    labels[swapped] = (truth[swapped] + 1) % 3
    hard = torch.tensor([201, 204])
    logits[hard] = torch.tensor([[0.0, 1.0, -3.0], [0.0, 1.5, -3.0]])
    doubted, others = mistakes(Answers.of(logits, labels))
    assert sorted(doubted.tolist()) == swapped.tolist()
    assert others.tolist() == [204, 201]


def test_a_weak_model_doubts_no_label_however_sure_it_is():
    labels = torch.arange(300) % 3
    logits = 10 * (F.one_hot(labels) + torch.randn(300, 3))
    doubted, others = mistakes(Answers.of(logits, labels))
    assert len(doubted) == 0
    assert len(others) == (logits.argmax(1) != labels).sum()


@pytest.mark.parametrize(
    ("confusion", "expected"),
    [
        ([[26, 24], [23, 27]], True),
        ([[90, 0], [10, 0]], True),
        ([[35, 15], [15, 35]], False),
        ([[80, 10], [0, 10]], False),
        ([[0, 1], [1, 0]], False),
        ([[50, 0], [0, 0]], False),
    ],
    ids=["coin", "always the commonest", "weak", "as right as the commonest", "two", "one class"],
)
def test_chance(confusion, expected):
    assert is_at_chance(torch.tensor(confusion)) == expected
