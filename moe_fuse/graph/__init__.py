"""Walks, names and tidies ONNX graphs in place. It knows no operator of ours and touches no file."""
