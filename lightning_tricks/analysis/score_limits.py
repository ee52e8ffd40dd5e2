"""How many real images each score of a generator needs. docs/biggan.md has the measurements."""

from lightning_tricks.analysis.extractors import INCEPTION, metric_name

FOR_DISTANCES = 30
FOR_SHARES = 100
IMAGES_NEEDED = {
    "frechet": FOR_DISTANCES,
    "kernel": FOR_DISTANCES,
    "variety": FOR_DISTANCES,
    "precision": FOR_SHARES,
    "recall": FOR_SHARES,
    # It cannot exceed the number of images.
    "score": FOR_SHARES,
}


def withheld_scores(count: int, extractor: str) -> list[str]:
    """Return the logged names of the scores that so many real images cannot support.

    >>> withheld_scores(50, "inception")
    ['precision', 'recall', 'inception_score']
    """
    return [
        score if score == "variety" else metric_name(score, extractor)
        for score, needed in IMAGES_NEEDED.items()
        if count < needed and (score != "score" or extractor == INCEPTION)
    ]


def why_withheld(count: int, extractor: str) -> str | None:
    """Say which scores so many real images cannot support, if any."""
    names = withheld_scores(count, extractor)
    if not names:
        return None
    reason = f"Below {FOR_SHARES}, chance moves precision and recall by a tenth"
    if count < FOR_DISTANCES:
        reason += f", and below {FOR_DISTANCES} noise can get a better distance than real images"
    return (
        f"Scores withheld: {', '.join(names)}. There are only {count} real image(s) to compare "
        f"with. {reason}. Raise the data's val_fraction, or add images."
    )
