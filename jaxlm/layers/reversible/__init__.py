"""Layers whose inputs can be recomputed from their outputs."""
