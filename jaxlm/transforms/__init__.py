"""Functions from a model to another that shares its weights."""
