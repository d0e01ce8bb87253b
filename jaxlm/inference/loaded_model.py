"""A model with its weights: loading and replacing them, in every mode."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxlm import (
  checkpoints,
  config,
  importers,
  sharding,
  tokenizers,
  verification,
)
from jaxlm import layers as tl
from jaxlm.checkpoints import Saved, location, runs
from jaxlm.core import binding, passes, placement, tree
from jaxlm.decoding import (
  Generator,
  checks,
  session,
)
from jaxlm.decoding.lengths import Lengths
from jaxlm.decoding.scoring import Scorer
from jaxlm.importers import source as stored
from jaxlm.inference.sealed import Sealed
from jaxlm.kernels import hardware
from jaxlm.shapes import one_token
from jaxlm.transforms import quantization
from jaxlm.verification.running import REFUSALS, predict_mode

ModelFn = Callable[..., tl.Layer]


class LoadedModel(Sealed):
  """The half of LanguageModel that holds weights. It has its arguments."""

  _settable = ('end_tokens',)

  def __init__(
    self,
    model_fn: ModelFn,
    weights: tl.Layer | Saved | str | os.PathLike[str],
    tokenizer: tokenizers.Source | None = None,
    dtype: Any = 'float32',
    mesh: sharding.MeshLike = None,
    end_tokens: Sequence[int] | None = None,
    control_codes: Sequence[int] = (),
    quantize: str | None = None,
    *,
    max_len: int | None = None,
    trained_length: int | None = None,
    hf_config: Mapping[str, Any] | None = None,
  ) -> None:
    self.hf_config = dict(hf_config or {})
    self.quantize = quantization.checked(quantize)
    self.tokenizer = None if tokenizer is None else tokenizers.load(tokenizer)
    if end_tokens is None:
      end = self.tokenizer.end_token if self.tokenizer else None
      end_tokens = [] if end is None else [end]
    self.end_tokens = list(end_tokens)
    self.control_codes, self._control_ids = (
      list(control_codes),
      set(control_codes),
    )
    if own := self.tokenizer:
      named = (int(own.encode(name)[0]) for name in own.control_codes)
      self.control_codes += [i for i in named if i not in control_codes]
      self._control_ids = {
        *self.control_codes,
        *own.encode('').tolist(),
      }  # And <s>.
    self.dtype, self._config = hardware.compute_dtype(dtype), config.frozen()
    self._model_fn = config.under(self._config, model_fn)
    self._eval = self._model_fn(mode='eval')
    checks.require_shift(self._eval)
    if isinstance(weights, str | os.PathLike) and trained_length is None:
      found = runs.find(location(weights))
      trained_length = stored.trained_length(found[0]) if found else None
    with config.using(self._config):
      self._load(weights, None if mesh is None else sharding.make_mesh(mesh))
    if trained_length is None and not isinstance(weights, Saved):
      trained_length = tree.trained_length(self._eval)
    limited = predict_mode(self._model_fn) or self._eval
    self._lengths = Lengths.of(limited, max_len, trained_length)
    self.max_len = self._lengths.max_len
    self._reads_whole = session.reads_whole(limited)
    self._mesh = sharding.mesh_of(self._eval.weights)
    self._n_outputs = jax.tree.leaves(self._eval.traced_outputs)[0].shape[-1]
    self.takes_text = self.tokenizer is not None
    self.takes_source = self._eval.n_in > 1
    self.has_start_token = checks.has_start_token(self._eval)
    self._is_sealed = True

  def _load(self, weights: Any, mesh: jax.sharding.Mesh | None) -> None:
    origin = 'the checkpoint'
    if isinstance(weights, tl.Layer):
      saved = binding.values_of(weights)
    elif isinstance(weights, Saved):
      saved = weights
    elif (run := runs.find(location(weights))) and run[0].has_adapter():
      saved, origin = importers.find(weights).read(), weights
    else:
      saved, origin = checkpoints.read(weights), weights
    # Every step would otherwise round the matrices again.
    self._held_as = self.dtype if self.dtype == jnp.bfloat16 else None
    source = weights if isinstance(weights, tl.Layer) else saved
    places = mesh if source is saved else None
    binding.load(self._eval, source, origin, mesh=places, dtype=self._held_as)
    if self.quantize:
      self._float_places = placement.committed(tl.named(self._eval))
      quantization.quantize(self._eval)
    if mesh is not None:
      tl.place(self._eval, mesh)

  def model(self, mode: str = 'eval') -> tl.Layer:
    """New layers with these weights. Output t predicts token t, as in Trax."""
    model = self._model_fn(mode=mode)
    signature = one_token(model.n_in) if mode == 'predict' else None
    dtype = None if mode == 'train' else self._held_as
    if self.quantize:
      quantization.require_untrained(mode)
    with config.using(self._config):
      binding.load(model, self._eval, input_signature=signature, dtype=dtype)
    return model

  def bindings(self) -> contextlib.AbstractContextManager[None]:
    """Puts the gin bindings that it was made under in force, in a `with`."""
    return config.using(self._config)

  def set_weights(self, weights: tl.Layer | Mapping[str, Any]) -> None:
    """Replaces the weights. No program of the model compiles again.

    They take the dtype, the quantization and the devices of the old ones, and
    hold for calls that begin afterwards. Open streams and engines, and layers
    from `model`, keep their own. No other thread may use the model meanwhile.

    Args:
      weights: The same model in any mode, such as one that is being trained, or
        a dictionary of every weight as `tl.named` gives it.
    """
    if not isinstance(weights, tl.Layer | Mapping):
      raise TypeError(
        'set_weights takes a layer or a dictionary of named weights, not '
        f'{type(weights).__name__}.'
      )
    has_decoded = (  # Then its state is a position, and not part of the model.
      isinstance(weights, tl.Layer)
      and 'predict' in tree.modes(weights)
      and tree.state_advances(weights)
    )
    model = self._eval
    places = placement.committed((tl.named(model), model.state))
    with config.using(self._config), passes.scratch() as trial:
      binding.bind(model, weights, 'the new weights', has_decoded)
      if self.quantize and not tree.is_quantized(model):
        floats = placement.commit(tl.named(model), self._float_places)
        tree.assign(model, 'weights', floats)
        quantization.quantize(model)
      named, model.state = placement.commit(
        (tl.named(model), model.state), places
      )
      tree.assign(model, 'weights', named)
      if '_decoder' in vars(self):
        binding.bind(self._decoder, self._eval, dtype=self._held_as)
    trial.commit()

  @functools.cached_property
  def _decoder(self) -> tl.Layer:
    model = self._model_fn(mode='predict')
    with config.using(self._config):
      binding.load(
        model,
        self._eval,
        input_signature=one_token(model.n_in),
        dtype=self._held_as,
        same_function=True,
      )
      verification.require_decodes(self._eval, model)
    return model

  @functools.cached_property
  def generator(self) -> Generator:
    """Makes engines and their requests, for a client such as a server."""
    return Generator(
      self._decoder,
      self.tokenizer,
      self.dtype,
      self._control_ids,
      self._lengths,
      self.end_tokens,
      self._n_outputs,
    )

  @functools.cached_property
  def _scorer(self) -> Scorer:
    @functools.cache
    def decoder() -> tl.Layer | None:
      with contextlib.suppress(*REFUSALS):
        return None if self._reads_whole else self._decoder
      return None

    window = self._lengths.window
    return Scorer(self._eval, decoder, window, self.dtype, self._control_ids)
