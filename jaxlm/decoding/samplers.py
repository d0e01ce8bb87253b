"""Trax's samplers. They leave the model as they found it."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxlm import layers as tl
from jaxlm import verification
from jaxlm.core import cache, tree
from jaxlm.decoding import beams, checks, session
from jaxlm.decoding.engine import Decoder, Engine
from jaxlm.decoding.lengths import Lengths
from jaxlm.decoding.requests import Request
from jaxlm.decoding.sampling import NEXT_KEY, Sampling, choose

_ENDLESS = 2**31 - 1
_MAX_SIZE = 2**16  # Of a batch, and of the padding in eval mode.
_choose = jax.jit(choose)


def autoregressive_sample_stream(
  model: tl.Layer,
  inputs: Any = None,
  batch_size: int = 1,
  temperature: float = 1.0,
  start_id: int = 0,
  accelerate: bool = True,
  eval_mode: bool = False,
  eval_min_length: int = 1,
  prefix: Any = None,
) -> Iterator[np.ndarray]:
  """Yields a [batch] array of tokens at a time; past max_len it raises.

  The randomness comes from NumPy's global generator.

  Args:
    model: In predict mode, with its weights.
    inputs: [batch, length]: the prompt, or a two-input model's source.
    batch_size: The number of rows.
    temperature: 0 is greedy.
    start_id: The token that is fed first.
    accelerate: Has no effect: decoding is always compiled.
    eval_mode: Whether `model` is in eval mode, to be rerun for each token.
    eval_min_length: The least length that eval mode pads to.
    prefix: [batch, length] tokens that are forced as the first outputs.
  """
  prompt, source = _start(model, inputs, batch_size, start_id, eval_mode)
  forced = _forced(prefix, batch_size)
  whole = _fitting(model, np.hstack([prompt, forced]))
  yield from forced.T
  for block in _blocks(
    model, whole, source, temperature, eval_mode, eval_min_length, latency=0.03
  ):
    yield from block.T


def autoregressive_sample(
  model: tl.Layer,
  inputs: Any = None,
  batch_size: int = 1,
  temperature: float = 1.0,
  start_id: int = 0,
  eos_id: int = 1,
  max_length: int = 100,
  accelerate: bool = True,
  eval_mode: bool = False,
  eval_min_length: int = 1,
  prefix: Any = None,
) -> np.ndarray:
  """Returns [batch, at most max_length] new tokens, end tokens included.

  It stops once every row has had `eos_id`; a row that has one keeps sampling.
  A `prefix` counts towards `max_length`, and ends no row. The other arguments
  are those of `autoregressive_sample_stream`.
  """
  prompt, source = _start(model, inputs, batch_size, start_id, eval_mode)
  forced = _forced(prefix, batch_size)[:, :max_length]
  whole = _fitting(model, np.hstack([prompt, forced]))
  new, count = forced[:, :0], min(max_length - forced.shape[1], _ENDLESS)
  blocks = _blocks(
    model,
    whole,
    source,
    temperature,
    eval_mode,
    eval_min_length,
    count,
    [int(eos_id)],
  )
  while new.shape[1] < count and not (new == eos_id).any(1).all():
    new = np.hstack([new, next(blocks)])
  # An accelerator may have taken a few more steps before it looked.
  have_ended = np.logical_or.accumulate(new == eos_id, 1).all(0)
  return np.hstack([forced, new[:, : (~have_ended).sum() + 1]])


def beam_search(
  model: tl.Layer,
  inputs: Any = None,
  batch_size: int = 1,
  n_beams: int = 2,
  start_id: Any = 0,
  eos_id: int = 1,
  max_length: int = 100,
  length_penalty: float = 1.0,
  accelerate: bool = True,
) -> list[tuple[np.ndarray, np.ndarray]]:
  """Gives ([batch, length] new tokens, [batch] log-probabilities), best first.

  Zeros follow a row's `eos_id`. Beams rank by log-probability over length **
  `length_penalty`. The other arguments are those of `autoregressive_sample`.
  """
  prompt, source = _start(model, inputs, batch_size, start_id, eval_mode=False)
  if batch_size > 1 and tree.state_advances(model):
    raise ValueError(
      "Beam search cannot tell the rows apart in a layer's own `state`, so "
      'this model needs batch_size=1.'
    )
  n_beams, max_length = beams.checked(n_beams, max_length, length_penalty)
  length = _fitting(model, prompt).shape[1] + max_length
  batch = session.Session(model, list(prompt), source, length=length)
  left, limit = cache.positions_left(batch.state) or (_ENDLESS - 1, None)
  rows = beams.search(
    batch,
    n_beams,
    max_length,
    np.full(batch_size, left + 1),
    limit,
    [eos_id] if 0 <= eos_id < batch.vocab_size else [],
    length_penalty=length_penalty,
  )
  ranks = (zip(*rank, strict=True) for rank in zip(*rows, strict=False))
  return [
    (
      session.pad(tokens, max(map(len, tokens)))[0],
      np.array(log_probs, np.float32),
    )
    for tokens, log_probs in ranks
  ]


def _rows(ids: Any, batch_size: int, name: str) -> np.ndarray:
  if np.ndim(ids) != 2 or len(ids) != batch_size:
    raise ValueError(
      f'{name} must be [batch_size={batch_size}, length], not {np.shape(ids)}.'
    )
  return session.as_ids(ids, name)


def _forced(prefix: Any, batch_size: int) -> np.ndarray:
  nothing = np.zeros((batch_size, 0), np.int32)
  return nothing if prefix is None else _rows(prefix, batch_size, 'prefix')


def _fitting(model: tl.Layer, prompt: np.ndarray) -> np.ndarray:
  """Refuses rows, each with its start token, that are longer than max_len."""
  remedy = 'Shorten it, or use jaxlm.LanguageModel with truncate=True.'
  Lengths.of(model).require_prompt(prompt.shape[1] - 1, remedy)
  return prompt


def _start(
  model: tl.Layer, inputs: Any, batch_size: int, start_id: Any, eval_mode: bool
) -> tuple[np.ndarray, np.ndarray | None]:
  """The first tokens to feed, and a two-input model's source."""
  checks.as_count('batch_size', batch_size, 1, _MAX_SIZE)
  modes = tree.modes(model)
  if modes and eval_mode == ('predict' in modes):
    raise ValueError(
      "Sample from a model built with mode='predict', or from one built with "
      "mode='eval' by passing eval_mode=True."
    )
  inputs = None if inputs is None else _rows(inputs, batch_size, 'inputs')
  prompt, source = np.full((batch_size, 1), start_id, np.int32), None
  if model.n_in > 1:
    if inputs is None:
      raise ValueError('A two-input model needs its source as `inputs`.')
    source = session.pad_sources(model, list(inputs))
  elif inputs is not None:
    prompt = np.hstack([prompt, inputs])
  if not eval_mode:
    verification.require_consistent_steps(model)
  return prompt, source


def _blocks(
  model: tl.Layer,
  prompt: np.ndarray,
  source: np.ndarray | None,
  temperature: float,
  eval_mode: bool,
  eval_min_length: int,
  count: int = _ENDLESS,
  stop: Any = (),
  latency: float = 0.5,
) -> Iterator[np.ndarray]:
  """Yields blocks of tokens, and raises if asked for one past the limit."""
  settings = Sampling(temperature=temperature).checked()
  keys = np.random.randint(2**32, size=(len(prompt), 2), dtype=np.uint32)

  if eval_mode:
    yield from _rerun(model, prompt, source, settings, keys, eval_min_length)
    return
  engine = Engine(Decoder(model), len(prompt), window=None, latency=latency)
  for i, (start_id, *tokens) in enumerate(prompt.tolist()):
    request = Request(tokens, count, keys[i], settings, frozenset(stop))
    request.source = [] if source is None else source[i].tolist()
    request.start_id, request.ends_with_batch = start_id, True
    engine.submit(request)

  def step() -> np.ndarray:
    rows = [new.output for _, new in engine.step()]
    return np.array(rows, np.int32).reshape(len(prompt), -1)

  # As in Trax, everything is compiled by the time of the first token.
  tokens = np.hstack([step(), step()])
  while tokens.size:
    yield tokens
    tokens = step()
  raise ValueError(
    f"The sample has reached the model's max_len={engine.max_len}. Ask for "
    'fewer tokens, or use jaxlm.LanguageModel, which slides its window.'
  )


def _rerun(
  model: tl.Layer,
  prompt: np.ndarray,
  source: np.ndarray | None,
  settings: Sampling,
  keys: np.ndarray,
  min_length: int,
) -> Iterator[np.ndarray]:
  if prompt[:, 0].any():
    raise ValueError('In eval mode the model puts 0 first, so start_id is 0.')
  checks.as_count('eval_min_length', min_length, 0, _MAX_SIZE)
  compiled, tokens = tl.Accelerate(model), prompt[:, 1:]
  limit = tl.max_len(model)
  for n in itertools.count(tokens.shape[1]):
    length = session.bucket(max(n + 1, min_length), limit)
    ids, _ = session.pad(list(tokens), length)
    inputs = ids if source is None else (source, ids)
    outputs, _ = compiled.pure_fn(inputs, model.weights, model.state, None)
    logits = np.asarray(outputs[0] if model.n_out > 1 else outputs, np.float32)
    token = np.asarray(_choose(logits[:, n], keys, settings))[:, None]
    tokens, keys = np.hstack([tokens, token]), keys + NEXT_KEY
    yield token
