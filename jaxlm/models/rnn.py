"""Recurrent language models, which decode to any length.

They map [batch, length] ids to logits, of which row t predicts id t.
"""

from collections.abc import Callable

from jaxlm import layers as tl
from jaxlm.config import configurable
from jaxlm.models.parts import depth
from jaxlm.models.stock import stock


def _language_model(
  vocab_size: int, d_model: int, layers: list[tl.Layer], mode: str
) -> tl.Layer:
  return tl.Serial(
    tl.ShiftRight(mode=mode),
    tl.Embedding(vocab_size, d_model),
    layers,
    tl.Dense(vocab_size, axes=('embed', 'vocab')).named('head'),
  )


@configurable
def RNNLM(
  vocab_size: int,
  d_model: int = 512,
  n_layers: int = 2,
  rnn_cell: Callable[..., tl.Layer] = tl.LSTMCell,
  rnn_cell_d_state_multiplier: int = 2,
  dropout: float = 0.1,
  mode: str = 'train',
) -> tl.Layer:
  """A stack of cells, whose states are the multiplier times `d_model` wide."""
  d_state = rnn_cell_d_state_multiplier * d_model
  layers = [tl.Dropout(dropout, mode=mode)] + [
    tl.Recurrent(rnn_cell(n_units=d_model), d_state, mode)
    for _ in depth(n_layers)
  ]
  return stock(_language_model(vocab_size, d_model, layers, mode), rnn_cell)


@configurable
def GRULM(
  vocab_size: int = 256,
  d_model: int = 512,
  n_layers: int = 1,
  mode: str = 'train',
) -> tl.Layer:
  layers = [tl.GRU(d_model, mode=mode) for _ in depth(n_layers)]
  return stock(_language_model(vocab_size, d_model, layers, mode))
