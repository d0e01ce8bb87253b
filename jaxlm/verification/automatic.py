"""Small tests that run before a model of the user's own trains or decodes.

Each first tries the model without its repeated blocks, so that its time does
not grow with depth. Only a fault that shows again in the whole model, on other
tokens, is refused. Stock models, which the test suite covers, are not tested.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm import hosts, shapes, sharding
from jaxlm import layers as tl
from jaxlm.core import binding, printing, tree
from jaxlm.core.auxiliary import divisor
from jaxlm.data import Packed, inputs
from jaxlm.shapes import Tree
from jaxlm.verification import comparing, shortening
from jaxlm.verification.comparing import Tolerance
from jaxlm.verification.running import Runner, predict_mode, token_shift

_ROWS, _LENGTH = 4, 16
_CAPACITY = 256  # Of a KV cache; enough for several positions a token.
_FLOAT32 = Tolerance(1e-3, 1e-3, tie=1e-4, warns=False)
_LOW_PRECISION = Tolerance(0.1, 0.1, tie=0.05, warns=False)

_LEAK = (
  'A packed document depends on the one before it',
  'Have that layer start afresh where self.positions(x) is 0, or train on rows '
  'that are not packed (prepared_inputs.isolate = False).',
)
_LOOKS_AHEAD = (
  'The model sees the tokens that it is trained to predict',
  'Begin it with tl.ShiftRight, and let no later layer read a later position.',
)
_MISMATCH = (
  'Decoding does not give the logits of evaluation',
  "Pass each layer the model's mode. One that mixes positions keeps what it "
  'needs in self.cache, and skips padding with self.context.mask. A model that '
  "is not for decoding can raise ValueError for mode='predict'.",
)


class _Case(NamedTuple):
  """Two runs that should agree, and the (complaint, remedy) if they do not."""

  runner: Runner
  compare: comparing.Comparison
  message: tuple[str, str]


# From the paths of the layers to leave out, a length and a random generator.
_Cases = Callable[[Collection[str], int, np.random.Generator], Iterator[_Case]]


def require_trainable(
  model: tl.Layer, eval_model: tl.Layer, batch: Tree, is_text: bool = False
) -> None:
  """Refuses a model that leaks between documents, or that sees its targets.

  The first matters if the batch is packed. The second does if the targets are
  also an input, and the model begins by shifting them or the batch `is_text`.
  An autoencoder, which encodes them before it shifts them, is let through.

  Args:
    model: Initialised, as it trains.
    eval_model: Tested in its place if its rows depend on each other, as they do
      through the statistics of BatchNorm.
    batch: A sample of the training data.
    is_text: Whether the task is to predict each next token.
  """
  batch = inputs.without_extras(batch)
  if _is_stock(model) or (arrays := _arrays(batch, model)) is None:
    return
  is_packed = isinstance(batch, Packed) and model.n_in == 1
  is_causal = _has_own_targets(model, arrays) and (
    _begins_with_shift(model) or (is_text and model.n_out == 1)
  )
  if not (is_packed or is_causal):
    return

  def cases(
    dropped: Collection[str], length: int, rng: np.random.Generator
  ) -> Iterator[_Case]:
    rows = np.resize(rng.permutation(len(arrays[0])), _ROWS)
    sample = [x[rows, :length] if x.ndim > 1 else x[rows] for x in arrays]
    *sources, tokens = sample[: model.n_in]
    other = _others(tokens, arrays[model.n_in - 1], rng)
    places = np.arange(tokens.shape[1])
    # Each row has a cut of its own. The last is past the end.
    cuts = np.maximum(len(places) * np.array([[5], [10], [15], [16]]) // 16, 1)
    is_control = (cuts == cuts[-1]) & (np.arange(_ROWS)[:, None] == _ROWS - 1)
    context = (
      {'segments': (places >= cuts).astype(np.int32)} if is_packed else {}
    )

    def changing(where: np.ndarray, watched: Any, **more: Any) -> Any:
      changed = np.where((where & ~is_control).T, other.T, tokens.T).T
      watched = np.broadcast_to(watched, tokens.shape[:2])
      return comparing.influence(run, tokens, changed, watched, **more)

    for subject in dict.fromkeys([model, eval_model]):
      run = _runner(shortening.without(subject, dropped), sources, True)
      if _agrees(run, changing(places < cuts, is_control, **context)):
        break
    else:
      return
    if is_causal:
      # A prefix that the loss leaves out may well be read both ways.
      weights = sample[2] if len(sample) > 2 else np.ones(())
      counts = weights != 0 if weights.shape == tokens.shape[:2] else True
      one = jax.tree.map(np.zeros_like, context)
      watched = (places <= cuts) & counts
      yield _Case(run, changing(places >= cuts, watched, **one), _LOOKS_AHEAD)
    if is_packed:
      yield _Case(
        run, changing(places < cuts, places >= cuts, **context), _LEAK
      )

  _verify(model, cases, _LENGTH, arrays[model.n_in - 1].shape[1])


def require_language_model(
  model_fn: Callable[..., tl.Layer],
  model: tl.Layer,
  batch: Tree,
  is_text: bool = False,
) -> None:
  """Refuses to train a language model that would then decode otherwise.

  One that says that it does not decode, by raising in predict mode or leaving
  a layer in train mode, is let through: the samplers refuse it.

  Args:
    model_fn: Builds the model, given `mode`.
    model: In eval mode, with weights.
    batch: A sample of the training data.
    is_text: Whether the task is to predict each next token.
  """
  batch = inputs.without_extras(batch)
  if _is_stock(model) or (arrays := _arrays(batch, model)) is None:
    return
  if (decoder := predict_mode(model_fn)) is None:
    return
  if not token_shift(model)[1]:
    if is_text:
      require_trainable(model, model, batch, is_text)
    return
  if not _has_own_targets(model, arrays) or arrays[0].dtype.kind not in 'iu':
    return

  def runners(dropped: Collection[str], sources: Any) -> Sequence[Runner]:
    whole, stepwise = (shortening.without(m, dropped) for m in (model, decoder))
    signature = shapes.one_token(model.n_in)
    binding.load(stepwise, whole, input_signature=signature)
    return [_runner(m, sources, True) for m in (whole, stepwise)]

  _verify_decoding(
    model, decoder, runners, token_shift(model)[1], is_brief=True
  )


def require_additive(model: tl.Layer, loss: tl.Layer, batch: Tree) -> None:
  """Refuses microbatches if the loss of one row depends on the other rows.

  If it does not, exchanging a row between two batches leaves the sum of their
  losses as it was, also under dropout.
  """
  if _is_stock(model) and (loss.pointwise or loss.is_stock):
    return
  batch = jax.tree.map(
    np.asarray, batch[:-1] if type(batch) is Packed else batch
  )
  first = jax.tree.leaves(batch)[0]
  if first.ndim == 2 and first.dtype.kind in 'iu':
    batch = jax.tree.map(lambda x: x[:, :_LENGTH] if x.ndim > 1 else x, batch)
  whole = tl.Serial(shortening.without(model, shortening.repeats(model)), loss)
  weights = jax.tree.map(_not_zero, whole.weights)

  @_jit
  def summed(rows: Tree, weights: Tree, state: Tree) -> jax.Array:
    outputs, _, aux = whole.apply(rows, weights, state)
    return jax.tree.leaves(outputs)[0] * divisor(aux.denominators[0])

  try:
    a, b, c, d = hosts.fetch(
      [
        summed(jax.tree.map(itemgetter(rows), batch), weights, whole.state)
        for rows in ([0, -1], [-1, 0], [0, 0], [-1, -1])
      ]
    )
  except ValueError:  # It takes no batch of this shape.
    return
  if abs(a + b - c - d) > 1e-5 * max(abs(a), abs(b), abs(c), abs(d)):
    raise ValueError(
      'With n_microbatches, each row needs a loss of its own, but a layer of '
      'this model or loss mixes rows, so the parts would not add up to the '
      'batch. Use one microbatch.'
    )


def require_decodes(model: tl.Layer, decoder: tl.Layer) -> None:
  """Refuses a language model whose predict mode differs from its eval mode.

  Args:
    model: In eval mode, with weights.
    decoder: In predict mode, with the same weights.
  """
  path, shift = token_shift(model)
  if shift > 1:
    raise ValueError(
      f'{printing.locate(dict(tree.walk(model))[path], path)} makes the model '
      f'predict {shift} tokens ahead, but generation needs the next token. '
      'Train it with ShiftRight.n_positions = 1.'
    )
  if not _is_stock(model):
    _verify_decoding(model, decoder, _both(model, decoder), shift)


def require_consistent_steps(decoder: tl.Layer) -> None:
  """`require_decodes` with no eval mode: steps must equal one whole chunk.

  A model with a cache, or with state that advances, is left alone, since those
  are for one batch size. The result is remembered.
  """
  if _is_stock(decoder) or require_consistent_steps in decoder.programs:
    return
  has_cache = any(x.cache for x in tree.unique(decoder))
  if not (has_cache or tree.state_advances(decoder)):
    _verify_decoding(decoder, decoder, _both(decoder, decoder), shift=0)
    decoder.programs[require_consistent_steps] = True


def _both(model: tl.Layer, decoder: tl.Layer) -> Any:
  return lambda dropped, sources: [
    _runner(shortening.without(m, dropped), sources) for m in (model, decoder)
  ]


def _verify_decoding(
  model: tl.Layer,
  decoder: tl.Layer,
  runners: Callable[[Collection[str], Any], Sequence[Runner]],
  shift: int,
  is_brief: bool = False,
) -> None:
  """Decodes as the samplers do: padded prompts, and then single tokens.

  Unless `is_brief`, a chunk of two comes between, as speculation would feed.
  """
  if 'train' in tree.modes(shortening.without(decoder, ())):
    return
  sizes = (layer.vocab_size for layer in tree.find(model, tl.Embedding))
  n_ids = min(sizes, default=2)

  def cases(
    dropped: Collection[str], length: int, rng: np.random.Generator
  ) -> Iterator[_Case]:
    *sources, tokens = rng.integers(n_ids, size=(model.n_in, _ROWS, length))
    sources = [np.maximum(x, 1).astype(np.int32) for x in sources]
    prompts = np.maximum(length * np.array([[7], [5], [3], [4]]) // 16, 1)
    chunks = [np.arange(prompts.max() + 1) < prompts]
    chunks += [] if is_brief else [np.ones((_ROWS, 2), bool)]
    whole, stepwise = runners(dropped, sources)
    if tree.state_advances(stepwise.model):  # It gets one unpadded row.
      whole, stepwise = runners(dropped, [x[:1] for x in sources])
      tokens, prompts = tokens[:1], prompts[:1]
      chunks = [np.ones((1, prompts.max()), bool)]
    n_fed = np.hstack(chunks).sum(1).min()
    chunks += [np.ones((len(tokens), 1), bool)] * (length - n_fed)
    tokens = tokens.astype(np.int32)
    compare = comparing.decoding(whole, stepwise, tokens, shift, chunks)
    yield _Case(whole, compare, _MISMATCH)

  # Rows with longer prompts run on past `length`.
  room = (tl.max_len(decoder) or _CAPACITY) * 3 // 4
  _verify(model, cases, max(min(2 * _LENGTH, room), 2))


def _verify(model: tl.Layer, cases: _Cases, *lengths: int) -> None:
  """Runs the cases at the first of the lengths that the model takes."""
  dropped = shortening.repeats(model)
  for length in lengths:
    try:
      found = cases(dropped, length, np.random.default_rng(0))
      if all(_agrees(case.runner, case.compare) for case in found):
        return
    except (ValueError, comparing.NotPerPosition):
      pass
    try:
      for case in cases((), length, np.random.default_rng(1)):
        _enforce(case)
      return
    except comparing.Divergence as error:
      raise ValueError(str(error)) from None
    except (ValueError, comparing.NotPerPosition):
      pass  # An error that is real will come again, with its own message.


def _enforce(case: _Case) -> None:
  run, compare, (complaint, remedy) = case
  if not _agrees(run, compare):
    tolerance = _tolerance(run)
    comparing.require_close(run.model, compare, tolerance, complaint, remedy)


def _agrees(run: Runner, compare: comparing.Comparison) -> bool:
  expected, actual = compare(False)
  if np.isnan(expected[''][0].astype(np.float32)).any():
    return True  # Nothing can be told.

  def holds(tolerance: Tolerance) -> bool:
    excused = comparing.excuse_ties(expected, actual, tolerance)
    return not comparing.gaps(expected, excused, tolerance)

  return holds(_FLOAT32) or holds(_tolerance(run))


def _tolerance(run: Runner) -> Tolerance:
  return _LOW_PRECISION if run.has_low_precision() else _FLOAT32


def _runner(
  model: tl.Layer, sources: Sequence[np.ndarray], is_untrained: bool = False
) -> Runner:
  weights = jax.tree.map(_not_zero, model.weights) if is_untrained else None
  return Runner(model, sources, weights, _jit, capacity=_CAPACITY)


def _jit(f: Callable[..., Any], **options: Any) -> Any:
  # The program runs a few times on a few tokens, so optimising does not pay.
  if jax.default_backend() == 'cpu':
    options['compiler_options'] = {'xla_backend_optimization_level': 0}
  return jax.jit(f, **options)


def _not_zero(weight: Any) -> Any:
  """Noise in place of a weight near zero, which would hide other layers."""
  is_placed = isinstance(weight, jax.Array)
  part = np.asarray(weight.addressable_data(0) if is_placed else weight)
  if not jnp.issubdtype(part.dtype, jnp.floating) or not part.size:
    return weight
  if abs(part.flat[:4096].astype(np.float32)).max() > 1e-3:
    return weight
  spread = 0.5 / max(np.shape(weight)[:-1], default=25) ** 0.5
  noise = np.random.default_rng(0).normal(0, spread, 10007).astype(part.dtype)
  noise = np.resize(noise, np.shape(weight))
  return sharding.put(noise, weight.sharding if is_placed else None)


def _others(
  tokens: np.ndarray, pool: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
  """Values from `pool`, each unlike that of `tokens` if a few draws allow."""
  pool, other = pool.reshape(-1, *tokens.shape[2:]), tokens
  for _ in range(8):
    drawn = pool[rng.integers(len(pool), size=tokens.shape[:2])]
    other = np.where(other == tokens, drawn, other)
  return other


def _is_stock(model: tl.Layer) -> bool:
  while isinstance(model, tl.Accelerate):
    model = model.sublayer
  return model.is_stock


def _arrays(batch: Tree, model: tl.Layer) -> list[np.ndarray] | None:
  """A batch's items, if they are arrays and the model's last is a sequence."""
  items = batch if isinstance(batch, tuple | list) else [batch]
  if not all(isinstance(x, np.ndarray | jax.Array) and x.ndim for x in items):
    return None
  is_sequence = 0 < model.n_in <= len(items) and items[model.n_in - 1].ndim > 1
  return [*map(np.asarray, items)] if is_sequence else None


def _has_own_targets(model: tl.Layer, arrays: Sequence[np.ndarray]) -> bool:
  """Whether the loss gets the model's last input as its targets."""
  if model.n_in == 1:
    return len(arrays) > 1 and np.array_equal(arrays[0], arrays[1])
  return model.n_in == model.n_out == 2  # (source, target) -> (logits, target)


def _begins_with_shift(model: tl.Layer) -> bool:
  """Whether it shifts its tokens, before any layer forks a lone input."""
  shift, _ = token_shift(model)
  before = itertools.takewhile(lambda use: use[0] != shift, tree.walk(model))
  forks = any(x.n_out > 1 and not x.sublayers for _, x in before)
  return bool(shift) and (model.n_in > 1 or not forks)
