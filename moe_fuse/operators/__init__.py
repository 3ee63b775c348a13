"""The operators of the `moe_fuse` domain, as specified in docs/operators.md."""
