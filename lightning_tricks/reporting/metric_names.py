"""Reading the split and the metric out of a logged name, in the usual spellings."""

import re
from collections.abc import Collection

SPLIT = r"(?P<split>train|training|val|valid|validation|eval|dev|test)"
SPELLINGS = [
    re.compile(rf"{SPLIT}[/_.\- ](?P<metric>.+)", re.IGNORECASE),
    re.compile(rf"(?P<metric>.+?)[/_.\- ]{SPLIT}", re.IGNORECASE),
]
LOADER = re.compile(r"/dataloader_idx_(\d+)")
#: The last part of a name that stands for a set of weights, such as `EMA(decay=0.999)`.
WEIGHTS = re.compile(r"/(raw|[A-Z]\w*\(.*\))$")


def split_and_metric(name: str) -> tuple[str | None, str]:
    """Separate the word for the split from the rest.

    >>> [split_and_metric(name) for name in ("valid/acc", "Loss/train", "value_loss")]
    [('val', 'acc'), ('train', 'Loss'), (None, 'value_loss')]
    """
    for spelling in SPELLINGS:
        if found := spelling.fullmatch(name):
            word = found["split"].lower()
            if word.startswith("train"):
                return "train", found["metric"]
            return "test" if word == "test" else "val", found["metric"]
    return None, name


def panel_and_curve(name: str, names: Collection[str] = ()) -> tuple[str, str]:
    """Return the metric that a name measures, and what tells it from that metric's other names.

    >>> panel_and_curve("val_loss/EMA(decay=0.999)")
    ('loss', 'val, EMA(decay=0.999)')

    Args:
        name: A logged name. One without a split is taken to be of training.
        names: All logged names. Whatever stands beside a `<metric>/raw` is a set of weights.
    """
    details = []
    parent, _, last = name.rpartition("/")
    if weights := WEIGHTS.search(name):
        name = name[: weights.start()]
        details.append(weights[1])
    elif f"{parent}/raw" in names and parent in names:
        name = parent
        details.append(last)
    if loader := LOADER.search(name):
        name = LOADER.sub("", name)
        details.insert(0, f"loader {loader[1]}")
    split, metric = split_and_metric(name)
    return metric, ", ".join([split or "train", *details])
