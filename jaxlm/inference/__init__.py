"""Loaded models, ready to score and generate: what `jaxlm.load` gives."""
