"""What ATC and the NPU host need: the preflight, the output folder, its scripts and its self-test."""
