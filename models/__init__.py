"""The demo model, export recipes and example models."""
