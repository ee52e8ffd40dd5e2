"""Which logged metric judges a module, and whether more of it is better."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

LOWER_IS_BETTER = {
    *("loss", "err", "error", "nll", "ece", "brier", "perplexity", "ppl", "distance"),
    *(
        "frechet",
        "fid",
        "kid",
        "lpips",
        "mse",
        "rmse",
        "mae",
        "mape",
        "smape",
        "msle",
        "wer",
        "cer",
    ),
}
HIGHER_IS_BETTER = {
    *("acc", "accuracy", "precision", "recall", "f1", "auc", "auroc", "auprc", "ap", "map", "mcc"),
    *("iou", "miou", "dice", "jaccard", "r2", "psnr", "ssim", "bleu", "rouge", "ndcg", "reward"),
}
#: Beside one of these, no word tells the direction: think of `neg_mse` or `accuracy_drop`.
REVERSING = {
    *("neg", "negative", "minus", "inv", "inverse", "drop", "gap", "gain", "delta", "diff"),
    *("reduction", "improvement", "decrease", "increase"),
}
VALIDATION_WORDS = {"val", "valid", "validation", "eval", "dev"}


def words(name: str) -> set[str]:
    """Split a metric's name, also at capitals and before a last number.

    >>> sorted(words("valLoss/acc1"))
    ['acc', 'acc1', 'loss', 'val']
    """
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower()
    found = set(re.findall(r"[a-z0-9]+", spaced))
    return found | {word.rstrip("0123456789") for word in found} - {""}


def is_validated(name: str) -> bool:
    return bool(words(name) & VALIDATION_WORDS)


def monitored(module: nn.Module, callbacks: Iterable[Any] = ()) -> tuple[str, str | None] | None:
    """Return the metric and mode that the module names, or else a callback such as a checkpoint."""
    if isinstance(name := getattr(module, "monitor", None), str):
        return name, getattr(module, "monitor_mode", None) or direction(name, module)
    for callback in sorted(callbacks, key=lambda item: not hasattr(item, "save_top_k")):
        if isinstance(name := getattr(callback, "monitor", None), str):
            return name, getattr(callback, "mode", None)
    return None


def direction(name: str, module: nn.Module | None = None) -> str | None:
    """Return `min` or `max`, by a torchmetrics attribute of that name or by the name's words."""
    for path, child in module.named_modules() if module is not None else ():
        higher = getattr(child, "higher_is_better", None)
        if higher is not None and words(path) - VALIDATION_WORDS == words(name) - VALIDATION_WORDS:
            return "max" if higher else "min"
    found = words(name)
    if found & REVERSING or re.search(r"(?<![^\W_])1 ?-", name):
        return None
    if "loss" in found:
        return "min"
    lower = bool(found & LOWER_IS_BETTER)
    if lower == bool(found & HIGHER_IS_BETTER):
        return None
    return "min" if lower else "max"


def choose_metric(
    logged: Collection[str],
    metric: str | None,
    mode: str | None,
    monitor: Any = None,
    module: nn.Module | None = None,
) -> tuple[str, str]:
    """Return the metric to judge by and its mode, or ask for them.

    Args:
        logged: The names to choose from.
        metric: The user's choice, if any.
        mode: The user's choice, if any.
        monitor: What `monitored` returned.
        module: The module, whose torchmetrics know their direction.
    """
    if mode not in (None, "min", "max"):
        raise ValueError(f"mode must be min or max, not {mode!r}")
    metric = metric or (monitor[0] if monitor else _only_candidate(logged))
    if metric is None and not logged:
        raise ValueError("Validation logged no score, so there is nothing to judge by.")
    if metric is None:
        raise ValueError(
            f"Choose what to judge by with --metric (metric= in Python), from {[*logged]}."
        )
    if monitor and monitor[0] == metric:
        mode = mode or monitor[1]
    mode = mode or direction(metric, module)
    if mode is None:
        raise ValueError(
            f"Is more of {metric} better? Say so with --mode max or --mode min (mode= in Python)."
        )
    return metric, mode


def _only_candidate(logged: Collection[str]) -> str | None:
    """Return the validation accuracy, else the loss, else any metric, if there is just one."""
    validated = [name for name in logged if is_validated(name)] or list(logged)
    for wanted in {"acc", "accuracy"}, {"loss"}:
        if matches := [name for name in validated if words(name) & wanted]:
            return matches[0] if len(matches) == 1 else None
    return validated[0] if len(validated) == 1 else None
