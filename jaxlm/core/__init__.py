"""The layer protocol. `jaxlm.layers` has its public names."""
