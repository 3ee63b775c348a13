"""Runs a lowered model without an NPU: our kernels on the emulator, the standard nodes on onnxruntime."""
