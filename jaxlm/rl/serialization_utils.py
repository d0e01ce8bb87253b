"""A language model as a model of the world, over serialized trajectories."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxlm import extras
from jaxlm import layers as tl
from jaxlm.config import configurable
from jaxlm.layers.combinators import as_layer
from jaxlm.rl import space_serializer
from jaxlm.rl.space_serializer import SpaceSerializer
from jaxlm.shapes import Tree


def Serialize(serializer: SpaceSerializer) -> tl.Layer:
  """A layer from [batch, time, *space.shape] to [batch, time, symbols]."""

  def serialize(x: Array) -> Array:
    shape = *x.shape[:2], serializer.representation_length
    if not x.size:  # A first observation comes with no action.
      return jnp.zeros(shape, jnp.int32)
    return serializer.serialize(x.reshape(-1, *x.shape[2:])).reshape(shape)

  return tl.Fn('Serialize', serialize)


def Interleave() -> tl.Layer:
  """A layer that alternates observations and actions: o0 a0 o1 a1 and so on.

  It maps [batch, T or T + 1, m] and [batch, T, n] symbols to [batch, length].
  """

  def interleave(first: Array, second: Array) -> Array:
    n_missing = first.shape[1] - second.shape[1]
    if n_missing not in (0, 1):
      raise ValueError('Expected as many observations as actions, or one more.')
    second = jnp.pad(second, [(0, 0), (0, n_missing), (0, 0)])
    rows = jnp.concatenate([first, second], 2).reshape(len(first), -1)
    return rows[:, : rows.shape[1] - n_missing * second.shape[2]]

  return tl.Fn('Interleave', interleave)


def Deinterleave(x_size: int, y_size: int) -> tl.Layer:
  """A layer that undoes `Interleave`.

  It maps [batch, length, ...] to observations [batch, time, x_size, ...] and
  actions [batch, time or time - 1, y_size, ...].
  """

  def deinterleave(rows: Array) -> tuple[Array, Array]:
    (batch, length, *features), size = rows.shape, x_size + y_size
    widths = [(0, 0), (0, -length % size)] + [(0, 0)] * len(features)
    steps = jnp.pad(rows, widths).reshape(batch, -1, size, *features)
    return steps[:, :, :x_size], steps[:, : length // size, x_size:]

  return tl.Fn('Deinterleave', deinterleave, n_out=2)


def RepresentationMask(serializer: SpaceSerializer) -> tl.Layer:
  """A layer from a mask [batch, time, ...] to one [batch, time, symbols].

  Every symbol of a step gets the largest of that step's values.
  """

  def spread(mask: Array) -> Array:
    steps = mask.reshape(*mask.shape[:2], -1).max(-1, keepdims=True)
    return steps.repeat(serializer.representation_length, -1)

  return tl.Fn('RepresentationMask', spread)


def SignificanceWeights(serializer: SpaceSerializer, decay: float) -> tl.Layer:
  """Multiplies each symbol's weight by `decay` ** its significance."""
  factors = float(decay) ** serializer.significance_map.astype('f')
  return tl.Fn('SignificanceWeights', lambda mask: mask * factors)


@configurable
class SerializedModel(tl.Serial):
  """A world model: a language model over serialized observations and actions.

  It maps (observations, actions, targets, mask) to (logits, symbols, weights),
  which are the inputs of `WeightedCategoryCrossEntropy`. Observations and
  targets are [batch, T + 1, ...], actions [batch, T or T + 1, ...] and the mask
  [batch, T + 1, ...]. The targets' symbols and their weights are [batch, T + 1,
  symbols], and the logits have one more axis, for the vocabulary.

  Args:
    seq_model: A function of `mode` that gives a language model.
    observation_serializer: Turns an observation into symbols.
    action_serializer: Turns an action into symbols.
    significance_decay: The weight of a digit, as a share of the one before.
    mode: 'train' or 'eval'.
  """

  def __init__(
    self,
    seq_model: Callable[..., tl.Layer],
    observation_serializer: SpaceSerializer,
    action_serializer: SpaceSerializer,
    significance_decay: float,
    mode: str = 'train',
  ) -> None:
    if isinstance(seq_model, tl.Layer):
      raise ValueError('seq_model is a function of `mode`, and not a layer.')
    if mode == 'predict':
      raise ValueError(
        'A SerializedModel does not decode, but the model inside it does: use '
        'make_predict_model() with seq_model_weights.'
      )
    obs = self.observation_serializer = observation_serializer
    act = self.action_serializer = action_serializer
    self._seq_model = seq_model
    weigh = (
      RepresentationMask(obs),
      SignificanceWeights(obs, significance_decay),
    )
    super().__init__(
      tl.Parallel(Serialize(obs), Serialize(act), Serialize(obs)),
      Interleave(),
      as_layer(seq_model(mode=mode)),
      Deinterleave(obs.representation_length, act.representation_length),
      tl.Parallel(None, tl.Drop(), None, weigh),
    )

  def make_predict_model(self) -> tl.Layer:
    """Builds the inner language model in predict mode, with no weights yet.

    Assign it `seq_model_weights` and `seq_model_state` to decode with it.
    """
    return self._seq_model(mode='predict')

  @property
  def seq_model_weights(self) -> Tree:
    """The weights of the inner language model."""
    return self.weights[2]

  @property
  def seq_model_state(self) -> Tree:
    """The state of the inner language model."""
    return self.state[2]


@configurable
def TimeSeriesModel(
  seq_model: Callable[..., tl.Layer],
  low: float = 0.0,
  high: float = 1.0,
  precision: int = 2,
  vocab_size: int = 64,
  significance_decay: float = 0.7,
  mode: str = 'train',
) -> SerializedModel:
  """A `SerializedModel` of one number a step, [batch, time]; actions are 0.

  Args:
    seq_model: A function of `vocab_size` and `mode` that gives a language
      model.
    low: The least value. Smaller ones are clipped.
    high: The greatest value. Larger ones are clipped.
    precision: The digits, and so the symbols, for each number.
    vocab_size: The base of those digits.
    significance_decay: The weight of a digit, as a share of the one before.
    mode: 'train' or 'eval'.
  """
  spaces = extras.require('gymnasium', 'rl').spaces
  return SerializedModel(
    functools.partial(seq_model, vocab_size=vocab_size),
    space_serializer.BoxSpaceSerializer(
      spaces.Box(low, high, ()), vocab_size, precision
    ),
    space_serializer.create(spaces.Discrete(1), 1),
    significance_decay,
    mode,
  )
