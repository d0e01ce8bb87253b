"""Training steps: on the whole model, or on one layer at a time."""
