import itertools

import onnx
import pytest

from moe_fuse.files import open_model


@pytest.fixture
def opened(tmp_path):
    """Saves a model, with its weights in a data file, and opens it."""
    numbers = itertools.count()

    def save_and_open(model):
        path = tmp_path / f"model{next(numbers)}.onnx"
        model = onnx.ModelProto.FromString(model.SerializeToString())
        onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
        return open_model(path)

    return save_and_open
