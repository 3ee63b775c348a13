import pytest

from tests.files.samples import sample, save_external


@pytest.fixture
def source(tmp_path):
    """The sample model with one data file, alone in a folder."""
    return save_external(sample(), tmp_path / "source" / "model.onnx")


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "new.onnx"
