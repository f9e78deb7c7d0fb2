"""The restricted reader returns what PyTorch saved, and builds nothing but arrays."""

import random
from collections import OrderedDict

import numpy as np
import pytest
import torch

from tulkur import TulkurError
from tulkur.checkpoints.converters.torch_checkpoint import read_torch_checkpoint

pytestmark = pytest.mark.parametrize("is_zip", [False, True])


def save_checkpoint(content, directory, is_zip):
    path = directory / "pytorch_model.bin"
    torch.save(content, path, _use_new_zipfile_serialization=is_zip)
    return path


def build_state_dict():
    matrix = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
    state_dict = torch.nn.Linear(2, 3).state_dict()  # an OrderedDict with `_metadata`
    assert isinstance(state_dict, OrderedDict)
    state_dict.update(
        matrix=matrix,
        tied=matrix,
        transposed=matrix.T,
        sliced=matrix[2:5, 1:3],
        parameter=torch.nn.Parameter(matrix + 1),
        half=matrix.half(),
        bfloat16=matrix.bfloat16(),
        double=matrix.double(),
        position_ids=torch.arange(5).expand(1, -1),
        scalar=torch.tensor(3.0),
        empty=torch.zeros(0, 3),
    )
    return state_dict


def test_tensors_equal_those_that_were_saved(tmp_path, is_zip):
    state_dict = build_state_dict()
    arrays = read_torch_checkpoint(save_checkpoint(state_dict, tmp_path, is_zip))
    assert arrays.keys() == state_dict.keys()
    for name, tensor in state_dict.items():
        assert np.array_equal(arrays[name], tensor.detach().double().numpy()), name


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_function_in_the_pickle_is_not_called(tmp_path, is_zip):
    path = save_checkpoint({"weight": FileCreator(tmp_path / "created")}, tmp_path, is_zip)
    with pytest.raises(TulkurError, match="open, which is not run"):
        read_torch_checkpoint(path)
    assert not (tmp_path / "created").exists()


def test_a_view_beyond_its_storage_is_refused(tmp_path, is_zip, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "storage_offset", lambda _: 1)
    path = save_checkpoint({"weight": torch.zeros(4)}, tmp_path, is_zip)
    with pytest.raises(TulkurError, match="tensor weight does not fit"):
        read_torch_checkpoint(path)


def test_a_damaged_file_raises_only_tulkur_errors(tmp_path, is_zip):
    path = save_checkpoint(build_state_dict(), tmp_path, is_zip)
    content = path.read_bytes()
    for length in range(0, len(content), 97):
        path.write_bytes(content[:length])
        with pytest.raises(TulkurError, match="damaged or cut short"):
            read_torch_checkpoint(path)
    generator = random.Random(0)
    error_count = 0
    for _ in range(300):
        damaged = bytearray(content)
        damaged[generator.randrange(len(damaged))] = generator.randrange(256)
        path.write_bytes(damaged)
        try:
            read_torch_checkpoint(path)
        except TulkurError:
            error_count += 1
    assert error_count > 50
