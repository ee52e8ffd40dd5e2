import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from lightning_tricks.analysis.box_matches import match


def scene():
    corner = 60 * torch.rand(12, 2)
    boxes = torch.cat([corner, corner + 20 + 30 * torch.rand(12, 2)], 1)
    true = {"boxes": boxes, "labels": torch.randint(2, (12,)), "iscrowd": torch.rand(12) < 0.15}
    near = boxes[torch.randint(12, (40,))] + 3 * torch.randn(40, 4)
    return {"boxes": near, "labels": torch.randint(2, (40,)), "scores": torch.rand(40)}, true


def as_coco(boxes, **columns):
    annotations = []
    for row, (left, top, right, bottom) in enumerate(boxes["boxes"].tolist()):
        box = [left, top, right - left, bottom - top]
        given = {"id": row + 1, "image_id": 1, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
        given["category_id"] = int(boxes["labels"][row])
        annotations.append(given | {name: values[row].item() for name, values in columns.items()})
    coco = COCO()
    categories = [{"id": 0}, {"id": 1}]
    coco.dataset = {"images": [{"id": 1}], "categories": categories, "annotations": annotations}
    coco.createIndex()
    return coco


@pytest.mark.parametrize("seed", range(10))
def test_hits_and_false_alarms_are_those_of_pycocotools(seed):
    torch.manual_seed(seed)
    found, true = scene()
    reference = COCOeval(
        as_coco(true, iscrowd=true["iscrowd"]), as_coco(found, score=found["scores"]), "bbox"
    )
    reference.params.areaRng = [[0, 1e10]]
    reference.evaluate()
    hits, false = [], []
    for result in reference.evalImgs:
        columns = result["dtScores"], result["dtMatches"][0], result["dtIgnore"][0]
        for score, partner, is_ignored in zip(*columns, strict=True):
            if not is_ignored:
                (hits if partner else false).append(score)
    matches = match(found, true)
    assert sorted(s for s in matches.truths["scores"].tolist() if s >= 0) == sorted(hits)
    assert sorted(matches.false["scores"].tolist()) == sorted(false)
    assert len(matches.truths["labels"]) == (~true["iscrowd"]).sum()


def test_a_difficult_box_is_no_miss_and_its_detection_no_false_alarm():
    boxes = torch.tensor([[0.0, 0, 10, 10], [20, 20, 30, 30]])
    labels = torch.zeros(2, dtype=torch.long)
    true = {"boxes": boxes, "labels": labels, "difficult": torch.ones(2, dtype=torch.bool)}
    matches = match({"boxes": boxes[:1], "labels": labels[:1], "scores": torch.ones(1)}, true)
    assert len(matches.truths["labels"]) == len(matches.false["labels"]) == 0


def test_an_image_may_have_no_boxes_or_no_detections():
    found, true = scene()
    nothing = {key: values[:0] for key, values in found.items()}
    assert len(match(found, nothing).false["labels"]) == 40
    assert (match(nothing, true).truths["scores"] < 0).all()
