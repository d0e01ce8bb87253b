"""`jaxlm.load`: from any checkpoint to a model that is ready to use."""

import os
from collections.abc import Sequence
from typing import Any

from jax.typing import DTypeLike

from jaxlm import config, importers, sharding, tokenizers
from jaxlm.inference.byte_model import ByteModel
from jaxlm.inference.language_model import LanguageModel
from jaxlm.models.llaminate import ByteGroupModel
from jaxlm.transforms import quantization


def load(
  source: str | os.PathLike[str],
  n_heads: int | None = None,
  *,
  tokenizer: tokenizers.Source | None = None,
  dtype: DTypeLike = 'float32',
  quantize: str | None = None,
  mesh: sharding.MeshLike = None,
  max_len: int | None = None,
  imports: Sequence[str] = (),
  bindings: Sequence[str] = (),
  base: str | os.PathLike[str] | None = None,
) -> LanguageModel | ByteModel:
  """Loads a run folder, another framework's checkpoint or a Hugging Face id.

  It gives a LanguageModel, or for a Llaminate a ByteModel. Any thread may call
  it, and the caller's gin config is neither read nor changed.

  Args:
    source: docs/pretrained.md lists the formats. `RUN/lowest_loss` is a run's
      kept checkpoint.
    n_heads: For a format that does not store it.
    tokenizer: In place of the source's own.
    dtype: Of matrix products: 'float32', 'tensorfloat32', 'bfloat16' or 'auto'.
      With bfloat16, the matrices are also held in it.
    quantize: 'int8' holds the large matrices in 8 bits.
    mesh: Sizes such as 'data=2,model=4'; by default, one device.
    max_len: How many positions the model reads. By default, as many as it was
      trained on, if that is known, and else all that its layers can.
    imports: Modules outside jaxlm that a run's config may import.
    bindings: Changes to the model that keep its weights, in gin's syntax, such
      as 'LSHSelfAttention.n_hashes=8'.
    base: For an adapter, which is merged, in place of the base that it names.
  """
  quantization.checked(quantize)
  imports, bindings = (
    [x] if isinstance(x, str) else x for x in (imports, bindings)
  )
  with config.isolated():
    found = importers.find(source, n_heads, tokenizer, base)
    model_fn = found.parse(imports, bindings)
    options: dict[str, Any] = {
      'dtype': dtype,
      'mesh': mesh,
      'quantize': quantize,
      'max_len': max_len,
      'trained_length': found.length_limit(bindings),
    }
    saved = found.weights(imports) if bindings else found.read()
    lm: LanguageModel | ByteModel
    if found.pretrained or not isinstance(model_fn('eval'), ByteGroupModel):
      lm = LanguageModel(
        model_fn,
        saved,
        found.tokenizer,
        end_tokens=found.end_tokens,
        control_codes=found.control_codes,
        hf_config=found.hf_config,
        **options,
      )
    elif tokenizer is None:
      lm = ByteModel(model_fn, saved, **options)
    else:
      raise ValueError('This model reads text itself, so give no tokenizer.')
    # Only now, since a layer may read a binding when it is first traced.
    config.require_used(bindings)
  return lm
