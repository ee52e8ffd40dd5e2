"""What the splits are called, in every kind of dataset."""

import re
from functools import lru_cache

#: Each split, and the words that name it in a folder or a file.
SPLIT_NAMES = {
    "train": ("train", "training", "trainset", "trainingset"),
    "val": (
        *("val", "valid", "validation", "validate", "valset", "validset", "validationset"),
        *("eval", "evaluation", "evalset", "dev", "devset", "minival"),
    ),
    "test": ("test", "testing", "testset", "testingset", "holdout", "heldout"),
}
#: These mean their split only where no plainer word stands beside them, as one does in `test-dev`.
VAGUE_NAMES = "eval", "evaluation", "evalset", "dev", "devset", "minival", "holdout", "heldout"
SPLITS = tuple(SPLIT_NAMES)
HELD_OUT = "val", "test"

SPLIT_OF_WORD = {word: split for split, words in SPLIT_NAMES.items() for word in words}
# Pascal VOC's name for the training and validation images together.
SPLIT_OF_WORD |= {f"train{word}": "trainval" for word in SPLIT_NAMES["val"]}
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_OF_WORD)})(?![a-z])")


def split_words(name: str) -> list[str]:
    """Return the words of one name that speak of a split."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
    words = SPLIT_WORD.findall(re.sub(r"(hold|held)[ _-]out", r"\1out", spaced))
    return [word for word in words if word not in VAGUE_NAMES] or words


@lru_cache(maxsize=4096)
def split_of(path: str) -> str | None:
    """Return the split, or `trainval`, that the deepest part of a path names.

    >>> split_of("train_data/ValidImages"), split_of("instances_train2017.json"), split_of("oval")
    ('val', 'train', None)
    >>> split_of("dev/images"), split_of("test-dev2017"), split_of("train/eval")
    ('val', 'test', 'val')
    """
    for part in reversed(re.split(r"[\\/]", path)):
        splits = {SPLIT_OF_WORD[word] for word in split_words(part)}
        if len(splits) == 1:
            return splits.pop()
    return None
