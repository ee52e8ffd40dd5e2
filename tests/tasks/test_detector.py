import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.ops import box_convert, box_iou

from lightning_tricks.analysis.anchors import anchor_quality, fit_anchors
from lightning_tricks.cli import main
from lightning_tricks.deploy import save_darknet
from lightning_tricks.optim import BurnIn
from lightning_tricks.tasks import Detector
from tests.callbacks import discovered, toys
from tests.data.box_files import IDS, boxes_of, write
from tests.helpers import make_trainer, run_on_two_ranks
from tests.tasks.detectors import data, model, validation_scores, write_dataset


@pytest.fixture(autouse=True)
def dataset(isolated):
    write_dataset()


@pytest.mark.parametrize("name", sorted(set(discovered.NAMES) - {"SampleGrid"}))
def test_it_works_with_every_callback_and_reloads_to_the_logged_scores(name):
    callbacks = [discovered.build(name, "blocks"), toys.every_epoch()]
    options = {"precision": "bf16-mixed"}
    trainer = make_trainer(max_epochs=3, callbacks=callbacks, enable_checkpointing=True, **options)
    trainer.fit(model(fit_anchors=True), data())
    loaded = Detector.load_from_checkpoint("epochs/epoch=2.ckpt")
    (scores,) = make_trainer(**options).validate(loaded, data(), verbose=False)
    assert {"val/map", "val/map_50", "val_ap/bée"} <= scores.keys()
    assert scores == pytest.approx(validation_scores(trainer))


def test_no_boxes_and_a_centre_on_the_edge_train_from_a_plain_loader():
    edge = {"boxes": torch.tensor([[54.0, 22, 74, 42]]), "labels": torch.tensor([2])}
    none = {key: value[:0] for key, value in edge.items()}
    batches = [(torch.rand(2, 3, 32, 64), targets) for targets in ([none, none], [edge, none])]
    trainer = make_trainer(max_epochs=1)
    trainer.fit(detector := model(), DataLoader(batches, None), DataLoader(batches, None))
    assert trainer.callback_metrics["train/loss"].isfinite()
    assert detector.eval()(batches[0][0])[0].keys() == {"boxes", "scores", "labels"}


def test_multi_scale_keeps_a_size_for_ten_steps_and_boxes_follow():
    detector, seen = model(multi_scale=(32, 128)), []
    detector.loss.register_forward_pre_hook(lambda _, args: seen.append(args))
    make_trainer(max_steps=40, limit_val_batches=0).fit(detector, data(augmentation=None))
    widths = [int(predictions.image_size[0]) for predictions, _ in seen]
    assert all(len(set(widths[start : start + 10])) == 1 for start in range(0, 40, 10))
    assert len(set(widths)) > 1
    for width, (_, truths) in zip(widths, seen, strict=True):
        boxes = truths.boxes
        assert (boxes[:, 2] - boxes[:, 0]).tolist() == pytest.approx([28 / 80 * width] * len(boxes))


def test_burn_in_is_darknets():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    schedule, rates = BurnIn(optimizer, 4, [6]), []
    for _ in range(6):
        rates += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx([1 / 256, 1 / 16, 81 / 256, 1, 1, 0.1])


def test_fitted_anchors_find_the_clusters():
    centres = torch.tensor([[2.0, 3], [2, 40], [60, 3], [30, 30], [900, 20], [500, 600]])
    sizes, heads = centres.repeat(50, 1) * (1 + 0.01 * torch.randn(300, 2)), model().network.heads
    assert anchor_quality(heads, sizes)[0] == pytest.approx(2 / 6)
    fit_anchors(heads, sizes)
    torch.testing.assert_close(heads[1].anchors, centres, rtol=0.02, atol=0)
    assert anchor_quality(heads, sizes)[0] == 1


@pytest.mark.parametrize("name", ["other.weights", "other.ckpt"])
def test_weights_with_other_classes_start_a_run_and_are_not_needed_again(name, caplog):
    (trainer := make_trainer(max_steps=1)).fit(other := model(7), data())
    save_darknet(other.network, "other.weights")
    trainer.save_checkpoint("other.ckpt")
    with caplog.at_level(logging.INFO):
        started = model(weights=name)
    assert "13 of 13 convolutions" in caplog.text
    images = torch.rand(1, 3, 32, 32)
    kept = (detector.eval().predictions(images).logits[..., :5] for detector in (started, other))
    torch.testing.assert_close(*kept)
    (trainer := make_trainer(max_steps=1)).fit(started, data())
    trainer.save_checkpoint("new.ckpt")
    Path(name).unlink()
    torch.testing.assert_close(
        Detector.load_from_checkpoint("new.ckpt").state_dict(), started.state_dict()
    )


def test_two_ranks_with_an_odd_image_count_score_as_one(tmp_path):
    run_on_two_ranks("tests.tasks.detectors", tmp_path)
    (alone,) = make_trainer().validate(
        Detector.load_from_checkpoint("two.ckpt"), data(image_size=64), verbose=False
    )
    assert alone["val/map_50"] > 0.1
    assert torch.load("0.pt") == torch.load("1.pt") == pytest.approx(alone, abs=1e-6)


def test_a_checkpoint_alone_predicts_coco_results_in_original_pixels():
    write("net.cfg", model().network.cfg_text())
    flags = "--model.network:discard lightning_tricks.networks.Darknet --model.network.cfg net.cfg"
    flags += " --data.root set --data.image_size 64 --data.batch_size 8 --trainer.max_epochs 300"
    flags += " --trainer.check_val_every_n_epoch 300 --data.augmentation null"
    main(f"fit -c yolov3/digits {flags} --trainer.enable_progress_bar false".split())
    run = Path("runs/yolov3-digits/version_0")
    assert {"detections.png", "precision_recall.png"} < {p.name for p in run.glob("figures/*")}
    shutil.copy(run / "checkpoints/last.ckpt", "alone.ckpt")
    Path("net.cfg").unlink()

    def predicted(*flags):
        main(["predict", "--ckpt_path=alone.ckpt", *flags])
        return json.loads(Path("predictions.json").read_text())

    assert predicted("--input=set/train/1.png")[0]["image_id"] == 2**33 + 1
    Image.open("set/train/1.png").resize((800, 400)).save("12.png")
    shutil.rmtree("set")
    best = predicted("--input=12.png", "--pictures=drawn")[0]
    ((label, *box),) = boxes_of(1)
    assert (best["image_id"], best["category_id"]) == (12, IDS[label])
    found = box_convert(torch.tensor([best["bbox"]]), "xywh", "xyxy")
    assert box_iou(found, 10 * torch.tensor([box])) > 0.6
    assert Image.open("drawn/12.png.boxes.jpg").size == (800, 400)
