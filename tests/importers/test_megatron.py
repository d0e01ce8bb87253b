"""Megatron's checkpoints, against a slow statement of its model."""

import functools
import re

import numpy as np
import pytest
from support.arrays import assert_within, floats, ids
from support.torch_files import save_ranks

import jaxlm
from jaxlm import tokenizers


def megatron_gpt():
  """Whole tensors, of which no two kinds of dimension have the same size."""
  d, d_ff, sizes = 24, 56, {}
  for i in range(2):
    sizes |= {
      f'layers.{i}.input_layernorm': (d,),
      f'layers.{i}.attention.query_key_value': (3 * d, d),
      f'layers.{i}.attention.dense': (d, d),
      f'layers.{i}.post_attention_layernorm': (d,),
      f'layers.{i}.mlp.dense_h_to_4h': (d_ff, d),
      f'layers.{i}.mlp.dense_4h_to_h': (d, d_ff),
    }
  shapes = {
    'word_embeddings.weight': (40, d),
    'position_embeddings.weight': (19, d),
  }
  for name, shape in (sizes | {'final_layernorm': (d,)}).items():
    shapes[f'transformer.{name}.weight'] = shape
    shapes[f'transformer.{name}.bias'] = shape[:1]
  return {
    name: 0.4 * floats(*shape, seed=i)
    for i, (name, shape) in enumerate(shapes.items())
  }


def megatron_logits(w, tokens):
  def affine(x, name):
    weight, bias = (w[f'transformer.{name}.{k}'] for k in ('weight', 'bias'))
    if weight.ndim == 2:
      return x @ weight.T + bias
    return (x - x.mean(1)[:, None]) / (
      x.var(1)[:, None] + 1e-5
    ) ** 0.5 * weight + bias

  n, table = len(tokens), np.float64(w['word_embeddings.weight'])
  x = table[tokens] + w['position_embeddings.weight'][:n]
  for at in ('layers.0.', 'layers.1.'):
    y = affine(
      affine(x, at + 'input_layernorm'), at + 'attention.query_key_value'
    )
    q, k, v = y.reshape(n, 3, 4, 6).transpose(1, 2, 0, 3)
    p = np.exp(q @ k.swapaxes(1, 2) / 6**0.5) * np.tri(n)
    y = (p / p.sum(2, keepdims=True) @ v).swapaxes(0, 1).reshape(n, -1)
    x = x + affine(y, at + 'attention.dense')
    y = affine(
      affine(x, at + 'post_attention_layernorm'), at + 'mlp.dense_h_to_4h'
    )
    y = y / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3)))
    x = x + affine(y, at + 'mlp.dense_4h_to_h')
  return affine(x, 'final_layernorm') @ table.T


def megatron_part(name, x, version, rank):
  if 'query_key_value' in name:
    heads = np.split(x.reshape(3, 4, 6, -1), 2, axis=1)[rank]
    order = [(0, 1, 2, 3), (1, 2, 0, 3), (1, 0, 2, 3)][version]
    return heads.transpose(order).reshape(-1, *x.shape[1:])
  if re.search('word_embeddings|h_to_4h', name):
    return np.split(x, 2)[rank]
  if re.search(r'(dense|4h_to_h)\.weight', name):
    return np.split(x, 2, axis=1)[rank].copy()
  return x


@pytest.mark.slow
@pytest.mark.parametrize('version', [0, 1, 2])
def test_megatron_with_distinct_sizes_and_a_padded_vocabulary(
  version, tmp_path
):
  whole, tokens = megatron_gpt(), ids(13, vocab_size=37)
  whole['word_embeddings.weight'][37:] *= 50  # They would often be chosen.
  ranks = [
    {name: megatron_part(name, x, version, rank) for name, x in whole.items()}
    for rank in range(2)
  ]
  tokenizer = tokenizers.CharTokenizer(''.join(map(chr, range(48, 85))))
  load = functools.partial(jaxlm.load, tmp_path, 4, tokenizer=tokenizer)
  save_ranks(tmp_path, ranks, version)
  lm, expected = load(), megatron_logits(whole, tokens)
  assert expected.argmax(1).max() >= 37
  assert_within(lm.logits([tokens])[0], expected[:, :37], 1e-4)
  assert np.max(lm.generate([[1]] * 32, 12, temperature=5.0)) == 36

  extra = {'transformer.layers.0.adapter.weight': floats(5)}
  save_ranks(tmp_path, [rank | extra for rank in ranks], version)
  with pytest.raises(ValueError, match=r'no place for .*adapter'):
    load()
