"""Trax's data pipelines: steps that tokenize, shuffle, filter and batch."""
