import struct
from pathlib import Path

import av
import numpy as np
import pytest

from lightning_tricks import load
from lightning_tricks.inference.video import read_frames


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
