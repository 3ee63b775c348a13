"""The whole pretrained Granite MoE: logits, speed, perplexity and generation. See docs/whole-model.md."""
