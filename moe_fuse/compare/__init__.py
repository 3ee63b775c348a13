"""Compares a fused model with its original: the answers (`diff`) and the speed (`bench`). See docs/diff.md."""
