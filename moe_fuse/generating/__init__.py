"""Generates text from an exported folder, on onnxruntime and NumPy alone."""
