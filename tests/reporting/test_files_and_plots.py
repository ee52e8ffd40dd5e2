import csv
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lightning_tricks.reporting.plots import plot_confusion_matrix
from lightning_tricks.reporting.publish import save_figure
from lightning_tricks.storage.files import claim_folder, replacing, write_csv


def test_simultaneous_claims_get_different_folders(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(lambda _: claim_folder(tmp_path, "version_"), range(40)))
    assert len(set(folders)) == 40


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")

    def write():
        with replacing(path) as temporary:
            temporary.write_text("half")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    write_csv(tmp_path / "a.csv", [["=1+1", "@x", "-1+2", "-1", "-2.5e-05", "a,b"]])
    with (tmp_path / "a.csv").open() as file:
        assert next(csv.reader(file)) == ["'=1+1", "'@x", "'-1+2", "-1", "-2.5e-05", "a,b"]


def test_text_stays_text_in_a_plot(tmp_path):
    save_figure(plot_confusion_matrix(np.eye(2, dtype=int), [r"$\nope$", "b"]), tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
