"""A trained model with no tokenizer, which reads and writes text itself."""

import functools
import itertools
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from jaxlm import config, sharding
from jaxlm import layers as tl
from jaxlm.checkpoints import Saved
from jaxlm.core import binding, tree
from jaxlm.data import byte_groups
from jaxlm.decoding import Sampling, checks
from jaxlm.decoding.group_generation import GroupGenerator
from jaxlm.decoding.lengths import Lengths
from jaxlm.decoding.requests import until_stop
from jaxlm.inference.sealed import Sealed
from jaxlm.kernels import hardware
from jaxlm.transforms import quantization


class ByteModel(Sealed):
  """What `jaxlm.load` gives for a Llaminate. It only generates.

  Its arguments are LanguageModel's; a token is a position of some characters.
  """

  takes_text, takes_source = True, False
  end_tokens: Sequence[int] = ()

  def __init__(
    self,
    model_fn: Callable[..., Any],
    weights: tl.Layer | Saved,
    dtype: Any = 'float32',
    mesh: sharding.MeshLike = None,
    quantize: str | None = None,
    *,
    max_len: int | None = None,
    trained_length: int | None = None,
  ) -> None:
    self.quantize = quantization.checked(quantize)
    self.dtype, self._config = hardware.compute_dtype(dtype), config.frozen()
    self._model_fn = config.under(self._config, model_fn)
    self._eval = self._model_fn(mode='eval')
    decoder = self._model_fn(mode='predict')
    if isinstance(weights, tl.Layer) and trained_length is None:
      trained_length = tree.trained_length(weights)
    self._lengths = Lengths.of(decoder, max_len, trained_length)
    self.max_len = self._lengths.max_len
    saved = (
      weights if isinstance(weights, Saved) else binding.values_of(weights)
    )
    mesh = None if mesh is None else sharding.make_mesh(mesh)
    with config.using(self._config):
      binding.load(self._eval, saved, 'the checkpoint', mesh=mesh)
      if quantize:
        quantization.quantize(self._eval)
    self._is_sealed = True

  def model(self, mode: str = 'eval') -> Any:
    """New layers with these weights."""
    if self.quantize:
      quantization.require_untrained(mode)
    model = self._model_fn(mode=mode)
    with config.using(self._config):
      binding.load(model, self._eval)
    return model

  def generate(
    self,
    prompts: Sequence[str],
    max_new_tokens: int | Sequence[int] = 100,
    *arguments: Any,
    on_result: Callable[[int, str], object] = lambda index, result: None,
    **options: Any,
  ) -> list[str]:
    """Continues each prompt in turn, with the arguments of `stream`."""
    prompts, results = checks.listed(prompts), []
    limits = checks.limits(max_new_tokens, len(prompts))
    for i, prompt in enumerate(prompts):
      with checks.blaming(i, len(prompts)):
        self._check(prompt, options.get('truncate', False))
    for i, repeat in enumerate(checks.repeats(map(str, prompts))):
      pieces = self.stream(
        prompts[i], limits[i], *arguments, repeat=repeat, **options
      )
      results.append(''.join(pieces))
      on_result(i, results[i])
    return results

  def stream(
    self,
    prompt: str,
    max_new_tokens: int | None = 100,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    stop: Collection[str] | str | None = None,
    ban: Collection[int] = (),
    *,
    seed: int = 0,
    logprobs: None = None,
    repeat: int = 0,
    truncate: bool = False,
  ) -> Iterator[str]:
    """Yields the continuation. Another `repeat` gives another sample."""
    settings = Sampling(repetition_penalty, temperature, top_k, top_p)
    settings.checked()
    if (
      settings != Sampling(temperature=temperature)
      or ban
      or logprobs is not None
    ):
      raise ValueError(
        'A model with no vocabulary takes no top_k, top_p, repetition_penalty, '
        'ban or logprobs.'
      )
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(each, str) and each for each in stops):
      raise ValueError('A stop is text here, and not empty.')
    self._check(prompt, truncate)
    [limit] = checks.limits(max_new_tokens, 1)
    rng = np.random.default_rng([seed, repeat, zlib.crc32(prompt.encode())])
    held, pieces = '', self._generator(prompt, temperature, rng)
    for piece in itertools.islice(
      config.iterating(self._config, pieces), limit
    ):
      sure, held, has_stopped = until_stop(held + piece, stops)
      yield sure
      if has_stopped:
        return
    yield held

  def _check(self, prompt: Any, truncate: bool) -> None:
    if not isinstance(prompt, str):
      raise ValueError('A prompt is text here, and not ids.')
    n_bytes = len(byte_groups.to_bytes(checks.as_text(prompt)))
    if not truncate:
      self._lengths.require_prompt(
        n_bytes // self._eval.group_size,
        'Shorten it, or pass truncate=True (--truncate) to keep its end. A '
        f'token is {self._eval.group_size} bytes of UTF-32 here.',
      )

  @functools.cached_property
  def _generator(self) -> GroupGenerator:
    return GroupGenerator(
      self.model('predict'), self._lengths.window, self.dtype
    )
