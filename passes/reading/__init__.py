"""Turns the traces of a block into its description."""
