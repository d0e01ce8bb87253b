"""Ready-made training inputs for each kind of corpus, and preparing tokens."""
