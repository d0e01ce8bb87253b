"""What a training run keeps on disk: checkpoints, logs and its manifest."""
