"""The engine on a Loop's own weights, with each token's log-probability."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp

from jaxlm import decoding, shapes, verification
from jaxlm import layers as tl
from jaxlm.core import binding, passes, tree
from jaxlm.decoding.lengths import Lengths
from jaxlm.tokenizers import ChatPrompt, Tokenizer

if TYPE_CHECKING:
  from jaxlm.training.loop import Loop


class Sample(NamedTuple):
  """One completion. Its ids have any token that ended it, and its text not."""

  text: str
  ids: list[int]
  log_probs: list[float]
  finished: bool  # Or else it was cut off.


class Sampler:
  """Completes prompts with the weights that a Loop has at that moment.

  Args:
    model_fn: Builds the Loop's model, given `mode`.
    tokenizer: The model's.
    max_new_tokens: At which a completion is cut off.
    temperature: Of the samples and of their log-probabilities.
    stop: Ids and strings, besides the tokenizer's end token and a prompt's own.
  """

  def __init__(
    self,
    model_fn: Callable[..., tl.Layer],
    tokenizer: Tokenizer,
    max_new_tokens: int,
    temperature: float,
    stop: Collection[int | str],
  ) -> None:
    if not 0 < temperature < math.inf:
      raise ValueError(f'temperature must be above 0, not {temperature}.')
    self._model = model_fn(mode='predict')
    if self._model.n_in > 1:
      raise ValueError('Rollouts need a decoder, and this model has a source.')
    # As a layer, it is in the log-probabilities that the engine reports.
    self._tempered = tl.Fn(
      'Temperature', lambda x: x.astype(jnp.float32) / temperature
    )
    self._tempered.pointwise = True
    self._tokenizer, self._n_tokens = tokenizer, max_new_tokens
    own = [stop] if isinstance(stop, int | str) else stop
    self.stop = {x for x in (*own, tokenizer.end_token) if x is not None}
    self._loop: Loop | None = None

  def require_room(self, length: int) -> None:
    """Raises unless the model reads rows of so many tokens whole."""
    if length > (window := Lengths.of(self._model).window):
      raise ValueError(
        f'The longest prompt and max_new_tokens make {length} tokens, and the '
        f'model reads {window}. Lower max_new_tokens, or leave out long '
        'prompts with max_prompt_tokens.'
      )

  def follow(self, loop: 'Loop') -> None:
    """Takes the weights from this Loop, from now on."""
    if loop is self._loop:
      return
    self._loop, dtype = loop, loop.compute_dtype
    # Every token would otherwise round the matrices again.
    held_as = dtype if dtype == jnp.bfloat16 else None
    binding.load(
      self._model,
      loop.model,
      input_signature=shapes.one_token(),
      dtype=held_as,
      as_held=not held_as,
    )
    verification.require_decodes(loop.model, self._model)
    whole = tl.Serial(self._model, self._tempered)
    self._generator = decoding.Generator(whole, self._tokenizer, dtype)
    binding.unbind(self._model, loop.model)

  def __call__(self, prompts: Sequence[str], seed: int | None) -> list[Sample]:
    """A completion of each prompt; the greedy one if there is no seed."""
    if (loop := self._loop) is None:
      raise ValueError('Rollouts sample from a Loop. Give them to its task.')
    # What is read in a scratch pass needs no copy before the next step.
    with passes.scratch() as trial:
      binding.bind(self._model, loop.model)
      tl.place(self._model, loop.mesh)
    trial.commit(tree.unique(self._model))
    try:
      return self._complete(prompts, seed)
    finally:
      binding.unbind(self._model, loop.model)

  def _complete(self, prompts: Sequence[str], seed: int | None) -> list[Sample]:
    chats = (x for x in prompts if isinstance(x, ChatPrompt))
    stop = self.stop.union(*(x.stops for x in chats))
    settings = decoding.Sampling(temperature=float(seed is not None))
    # With a row for each, timing cannot change what runs beside a request.
    engine = self._generator.engine(len(prompts), latency=60, n_top=0)
    requests = list(
      self._generator.requests(
        prompts, [self._n_tokens] * len(prompts), settings, stop, (), seed or 0
      )
    )
    for request in requests:
      request.lists_stop = True
      engine.submit(request)
    texts, tokens = [''] * len(prompts), [list[Any]() for _ in prompts]
    while not engine.is_idle:
      for request, new in engine.step():
        texts[request.index] += new.output
        tokens[request.index] += new.tokens
    return [
      Sample(
        text, [x.id for x in own], [x.log_prob for x in own], r.has_stopped
      )
      for text, own, r in zip(texts, tokens, requests, strict=True)
    ]
