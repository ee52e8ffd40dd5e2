import base64
import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from lxml import html
from PIL import Image
from sklearn.metrics import precision_recall_fscore_support

from lightning_tricks import load
from lightning_tricks.cli import main
from tests.cli.recipes import TECHNIQUES, flags
from tests.cli.test_wandb import runs
from tests.helpers import run_python, write_images
from tests.inference.conftest import TINY, fit

MARKUP = "<img src=x onerror=alert(1)>&amp;$a$"


def report(split="val"):
    (path,) = Path().rglob(f"{split}_report.html")
    return html.fromstring(path.read_text(encoding="utf-8"))


def section(page, title):
    return page.xpath(f"//h2[.='{title}']/following-sibling::*[preceding::h2[1][.='{title}']]")


def rows(page, title):
    lines = [line for part in section(page, title) for line in part.xpath(".//tr[td]")]
    return [[cell.text_content() for cell in line] for line in lines]


def cards(page, title):
    return [card for part in section(page, title) for card in part.xpath(".//figure")]


def validate(run, *more):
    main(["validate", f"--ckpt_path={run}", "--trainer.default_root_dir=scored", *more])
    return report()


@pytest.fixture
def mislabelled(classifier):
    """The run's images, with a new red one among those of the sea."""
    shutil.copytree(classifier[1].parent, "photos")
    with Image.open("photos/val/red/3.png") as image:
        image.rotate(180).save(f"photos/val/sea/5 {MARKUP}.png")
    return "--data.root=photos"


def test_a_wrong_label_is_shown_with_its_file_and_picture(classifier, mislabelled, capsys):
    page = validate(classifier[0], mislabelled, "--config=loggers/wandb")
    (card,) = cards(page, "Likely wrong labels")
    label, answer, file = card.xpath("figcaption/text()")
    assert (label[:10], answer[:11], file) == (
        "label: sea",
        "answer: red",
        f"val/sea/5 {MARKUP}.png",
    )
    picture = Image.open(io.BytesIO(base64.b64decode(card[0].get("src").partition(",")[2])))
    assert np.asarray(picture).mean((0, 1)).argmax() == 0
    assert all(source.startswith("data:") for source in page.xpath("//@src | //@href"))
    assert "val_report.html" in capsys.readouterr().out
    assert {"tables/val_classes", "tables/val_likely_wrong_labels"} <= runs()[0].keys

    results = load(classifier[0]).predict("photos/val")
    truth = [Path(result.source).parent.name for result in results]
    expected = precision_recall_fscore_support(truth, [result.label for result in results])
    found = np.array([row[1:] for row in sorted(rows(page, "Classes"))], float)
    np.testing.assert_allclose(found, np.transpose(expected)[:, [3, 0, 1, 2]], atol=6e-4)
    assert rows(page, "Confusions") == [["sea", "red", "1", "0.077"]]


def test_the_temperature_is_stated_with_the_error_before_and_after(classifier):
    folder, photos = classifier
    page = validate(folder, "--trainer.precision=32")
    model = load(folder)
    note = section(page, "Calibration")[0].text
    assert f"temperature of {model.temperature:.3g}, fitted on 24 validation images" in note
    scores = dict(rows(page, "Scores"))
    table = {name: pair for name, *pair in rows(page, "Calibration")}
    assert [table[name][0] for name in ("loss", "ece")] == [scores["val/loss"], scores["val/ece"]]
    # Every answer is right, so the error is what the confidence lacks.
    doubt = np.mean([1 - each.probabilities[each.label] for each in model.predict(photos)])
    assert float(table["ece"][1]) == pytest.approx(doubt, abs=2e-3)


def test_two_ranks_report_each_image_once(classifier, mislabelled):
    two = "--trainer.devices=2", "--trainer.accelerator=cpu", "--trainer.default_root_dir=scored"
    run_python(
        "-m", "lightning_tricks", "validate", f"--ckpt_path={classifier[0]}", mislabelled, *two
    )
    assert sorted(row[:2] for row in rows(report(), "Classes")) == [["red", "12"], ["sea", "13"]]
    (card,) = cards(report(), "Likely wrong labels")
    assert MARKUP in card.text_content()


def test_a_part_of_a_split_gets_no_picture_that_might_be_anothers(classifier, mislabelled):
    page = validate(
        classifier[0], mislabelled, "--data.batch_size=8", "--trainer.limit_val_batches=3"
    )
    assert not page.xpath("//figure")
    assert rows(page, "Likely wrong labels")[0][0].startswith("image ")


def test_several_labels_and_names_that_look_like_markup():
    write_images(Path("set"), {"a": 10, "b": 10})
    with Path("set/labels.csv").open("w", newline="") as file:
        marks = [[f"{c}/{i}.png", i % 2, int(c == "a")] for c in "ab" for i in range(10)]
        csv.writer(file).writerows([["file", MARKUP, "red"], *marks])
    data = "--data.root set --data.labels labels.csv --data.val_fraction 0.5"
    page = validate(fit(f"{TINY} {data} --trainer.max_epochs 1"))
    assert {row[0] for row in rows(page, "Classes")} == {MARKUP, "red"}
    assert cards(page, "Worst mistakes")
    assert not page.xpath("//@onerror")


def test_a_detectors_counts_add_up(detector):
    page = validate(detector[0])
    table = {row[0]: np.array(row[1:4], int) for row in rows(page, "Thresholds")}
    hits, misses, alarms = table[f"{load(detector[0]).threshold:.3f}"]
    f1 = [2 * counts[0] / (counts[0] + counts.sum()) for counts in table.values()]
    assert 2 * hits / (2 * hits + misses + alarms) == max(f1)
    assert hits > 0
    assert {counts[0] + counts[1] for counts in table.values()} == {hits + misses}
    assert hits + alarms == sum(len(each.scores) for each in load(detector[0]).predict(detector[1]))
    by_class = np.array([row[2:5] for row in rows(page, "Classes")], int)
    assert by_class.sum(0).tolist() == [hits, misses, alarms]
    assert bool(cards(page, "Misses")) == bool(misses)
    assert bool(cards(page, "False alarms")) == bool(alarms)


@pytest.mark.parametrize("name", ["adanet", "gan", *TECHNIQUES])
def test_every_task_reports_the_scores_of_its_summary(name):
    main(["validate", *flags(name)])
    (path,) = Path().rglob("summary.json")
    summary = json.loads(path.read_bytes())
    scores = {key: float(value.replace(",", "")) for key, value in rows(report(), "Scores")}
    assert scores
    assert scores == pytest.approx({key: summary[key] for key in scores}, abs=6e-4, rel=1e-5)


def test_a_fit_that_ends_at_chance_says_so():
    with pytest.warns(UserWarning, match="ended at chance"):
        fit(f"{TINY} --model.optimizer.lr 0 --trainer.max_epochs 1")
