import csv
import json
import struct
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from lightning_tricks import load
from lightning_tricks.cli import main
from lightning_tricks.inference.video import read_frames
from tests.inference.test_detectors import ON_CPU


def write_video(path, frames):
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", 10)
        stream.height, stream.width = frames[0].shape[:2]
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def test_each_frame_gets_an_answer(classifier):
    colours = {"red": (200, 50, 50), "sea": (50, 200, 50)}
    labels = ["red"] * 7 + ["sea"] * 13
    write_video("clip.MP4", [np.full((32, 48, 3), colours[each], np.uint8) for each in labels])
    results = load(classifier[0]).predict("clip.MP4")
    assert [(each.frame, each.label) for each in results] == list(enumerate(labels))
    assert {each.source for each in results} == {"clip.MP4"}


@pytest.mark.parametrize("use", [None, "raw"])
def test_the_command_writes_a_row_for_each_frame(classifier, use):
    colours = [(200, 50, 50)] * 7 + [(50, 200, 50)] * 13
    write_video("clip.mp4", [np.full((32, 48, 3), each, np.uint8) for each in colours])
    flags = [f"--ckpt_path={classifier[0]}", "--input=clip.mp4", *ON_CPU]
    for _ in range(2):
        main(["predict", *flags, *([f"--use={use}"] if use else [])])
    assert Path("predictions.1.csv").exists()
    rows = list(csv.DictReader(Path("predictions.csv").read_text("utf-8-sig").splitlines()))
    results = load(classifier[0], use, "cpu").predict("clip.mp4")
    for row, each in zip(rows, results, strict=True):
        assert (row["file"], int(row["frame"]), row["class"]) == (
            "clip.mp4",
            each.frame,
            each.label,
        )
        assert float(row["probability"]) == pytest.approx(each.probabilities[each.label], abs=1e-4)


def test_the_command_finds_and_draws_the_boxes_of_each_frame(detector):
    folder, photos = detector
    frames = [Image.open(photos / f"{n}.png").convert("RGB").resize((64, 48)) for n in (16, 17)]
    write_video("clip.mp4", list(map(np.array, frames)))
    flags = ["--input=clip.mp4", "--pictures=drawn", "--min_score=0.01", *ON_CPU]
    main(["predict", f"--ckpt_path={folder}", *flags])
    rows = json.loads(Path("predictions.json").read_text("utf-8"))
    results = load(folder, device="cpu").predict("clip.mp4", 0.01)
    expected = [(each.frame, each.frame, label) for each in results for label in each.labels]
    assert {frame for frame, *_ in expected} == {0, 1}
    assert [(row["image_id"], row["frame"], row["category_name"]) for row in rows] == expected
    assert [Image.open(path).size for path in Path("drawn").iterdir()] == [(64, 48)] * 2


def test_a_phones_upright_video_is_turned():
    pixels = np.zeros((32, 48, 3), np.uint8)
    pixels[:16, :16] = 255
    write_video("clip.mp4", [pixels])
    content = Path("clip.mp4").read_bytes()
    # The track's matrix, which here turns a quarter clockwise.
    plain = struct.pack(">9i", 2**16, 0, 0, 0, 2**16, 0, 0, 0, 2**30)
    turning = struct.pack(">9i", 0, 2**16, 0, -(2**16), 0, 0, 0, 0, 2**30)
    before, _, after = content.rpartition(plain)
    Path("clip.mp4").write_bytes(before + turning + after)
    (frame,) = read_frames(Path("clip.mp4"))
    assert np.abs(np.asarray(frame).astype(int) - np.rot90(pixels, -1)).mean() < 3


def test_a_list_of_other_files_under_a_videos_name_is_not_followed():
    write_video("private.mp4", [np.zeros((32, 32, 3), np.uint8)])
    Path("clip.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    with pytest.raises(ValueError, match="cannot be read as a video"):
        list(read_frames(Path("clip.mp4")))
