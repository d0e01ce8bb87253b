"""Checks that a model decodes as it evaluates, for your own layers too.

A failure is an AssertionError that names the first layer to go wrong.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm import layers as tl
from jaxlm import shapes, sharding
from jaxlm.decoding import checks, session
from jaxlm.layers import frame, modes, printing, tree
from jaxlm.layers.detached import Detached
from jaxlm.shapes import Tree

Outputs = dict[str, list[np.ndarray]]  # By path, in the order of computation.
_CHOICE = 'choice of '  # Begins the path of a (winner, margin) among those.
_TIE = 1e-5  # A margin that rounding can overturn.


class _Subject:
  """A model in eval mode with weights, and inputs to try it on."""

  def __init__(
    self,
    model_fn: Callable[..., tl.Layer],
    inputs: Tree,
    weights: tl.Layer | None,
    mesh: sharding.MeshLike,
    seed: int,
    length: int,
  ) -> None:
    self.rng = np.random.default_rng(seed)
    self.model = model = model_fn(mode='eval')
    self.max_len = tl.max_len(model_fn(mode='predict'))
    inputs = self._random_ids(length) if inputs is None else inputs
    *self.sources, self.target = map(
      np.asarray, inputs if isinstance(inputs, tuple) else [inputs]
    )
    self.signature = shapes.splice_signatures(
      shapes.signature([*self.sources, self.target])
    )
    if weights is not None:
      modes.adopt(model, weights, self.signature)
    else:
      model.init(self.signature, jax.random.PRNGKey(seed))
      # Weights that start at zero would hide the layers before them.
      model.weights = jax.tree.map(self._jitter, model.weights)
    if mesh is not None:
      tl.place(model, mesh)

  def _jitter(self, weight: Any) -> jax.Array:
    spread = 0.5 / max(weight.shape[:-1], default=25) ** 0.5
    noise = self.rng.normal(0, spread, weight.shape)
    return jax.device_put((np.asarray(weight) + noise).astype(weight.dtype))

  def _random_ids(self, length: int) -> Tree:
    sizes = [layer.vocab_size for layer in tree.find(self.model, tl.Embedding)]
    if not sizes:
      raise ValueError('The model has no Embedding, so give `inputs`.')
    length = min(self.max_len or length, length)
    target = self.rng.integers(min(sizes), size=(4, length), dtype=np.int32)
    if self.model.n_in == 1:
      return target
    # Of another length than the target, with padding in all rows but one.
    n = max(length - 3, 1)
    source = self.rng.integers(1, min(sizes), size=(4, n), dtype=np.int32)
    return source * (np.arange(n) < np.linspace(n, 1, 4)[:, None]), target


class _Runner:
  """A model compiled at full precision, giving every layer's outputs."""

  def __init__(self, model: tl.Layer, sources: Sequence[np.ndarray]) -> None:
    self.model, self._sources = model, sources
    self._mesh = sharding.mesh_of(model.weights)
    self._order: list[str] = []
    self._program = jax.jit(self._apply, static_argnums=0)

  def _apply(self, every_layer: bool, *args: Any) -> Any:
    taps: dict[str, Tree] = {}
    inputs, weights, state, context = args
    (y, state, notes), choices = Detached(self.model, frame.Scope())(
      inputs, weights, state, None, context, None, taps if every_layer else None
    )
    floats = {
      path: [
        x
        for x in jax.tree.leaves(value)
        if jnp.issubdtype(x.dtype, jnp.floating)
      ]
      for path, value in taps.items()
    }
    made = {f'{_CHOICE}{key}': list(choice) for key, choice in choices.items()}
    self._order = [*taps, '']
    return floats | {'': jax.tree.leaves(y)[:1]}, made, state, notes

  def __call__(
    self, x: np.ndarray, state: Tree, every_layer: bool, **context: Any
  ) -> tuple[Outputs, Tree]:
    inputs = (*self._sources, x) if self._sources else x
    inputs, own = sharding.shard_batch(
      (inputs, tl.Context(**context)), self._mesh
    )
    with jax.default_matmul_precision('highest'):
      outputs, choices, state, notes = self._program(
        every_layer, inputs, self.model.weights, state, own
      )
    notes.enforce()
    outputs, choices = jax.device_get((outputs, choices))
    ordered = {path: outputs[path] for path in self._order if path in outputs}
    at_target = functools.partial(self._at_target, x.shape[1])
    return ordered | jax.tree.map(at_target, choices), state

  def _at_target(self, length: int, x: np.ndarray) -> np.ndarray:
    """A Terraformer's decoder has each row's real source before its target."""
    if not self._sources or x.shape[1:2] != (
      self._sources[0].shape[1] + length,
    ):
      return x
    starts = np.count_nonzero(self._sources[0], axis=1, keepdims=True)
    return x[np.arange(len(x))[:, None], starts + np.arange(length)]


def _schedules(
  shape: tuple[int, ...], padded: bool, rng: np.random.Generator
) -> dict[str, list[np.ndarray]]:
  """Ways to feed [batch, length] tokens, as the validity of each chunk."""
  batch, length = shape[:2]

  def whole(*sizes: int) -> list[np.ndarray]:
    ends = np.minimum(np.cumsum([0, *sizes, length]), length)
    return [np.ones((batch, n), bool) for n in np.diff(ends) if n]

  schedules = {
    'token by token': whole(*[1] * length),
    'in uneven chunks': whole(5, 1, *[5] * length),
  }
  if padded:
    # Rows run at different speeds, with padding before, between and after.
    slots = np.arange(-(-3 * length // 5) * 5)
    valid = np.stack([rng.permutation(slots) < length for _ in range(batch)])
    valid[0] = slots < length
    valid[-1] = slots[::-1] < length
    schedules['with ragged, padded rows'] = np.split(valid, len(slots) // 5, 1)
  return schedules


def _decode(
  run: _Runner,
  state: Tree,
  fed: np.ndarray,
  chunks: list[np.ndarray],
  every_layer: bool,
) -> Outputs:
  """Feeds the chunks in turn, and joins the outputs at their real tokens."""
  valid = np.concatenate(chunks, axis=1)
  # Padding repeats real values, so that a layer that reads it shows.
  spread = fed[:, np.arange(valid.shape[1]) % fed.shape[1]][::-1].copy()
  spread[valid] = fed.reshape(-1, *fed.shape[2:])
  results, start = [], 0
  for chunk in chunks:
    x = spread[:, start : start + chunk.shape[1]]
    outputs, state = run(
      x, state, every_layer, valid=None if valid.all() else chunk
    )
    results.append(outputs)
    start += chunk.shape[1]

  def join(parts: Sequence[np.ndarray]) -> np.ndarray:
    if [p.shape[:2] for p in parts] != [c.shape for c in chunks]:
      return np.zeros(0)  # Not a value for each position.
    joined = np.concatenate(parts, axis=1)[valid]
    return joined.reshape(*fed.shape[:2], *joined.shape[1:])

  return {
    path: [
      join(parts) for parts in zip(*(r[path] for r in results), strict=True)
    ]
    for path in results[0]
    if all(path in r for r in results)
  }


class _Gap(NamedTuple):
  path: str
  position: int
  size: float


def _gaps(
  expected: Outputs, actual: Outputs, atol: float, rtol: float
) -> list[_Gap]:
  """Where each layer's outputs first differ by more than the tolerance."""
  gaps = []
  for path, values in expected.items():
    if path.startswith(_CHOICE):
      continue
    for want, got in zip(values, actual.get(path, ()), strict=False):
      if got.ndim > 1 and path and want.shape[1:2] == (got.shape[1] - 1,):
        got = got[:, 1:]  # Under tl.Shifted, eval mode has no placeholder.
      if want.shape != got.shape or want.ndim < 2:
        if not path:
          raise AssertionError(
            f'The output {want.shape} is not one per position.'
          )
        continue
      wrong = ~np.isclose(got, want, rtol, atol)
      if wrong.any():
        gaps.append(
          _Gap(
            path, int(wrong.nonzero()[1].min()), float(abs(got - want).max())
          )
        )
  return gaps


def _excuse_ties(expected: Outputs, actual: Outputs) -> None:
  """Stops comparing a row where a choice that tied has gone the other way."""
  [want], [got] = expected[''], actual['']
  for path in filter(lambda path: path.startswith(_CHOICE), actual):
    (winner, margin), (other, _) = expected[path], actual[path]
    if winner.shape != other.shape or winner.shape[:2] != got.shape[:2]:
      continue
    flips = (winner != other) & (margin < _TIE)
    for row, position, *_ in np.argwhere(flips):
      warnings.warn(
        f'Row {row} is not compared from position {position} on: rounding '
        f'overturned a tie in the {path}.',
        stacklevel=1,
      )
      got = got.copy()
      got[row, position:] = want[row, position:]
  actual[''] = [got]


def _require_close(
  model: tl.Layer,
  compare: Callable[[bool], tuple[Outputs, Outputs]],
  atol: float,
  rtol: float,
  complaint: str,
) -> float:
  """Returns the largest difference, or raises and says where it begins."""
  expected, actual = compare(False)
  _excuse_ties(expected, actual)
  if not (gaps := _gaps(expected, actual, atol, rtol)):
    want, got = expected[''][0], actual[''][0]
    return float(abs(want[want != got] - got[want != got]).max(initial=0))
  # Inner values are less well scaled than the output, so rounding is larger.
  inner = _gaps(*compare(True), 10 * atol, 10 * rtol)
  path, position, _ = (inner or gaps)[0]
  layer = dict(tree.walk(model)).get(path)
  culprit = printing.locate(layer, path) if layer else path
  raise AssertionError(
    f'{complaint}: outputs differ by up to {gaps[0].size:.2g}. '
    + (
      f'The first layer to differ is {culprit}, at position {position}.'
      if path
      else 'No one layer stands out, so this may be rounding.'
    )
  )


def assert_eval_equals_predict(
  model_fn: Callable[..., tl.Layer],
  inputs: Tree = None,
  *,
  weights: tl.Layer | None = None,
  mesh: sharding.MeshLike = None,
  length: int = 256,
  shift: int | None = None,
  atol: float = 1e-5,
  rtol: float = 1e-5,
  seed: int = 0,
) -> dict[str, float]:
  """Decodes token by token, in uneven chunks, and with ragged, padded rows.

  Padding is left out for a model with state, as the samplers leave it out. A
  row is let off, with a warning, from where a tie in `tl.choose` is overturned.

  Args:
    model_fn: Builds a model or a single layer, given `mode`.
    inputs: [batch, length, ...], or (source, target). By default, random ids.
    weights: A layer to take the weights from. By default they are random.
    mesh: Sizes such as 'data=2,model=4'; by default, one device.
    length: Of the random ids, if max_len allows. A fault that needs a longer
      sequence, as with a larger window, is not found.
    shift: How many zeros predict mode is fed first; by default, as many as the
      model's ShiftRight puts there.
    atol: The absolute part of the tolerance.
    rtol: The relative part.
    seed: For the weights, the inputs and the padding.

  Returns:
    The largest difference from eval mode, for each way of decoding.
  """
  subject = _Subject(model_fn, inputs, weights, mesh, seed, length)
  model, target = subject.model, subject.target
  decoder = model_fn(mode='predict')
  modes.adopt(decoder, model)
  if shift is None:
    shifts = [layer.n_positions for layer in tree.find(model, tl.ShiftRight)]
    shift = sum(shifts) + len(tree.find(model, tl.Shifted))
  fed = np.roll(target, shift, axis=1)
  fed[:, :shift] = 0
  evaluate, predict = (_Runner(m, subject.sources) for m in (model, decoder))

  def compare(
    chunks: list[np.ndarray], every_layer: bool
  ) -> tuple[Outputs, Outputs]:
    expected, _ = evaluate(target, model.state, every_layer)
    return expected, _decode(predict, decoder.state, fed, chunks, every_layer)

  schedules = _schedules(
    target.shape, session.takes_padding(decoder), subject.rng
  )
  return {
    how: _require_close(
      model,
      functools.partial(compare, chunks),
      atol,
      rtol,
      f'Decoding {how} does not equal eval mode',
    )
    for how, chunks in schedules.items()
  }


def assert_causal(
  model_fn: Callable[..., tl.Layer],
  inputs: Tree = None,
  *,
  weights: tl.Layer | None = None,
  mesh: sharding.MeshLike = None,
  length: int = 256,
  atol: float = 1e-5,
  rtol: float = 1e-5,
  seed: int = 0,
) -> float:
  """Changes the inputs after t and compares the outputs up to t.

  It does so in eval and in train mode, for up to 32 values of t. If the model
  shifts, input t changes too. The arguments are those of
  `assert_eval_equals_predict`, and it returns the largest difference.
  """
  subject = _Subject(model_fn, inputs, weights, mesh, seed, length)
  model, target = subject.model, subject.target
  trained = model_fn(mode='train')
  modes.adopt(trained, model)
  shifts = checks.has_shift(model)
  other = subject.rng.permutation(target.ravel()).reshape(target.shape)

  def early(run: _Runner, x: np.ndarray, n: int, every_layer: bool) -> Outputs:
    outputs, _ = run(x, run.model.state, every_layer)
    return {
      path: [
        y[:, : n + (shifts and y.shape[1] == x.shape[1])]
        for y in values
        if y.ndim > 1 and x.shape[1] - y.shape[1] in (0, 1)
      ]
      for path, values in outputs.items()
      if not path.startswith(_CHOICE)
    }

  def compare(
    run: _Runner, n: int, every_layer: bool
  ) -> tuple[Outputs, Outputs]:
    changed = np.concatenate([target[:, :n], other[:, n:]], axis=1)
    return early(run, target, n, every_layer), early(
      run, changed, n, every_layer
    )

  first, *later = range(not shifts, target.shape[1])
  cuts = [first, *sorted(subject.rng.permutation(later)[:31].tolist())]
  runs = {
    'eval': _Runner(model, subject.sources),
    'train': _Runner(trained, subject.sources),
  }
  return max(
    _require_close(
      run.model,
      functools.partial(compare, run, n),
      atol,
      rtol,
      f'In {mode} mode, inputs from position {n} on change outputs too early',
    )
    for mode, run in runs.items()
    for n in cuts
  )


def assert_isolates_documents(
  model_fn: Callable[..., tl.Layer],
  inputs: Tree = None,
  *,
  weights: tl.Layer | None = None,
  mesh: sharding.MeshLike = None,
  length: int = 256,
  atol: float = 1e-5,
  rtol: float = 1e-5,
  seed: int = 0,
) -> float:
  """Packs two documents into each row, changes the first and watches the other.

  The arguments are those of `assert_causal`, and so is the result.
  """
  subject = _Subject(model_fn, inputs, weights, mesh, seed, length)
  run, target = _Runner(subject.model, subject.sources), subject.target
  cut, changed = target.shape[1] // 2, target.copy()
  changed[:, :cut] = np.roll(target[:, :cut], 1, axis=0)
  segments = np.zeros(target.shape[:2], np.int32)
  segments[:, cut:] = 1

  def late(x: np.ndarray, every_layer: bool) -> Outputs:
    outputs, _ = run(x, run.model.state, every_layer, segments=segments)
    return {
      path: [y[:, cut:] for y in values if y.ndim > 1]
      for path, values in outputs.items()
      if not path.startswith(_CHOICE)
    }

  return _require_close(
    run.model,
    lambda every_layer: (late(target, every_layer), late(changed, every_layer)),
    atol,
    rtol,
    'A packed document depends on the one before it',
  )
