"""Runs a block on concrete shapes and routing, with formulas in place of its floating-point data."""
