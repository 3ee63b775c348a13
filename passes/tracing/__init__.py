"""Runs nodes on symbols in place of numbers, so that what comes out holds at every size and routing."""
