"""Finds, reads and rewrites MoE blocks. No file access, no printing."""
