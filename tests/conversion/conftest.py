import onnx
import pytest

import moe_fuse


@pytest.fixture
def convert(tmp_path):
    """Converts a model in memory or a file. Returns the report and the new model, or None."""

    def run(model, **options):
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, tmp_path / "fused.onnx")
            model = tmp_path / "fused.onnx"
        report = moe_fuse.convert(model, tmp_path / "converted.onnx", **options)
        return report, report["output"] and onnx.load(report["output"])

    return run
