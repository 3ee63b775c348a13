"""Fuses the Mixture-of-Experts blocks of ONNX models."""
