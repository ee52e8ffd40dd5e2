import os
from pathlib import Path

import numpy as np
import pytest

from lightning_tricks.data import pairing, remembered
from lightning_tricks.data.folders import find_images, subfolders
from lightning_tricks.data.pairing import ImageIndex


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def test_links_repeat_no_file():
    touch("set/a/1.png", "set/b/2.png", "outside/3.png", "beside/4.png")
    links = {
        "set/a/a": "../a",
        "set/a/b": "../b",
        "set/b/a": "../a",
        "set/a/up": "../..",
        "set/a/self": "self",
        "set/a/0.png": "../b/2.png",
        "set/b/more": "../../outside",
        "set/b/5.png": "../../beside/4.png",
        "set/b/6.png": "../../beside/4.png",
    }
    for link, target in links.items():
        Path(link).symlink_to(target)
    expected = ["set/a/1.png", "set/b/2.png", "set/b/5.png", "set/b/more/3.png"]
    assert find_images(Path("set")) == expected


def test_links_may_define_splits():
    touch("set/all/1.png", "set/train/labels.txt")
    Path("set/train/1.png").symlink_to("../all/1.png")
    assert find_images(Path("set")) == ["set/all/1.png", "set/train/1.png"]


@pytest.mark.parametrize("run", ["runs/x", "lightning_logs", "out/x"])
def test_the_output_of_runs_is_not_data(run):
    touch("set/a/1.png", "set/version_2/2.png")
    touch(f"set/{run}/version_0/metrics.csv", f"set/{run}/version_0/figures/curves.png")
    assert find_images(Path("set")) == ["set/a/1.png", "set/version_2/2.png"]
    assert [folder.name for folder in subfolders(Path("set"))] == ["a", "version_2"]


@pytest.mark.parametrize(
    ("name", "source", "expected"),
    [
        ("%C3%A9cran", "labels/%C3%A9cran.txt", "images/écran.png"),
        ("E\u0301CRAN.PNG", "labels.csv", "images/écran.png"),
        ("/data/upload/3/0a1b2c3d-my_cat_2.jpg", "export.json", "images/my cat (2).jpg"),
        ("https://host/b/%C3%A9cran.png?token=a/b", "export.json", "images/écran.png"),
        ("1", "labels/val/1.txt", "images/val/1.jpg"),
        ("1.jpg", "annotations/train.json", "images/train/1.jpg"),
        ("C:\\old\\val\\1.jpg", "labels.csv", "images/val/1.jpg"),
        ("x", "labels/2/1/x.txt", "images/2/1/x.jpg"),
        ("twin.png", "labels.csv", "images/twin.png"),
        ("absent.png", "labels.csv", None),
    ],
)
def test_a_label_finds_its_image(name, source, expected):
    names = "écran.png", "my cat (2).jpg", "train/1.jpg", "val/1.jpg", "1/2/x.jpg", "2/1/x.jpg"
    index = ImageIndex(f"images/{name}" for name in (*names, "twin.jpg", "twin.png"))
    assert index.find(name, source) == expected


def test_a_name_that_fits_two_images_is_refused():
    with pytest.raises(ValueError, match=r"could mean a/1\.jpg or b/1\.jpg"):
        ImageIndex(["a/1.jpg", "b/1.jpg"]).find("1.jpg", "labels.csv")


def test_pairing_is_linear_among_namesakes(monkeypatch):
    calls = []
    parts = pairing.parts
    monkeypatch.setattr(pairing, "parts", lambda path: calls.append(path) or parts(path))
    counts = []
    for clips in 50, 200:
        folders = [f"{split}/clip{n}" for split in ("train", "val") for n in range(clips)]
        index = ImageIndex(f"images/{folder}/0.jpg" for folder in folders)
        for folder in folders:
            assert index.find("0", f"labels/{folder}/0.txt") == f"images/{folder}/0.jpg"
        counts.append(len(calls) - sum(counts))
    assert counts[1] <= 4 * counts[0]


def test_only_new_and_changed_files_are_looked_at_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(remembered, "MIN_FILES", 1)
    files = [f"{n}.txt" for n in range(4)]
    for file in files:
        Path(file).write_text("a")
    asked = []

    def lengths(new):
        asked.append(new)
        return np.array([len(Path(file).read_text()) for file in new])

    remembered.remembered("length", files[:3], lengths)
    Path("1.txt").write_text("abc")
    os.utime("1.txt", ns=(0, 0))
    for _ in range(2):
        assert remembered.remembered("length", files, lengths).tolist() == [1, 3, 1, 1]
    assert asked == [files[:3], ["1.txt", "3.txt"]]
