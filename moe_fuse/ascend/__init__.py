"""Takes a fused model to Huawei's Ascend NPUs, as described in docs/ascend.md."""
