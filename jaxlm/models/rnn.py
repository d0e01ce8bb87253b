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
  """A recurrent language model, by default an LSTM.

  It maps [batch, length] ids to [batch, length, vocab_size] logits, of which
  row t predicts id t.

  Args:
    vocab_size: The number of ids.
    d_model: The width of the embeddings and of each cell's output.
    n_layers: The number of cells in the stack.
    rnn_cell: Makes a cell, given `n_units`.
    rnn_cell_d_state_multiplier: The width of a cell's state, in multiples of
      `d_model`: 2 for LSTMCell, and 1 for GRUCell.
    dropout: The rate on the embeddings.
    mode: 'train', 'eval' or 'predict'.
  """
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
  """A language model of stacked GRUs.

  It maps [batch, length] ids to [batch, length, vocab_size] logits, of which
  row t predicts id t.

  Args:
    vocab_size: The number of ids.
    d_model: The width of the embeddings and of each GRU's state.
    n_layers: The number of GRUs.
    mode: 'train', 'eval' or 'predict'.
  """
  layers = [tl.GRU(d_model, mode=mode) for _ in depth(n_layers)]
  return stock(_language_model(vocab_size, d_model, layers, mode))
