"""Multilayer perceptrons."""

from collections.abc import Callable, Sequence

from jaxlm import layers as tl
from jaxlm.config import configurable


@configurable
def MLP(
  layer_widths: Sequence[int] = (128, 64),
  activation_fn: Callable[[], tl.Layer] = tl.Relu,
  out_activation: bool = False,
  flatten: bool = True,
  mode: str = 'train',
) -> tl.Layer:
  """A multilayer perceptron: [batch, ...] -> [batch, layer_widths[-1]].

  Args:
    layer_widths: The output width of each Dense layer.
    activation_fn: Makes the activation between them.
    out_activation: Whether one also follows the last.
    flatten: Whether all axes but the batch become one first. If not, the layers
      act on the last axis and keep the others.
    mode: Changes nothing, since the model is the same in every mode.
  """
  layers = [f for n in layer_widths for f in (tl.Dense(n), activation_fn())]
  return tl.Serial(
    tl.Flatten() if flatten else None, layers if out_activation else layers[:-1]
  )


@configurable
def FrameStackMLP(
  n_frames: int = 4,
  hidden_sizes: Sequence[int] = (64,),
  output_size: int = 64,
  mode: str = 'train',
) -> tl.Layer:
  """An MLP on the last `n_frames` vectors at each position of a sequence.

  It maps [batch, length, features] to [batch, length, output_size].

  Args:
    n_frames: How many vectors a position sees, its own included. Those before
      the sequence begins are zero.
    hidden_sizes: The width of each hidden layer, which a ReLU follows.
    output_size: The width of the output.
    mode: 'train' or 'eval'.
  """
  if mode == 'predict':
    raise ValueError("FrameStackMLP does not decode; use mode='eval'.")
  return tl.Serial(
    tl.ToFloat(),
    tl.Branch(*(tl.ShiftRight(lag, mode) for lag in range(n_frames))),
    tl.Concatenate(n_frames),
    [[tl.Dense(n), tl.Relu()] for n in hidden_sizes],
    tl.Dense(output_size),
  )
