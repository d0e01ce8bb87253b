"""Tests that a model is causal, isolates documents and decodes as it evaluates.

`automatic` runs them small, before training and decoding; `jaxlm.testing` runs
them thoroughly.
"""

from jaxlm.verification.automatic import (
  require_additive,
  require_consistent_steps,
  require_decodes,
  require_language_model,
  require_trainable,
)
