"""From a Hugging Face checkpoint to a fused ONNX folder. Needs the `export` extra."""
