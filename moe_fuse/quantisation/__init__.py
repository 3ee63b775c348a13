"""The narrow formats that weights are stored in, and how values are rounded to them."""
