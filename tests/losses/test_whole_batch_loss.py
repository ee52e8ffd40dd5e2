"""The detector's loss in both its forms, padded and not, against loops over images and boxes."""

import itertools
import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import move_data_to_device
from torchvision.ops import box_area, box_iou, complete_box_iou_loss

from lightning_tricks import losses
from lightning_tricks.layers import BoxCoding
from lightning_tricks.layers.yolo_head import Predictions
from lightning_tricks.networks import YOLOv3
from tests.devices.imitation import CUDA, imitated_cuda

SIZE = 64, 96
CLASSES = 4
ASSIGNERS = {
    "best": losses.BestAnchor(),
    "nearby": losses.NearbyAnchors(0.3),
    "dual": losses.DualThresholds(0.4, 0.2),
}


def scenes():
    """Random boxes, with collisions, a border, an empty image, unsure boxes and one of no area."""
    corners = torch.rand(10, 2) * 30
    boxes = torch.cat([corners, corners + 4 + torch.rand(10, 2) * torch.tensor([60, 30])], 1)
    special = torch.tensor([[0.0, 0, 96, 64], [88, 56, 96, 64], [5, 5, 5, 20]])
    boxes = torch.cat([boxes, boxes[:2] + 0.01, special])
    labels = torch.arange(len(boxes)) % CLASSES
    flags = {"iscrowd": torch.tensor([1, 0, 0, 0]), "difficult": torch.tensor([0, 1, 0, 0]).bool()}
    return [
        {"boxes": boxes, "labels": labels},
        {"boxes": boxes[:0], "labels": labels[:0]},
        {"boxes": boxes[3:7], "labels": labels[3:7]} | flags,
    ]


def answering(rule, grid, box):
    """Return the neighbours along x and along y, and the own cell's predictions, for one box."""
    head = grid.head
    sides = box[2:] - box[:2]
    place = ((box[2:] + box[:2]) / 2 / grid.stride).tolist()
    shared = head.anchors.minimum(sides).prod(1)
    likeness = shared / (head.anchors.prod(1) + sides.prod() - shared)
    found = [[], [], []]
    for slot, anchor in enumerate(head.mask):
        if anchor != likeness.argmax() and not (rule == "nearby" and likeness[anchor] > 0.3):
            continue
        for kind in (0, 1, 2) if rule == "nearby" else (2,):
            cell = [math.floor(value) for value in place]
            if kind < 2:
                cell[kind] += -1 if place[kind] % 1 < 0.5 else 1
                reaches = abs(place[kind] - cell[kind] - 0.5) < head.reach / 2
                if not (reaches and 0 <= cell[kind] < grid.shape[kind]):
                    continue
            found[kind].append(grid.first + (cell[1] * int(grid.shape[0]) + cell[0]) * 3 + slot)
    return found


def literal_loss(rule, predictions, targets):
    priors = predictions.priors
    middle = (priors.cells + 0.5) * priors.strides
    anchors = torch.cat([middle - priors.anchors / 2, middle + priors.anchors / 2], 1)
    total = 0
    for logits, target in zip(predictions.logits, targets, strict=True):
        decoded = BoxCoding()(logits, priors)
        ignored = torch.zeros(len(logits), dtype=torch.bool)
        sure = []
        for index, box in enumerate(target["boxes"]):
            overlap = box_iou(box[None], decoded)[0]
            if "iscrowd" in target and target["iscrowd"][index]:
                shared = overlap * (box_area(box[None]) + box_area(decoded)) / (1 + overlap)
                ignored |= shared > box_area(decoded) / 2
            elif "difficult" in target and target["difficult"][index]:
                ignored |= overlap > 0.5
            elif box_area(box[None]) > 0:
                sure.append((box, int(target["labels"][index])))
                ignored |= box_iou(box[None], anchors)[0] > 0.2 if rule == "dual" else overlap > 0.3
        pairs = []
        for truth in sure if rule == "dual" else ():
            above = box_iou(truth[0][None], anchors)[0] > 0.4
            pairs += [(place, truth) for place in above.nonzero()[:, 0].tolist()]
        for grid, kind, truth in itertools.product(predictions.grids, range(3), sure):
            pairs += [(place, truth) for place in answering(rule, grid, truth[0])[kind]]
        wanted = torch.zeros(len(logits))
        for place, (box, _) in dict(pairs).items():
            classes = torch.zeros(CLASSES)
            classes[[label for other, (_, label) in pairs if other == place]] = 1
            total += 2 * complete_box_iou_loss(decoded[place], box)
            total += F.binary_cross_entropy_with_logits(logits[place, 5:], classes, reduction="sum")
            wanted[place] = box_iou(box[None], decoded[place, None].detach())
            ignored[place] = False
        objectness = F.binary_cross_entropy_with_logits(logits[:, 4], wanted, reduction="none")
        total += objectness[~ignored].sum()
    return total / len(targets)


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("images", [slice(None), slice(1, 2)], ids=["scenes", "no boxes"])
@pytest.mark.parametrize("rule", ASSIGNERS)
def test_the_loss_and_its_gradient_equal_the_loops(rule, images, is_padded):
    targets = scenes()[images]
    heads = torch.nn.ModuleList(YOLOv3(CLASSES, width=0.02, reach=2, ignore_threshold=0.3).heads)
    shapes = [(len(targets), 3 * (5 + CLASSES), SIZE[0] // s, SIZE[1] // s) for s in (32, 16, 8)]
    maps = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected = literal_loss(rule, Predictions.of(maps, heads, SIZE), targets)
    loss = losses.YOLOLoss(
        None, ASSIGNERS[rule], losses.OverlapObjectness(), losses.CompleteIoULoss()
    )
    device = CUDA if is_padded else torch.device("cpu")
    with imitated_cuda() if is_padded else nullcontext():
        moved = [part.detach().to(device).requires_grad_() for part in maps]
        predictions = Predictions.of(moved, heads.to(device), SIZE)
        actual = sum(loss(predictions, move_data_to_device(targets, device)).values())
        gradients = torch.autograd.grad(actual, moved)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, maps))
