"""The memory of long rows, on one H100 and split over several."""

import functools

import pytest
from support import compiled

from jaxlm import config, costs, data, models, planning
from jaxlm import layers as tl
from jaxlm.kernels.attention import banded_attention

pytestmark = compiled.MARKS
LENGTH = 2**16
SIZE = dict(vocab_size=256, d_model=512, d_ff=1024, n_layers=1, n_heads=8)
lsh = functools.partial(tl.LSHSelfAttention, chunk_len=64, n_hashes=2)


def step(model_fn, mesh, n_rows, length, packed=False):
  trainer, batch = compiled.trainer_of_shapes(
    model_fn, compiled.h100s(mesh), n_rows, length
  )
  batch = data.Packed(*batch, batch[0]) if packed else batch
  return compiled.compile_quickly(trainer.trace(batch))


@pytest.mark.parametrize(
  'model_fn',
  [
    functools.partial(models.DecoderLM, **SIZE, max_len=LENGTH),
    functools.partial(
      models.ReformerLM,
      **SIZE,
      max_len=LENGTH,
      pos_type='sin-cos',
      attention_type=functools.partial(lsh, n_hashes=1),
    ),
  ],
  ids=['full', 'LSH'],
)
def test_activations_fall_in_proportion_to_sequence(model_fn, monkeypatch):
  # The cap on a band's scores would save memory only on the smaller mesh.
  uncapped = banded_attention.SIZES['gpu']._replace(scores=2**40)
  monkeypatch.setitem(banded_attention.SIZES, 'gpu', uncapped)
  two, eight = (
    step(model_fn, f'sequence={n}', 2, LENGTH, packed=True) for n in (2, 8)
  )
  more, fewer = (x.memory_analysis().temp_size_in_bytes for x in (two, eight))
  assert fewer < 1.1 * more / 4
  # Only ids and positions are gathered, at a few bytes for each token.
  assert costs.collective_bytes(eight).get('all-gather', 0) < 64 * 2 * LENGTH


def test_the_shipped_million_token_config_fits_eight_h100s():
  config.parse(['reformer_1m.gin'])
  plan = planning.plan('h100', compile=True)
  assert (plan.n_tokens, plan.mesh.size) == (2**20, 8)
  assert plan.fits


def test_the_benchmarks_reformer_trains_on_a_million_tokens_in_16_gb():
  reformer = functools.partial(
    models.ReformerLM,
    vocab_size=256,
    d_model=256,
    d_ff=1024,
    n_layers=4,
    n_heads=4,
    max_len=2**20,
    attention_type=lsh,
    pos_type='axial',
    pos_axial_shape=(4096, 256),
    pos_d_axial_embs=(64, 192),
  )
  assert costs.compiled_bytes(step(reformer, None, 1, 2**20)) < 16e9
