"""Gin: registering, parsing, checking and replaying configurations."""

from jaxlm.config.parsing import (
  SHIPPED,
  bound_arguments,
  bound_model,
  is_bound,
  overlaid_model,
  parse,
  replay,
  require_macros,
  require_used,
  snapshot,
  unused_bindings,
)
from jaxlm.config.registry import (
  configurable,
  tokenizer_vocab_size,
  with_vocab_size,
)
from jaxlm.config.syntax import (
  MODEL,
  Reference,
  as_text,
  bindings,
  imported,
  model_reference,
  settings,
)
from jaxlm.config.tables import (
  Tables,
  active,
  frozen,
  isolated,
  iterating,
  under,
  using,
)
