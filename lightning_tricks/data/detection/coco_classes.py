"""The 80 classes of COCO's detection task (Lin et al., arXiv 1405.0312), as Darknet has them."""

from collections.abc import Sequence

CLASSES = (
    *("person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat"),
    *("traffic light", "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat"),
    *("dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "backpack"),
    *("umbrella", "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard", "sports ball"),
    *("kite", "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket"),
    *("bottle", "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple"),
    *("sandwich", "orange", "broccoli", "carrot", "hot dog", "pizza", "donut", "cake", "chair"),
    *("couch", "potted plant", "bed", "dining table", "toilet", "tv", "laptop", "mouse"),
    *("remote", "keyboard", "cell phone", "microwave", "oven", "toaster", "sink"),
    *("refrigerator", "book", "clock", "vase", "scissors", "teddy bear", "hair drier"),
    "toothbrush",
)
UNUSED_IDS = 12, 26, 29, 30, 45, 66, 68, 69, 71, 83
#: Darknet keeps Pascal VOC's names for these.
COCO_SPELLING = {
    "motorbike": "motorcycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "pottedplant": "potted plant",
    "diningtable": "dining table",
    "tvmonitor": "tv",
}


def _as_in_coco(name: str) -> str:
    return COCO_SPELLING.get(name, name)


def are_cocos(classes: Sequence[str]) -> bool:
    return tuple(map(_as_in_coco, classes)) == CLASSES


def category_ids(classes: Sequence[str]) -> list[int]:
    """Return COCO's ids for its classes, and for any others their positions."""
    if are_cocos(classes):
        return [number for number in range(1, 91) if number not in UNUSED_IDS]
    return list(range(len(classes)))


def spelt_as(names: Sequence[str], classes: Sequence[str]) -> Sequence[str]:
    """Return a dataset's names in the spelling of a model's classes, if those are COCO's."""
    if not are_cocos(classes):
        return names
    spelling = dict(zip(CLASSES, classes, strict=True))
    return [spelling.get(_as_in_coco(name), name) for name in names]
