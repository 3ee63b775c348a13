"""The pretrained Granite MoE, against its exports and PyTorch."""
