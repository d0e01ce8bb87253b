"""`jaxlm.load`."""

import os
from collections.abc import Sequence
from typing import Any

from jaxlm import config, importers, sharding, tokenizers
from jaxlm.byte_model import ByteModel
from jaxlm.language_model import LanguageModel
from jaxlm.layers import quantising
from jaxlm.models.llaminate import ByteGroupModel


def load(
  source: str | os.PathLike[str],
  n_heads: int | None = None,
  *,
  tokenizer: tokenizers.Source | None = None,
  dtype: Any = 'float32',
  quantize: str | None = None,
  mesh: sharding.MeshLike = None,
  imports: Sequence[str] = (),
  bindings: Sequence[str] = (),
) -> Any:
  """Loads a run folder, another framework's checkpoint or a Hugging Face id.

  It gives a LanguageModel, or for a Llaminate a ByteModel.

  Args:
    source: docs/pretrained.md lists the formats. `RUN/lowest_loss` is a run's
      kept checkpoint.
    n_heads: For a format that does not store it.
    tokenizer: In place of the source's own.
    dtype: Of matrix products: 'float32', 'bfloat16' or 'auto'.
    quantize: 'int8' holds the large matrices in 8 bits.
    mesh: Sizes such as 'data=2,model=4'; by default, one device.
    imports: Modules outside jaxlm that a run's config may import.
    bindings: Changes to the model that keep its weights, in gin's syntax, such
      as 'LSHSelfAttention.n_hashes=8'.
  """
  quantising.checked(quantize)
  imports, bindings = (
    [x] if isinstance(x, str) else x for x in (imports, bindings)
  )
  with config.isolated():
    found = importers.find(source, n_heads, tokenizer)
    model_fn = found.parse(imports, bindings)
    model_fn = config.under(config.active(), model_fn)
    if not found.pretrained and isinstance(
      model_fn(mode='eval'), ByteGroupModel
    ):
      lm = ByteModel(model_fn, found.read(), dtype, mesh, quantize)
    else:
      lm = LanguageModel(
        model_fn,
        found.read(),
        found.tokenizer,
        dtype,
        mesh,
        found.end_tokens,
        found.control_codes,
        quantize,
      )
    config.require_used(bindings)
  return lm
