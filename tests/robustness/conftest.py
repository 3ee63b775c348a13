import onnx
import pytest

from tests.corpus import EXPORTS
from tests.files.samples import save_external


@pytest.fixture
def source(tmp_path):
    """A two-block Mixtral with one data file, alone in a folder."""
    return save_external(onnx.load(EXPORTS["mixtral_gather_dynamo"].path), tmp_path / "source" / "model.onnx")
