"""Fitting a temperature, or a threshold, to held-out answers."""

import math
from collections.abc import Sequence

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from lightning_tricks.core.limits import TEMPERATURES

#: Nothing is fitted to fewer images, or to fewer labels or boxes that are to be found.
MIN_SAMPLES = 10
THRESHOLDS = [step / 100 for step in range(1, 100)]


def fit_temperature(logits: Tensor, labels: Tensor) -> float | None:
    """Return the T at which softmax(logits / T) makes the labels likeliest (arXiv 1706.04599).

    Without a mistake among them that would be 0. So, as in Platt scaling, the targets are smoothed:
    half a mistake in all goes to each image's strongest rival class. And log T has a standard
    normal prior. Both fade as the images get more. None means that too few have finite logits.
    """
    logits = logits.float()
    own = logits.gather(1, labels[:, None])[:, 0]
    rival = logits.scatter(1, labels[:, None], -math.inf).amax(1)
    is_usable = own.isfinite() & rival.isfinite()
    count = int(is_usable.sum())
    if count < MIN_SAMPLES:
        return None
    target = own.lerp(rival, 0.5 / (count + 1))
    gaps = (logits - target[:, None])[is_usable]

    def cost(log_temperature: float) -> float:
        losses = (gaps / math.exp(log_temperature)).logsumexp(1)
        return float(losses.double().sum()) + log_temperature**2 / 2

    bounds = [math.log(end) for end in TEMPERATURES]
    best = minimize_scalar(cost, bounds=bounds, method="bounded", options={"xatol": 1e-3})
    return math.exp(best.x)


def best_threshold(
    true_scores: Tensor,
    false_scores: Tensor,
    candidates: Sequence[float] = THRESHOLDS,
    usual: float | None = None,
) -> float | None:
    """Return the candidate with the best F1, or None if there is too little to go by.

    Args:
        true_scores: The score of each label or box that is to be found.
        false_scores: The score of each answer that would be wrong.
        candidates: Rising thresholds. Of several that are best, the middle one has most margin.
        usual: Go only as far from this as the evidence asks: to the nearest candidate whose F1
            is within a standard error of the best.
    """
    if len(true_scores) < MIN_SAMPLES or not candidates:
        return None
    hits = _counts_from(true_scores, candidates)
    alarms = _counts_from(false_scores, candidates)
    if not hits.any():
        return None
    f1 = 2 * hits.double() / (hits + alarms + len(true_scores))
    if usual is not None:
        error = (f1.max() * (1 - f1.max()) / len(true_scores)).sqrt()
        good = (f1 >= f1.max() - error).nonzero()[:, 0].tolist()
        return min((candidates[index] for index in good), key=lambda each: abs(each - usual))
    best = (f1 == f1.max()).nonzero()[:, 0]
    return candidates[int(best[len(best) // 2])]


def _counts_from(scores: Tensor, thresholds: Sequence[float]) -> Tensor:
    """Count the scores that reach each threshold."""
    reached = torch.bucketize(scores.float().nan_to_num(-1), torch.tensor(thresholds), right=True)
    return len(scores) - reached.bincount(minlength=len(thresholds) + 1).cumsum(0)[:-1]
