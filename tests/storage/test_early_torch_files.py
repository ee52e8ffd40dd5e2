import os
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_tricks.storage.torch_files import read_torch_file

OLD = Path("old.pth")


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def save(content):
    torch.save(content, OLD, _use_new_zipfile_serialization=False)


def assert_refused():
    with pytest.raises(ValueError, match="not a checkpoint"):
        read_torch_file(OLD)


def test_every_kind_of_tensor_comes_back():
    grid = torch.randn(4, 6)
    types = torch.float64, torch.half, torch.bfloat16, torch.int64, torch.int8, torch.bool
    content = {
        "network": nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)).state_dict(),
        "views": [grid, grid.T, grid[1:, 2::2], torch.empty(0, 3)],
        "types": [(9 * grid).to(dtype) for dtype in types],
        "parameter": nn.Parameter(grid[0]),
        "step": 7,
    }
    save(content)
    torch.testing.assert_close(read_torch_file(OLD)[0], content, rtol=0, atol=0)


def test_code_in_it_is_not_run():
    save({"weight": torch.ones(2), "other": MakesFolder()})
    assert_refused()
    assert not Path("made").exists()


def test_a_file_that_is_cut_anywhere_is_refused():
    save({"weight": torch.ones(2)})
    whole = OLD.read_bytes()
    for length in range(len(whole)):
        OLD.write_bytes(whole[:length])
        assert_refused()


def test_sizes_beyond_the_file_are_not_believed():
    save({"weight": torch.ones(77_777)})
    count, huge = (pickle.BININT + n.to_bytes(4, "little") for n in (77_777, 2**31 - 1))
    OLD.write_bytes(OLD.read_bytes().replace(count, huge))
    assert_refused()
    OLD.write_bytes(pickle.NONE + pickle.LONG_BINPUT + b"\xff" * 4 + pickle.STOP)
    assert_refused()
