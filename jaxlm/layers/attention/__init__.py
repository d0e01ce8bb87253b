"""Attention layers, the patterns of keys that they see, and the KV cache."""
