"""Copied into the output folder, to run on the NPU host with Python 3.8 and without moe-fuse."""
