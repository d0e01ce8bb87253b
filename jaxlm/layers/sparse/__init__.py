"""The sparse layers of Scaling Transformers (Jaszczur et al., 2021)."""
