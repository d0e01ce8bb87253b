"""Checks that a model decodes as it evaluates, for your own layers too.

A failure is an AssertionError that names the first layer to go wrong.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlm import layers as tl
from jaxlm import shapes, sharding
from jaxlm.core import binding, tree
from jaxlm.shapes import Tree
from jaxlm.verification import comparing
from jaxlm.verification.comparing import Tolerance
from jaxlm.verification.running import Runner, token_shift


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
      binding.load(model, weights, input_signature=self.signature)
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
    places = np.arange(-(-3 * length // 5) * 5)
    valid = np.stack([rng.permutation(places) < length for _ in range(batch)])
    valid[0] = places < length
    valid[-1] = places[::-1] < length
    schedules['with ragged, padded rows'] = np.split(valid, len(places) // 5, 1)
  return schedules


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

  Padding is left out for a model whose state advances, as the samplers leave it
  out. A row is let off, with a warning, from where a tie in `tl.choose` is
  overturned.

  Args:
    model_fn: Builds a model or a single layer, given `mode`.
    inputs: [batch, length, ...], or (source, target). By default, random ids.
    weights: A layer to take the weights from. By default they are random.
    mesh: Sizes such as 'data=2,model=4'; by default, one device.
    length: Of the random ids, if max_len allows. A fault that needs a longer
      sequence, as with a larger window, is not found.
    shift: How many zeros predict mode is fed first; by default, as many as the
      model's first ShiftRight puts there.
    atol: The absolute part of the tolerance.
    rtol: The relative part.
    seed: For the weights, the inputs and the padding.

  Returns:
    The largest difference from eval mode, for each way of decoding.
  """
  subject = _Subject(model_fn, inputs, weights, mesh, seed, length)
  model, target = subject.model, subject.target
  decoder = model_fn(mode='predict')
  binding.load(decoder, model)
  shift = token_shift(model)[1] if shift is None else shift
  whole, stepwise = (Runner(m, subject.sources) for m in (model, decoder))
  schedules = _schedules(
    target.shape, not tree.state_advances(decoder), subject.rng
  )
  return {
    how: comparing.require_close(
      model,
      comparing.decoding(whole, stepwise, target, shift, chunks),
      Tolerance(atol, rtol),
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
  binding.load(trained, model)
  shifts = token_shift(model)[1] > 0
  other = subject.rng.permutation(target.ravel()).reshape(target.shape)
  places = np.broadcast_to(np.arange(target.shape[1]), target.shape[:2])

  def compare(run: Runner, n: int) -> comparing.Comparison:
    changed = np.concatenate([target[:, :n], other[:, n:]], axis=1)
    return comparing.influence(run, target, changed, places < n + shifts)

  first, *later = range(not shifts, target.shape[1])
  cuts = [first, *sorted(subject.rng.permutation(later)[:31].tolist())]
  runs = {
    'eval': Runner(model, subject.sources),
    'train': Runner(trained, subject.sources),
  }
  return max(
    comparing.require_close(
      run.model,
      compare(run, n),
      Tolerance(atol, rtol),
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
  run, target = Runner(subject.model, subject.sources), subject.target
  cut, changed = target.shape[1] // 2, target.copy()
  changed[:, :cut] = np.roll(target[:, :cut], 1, axis=0)
  segments = np.zeros(target.shape[:2], np.int32)
  segments[:, cut:] = 1
  return comparing.require_close(
    run.model,
    comparing.influence(run, target, changed, segments > 0, segments=segments),
    Tolerance(atol, rtol),
    'A packed document depends on the one before it',
  )
