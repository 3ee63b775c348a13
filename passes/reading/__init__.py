"""Turns the terms of a traced block into the nodes that are to replace it."""
