"""Weights in 8 bits and products in bfloat16."""

import jax
import numpy as np
import pytest
from support.arrays import assert_close, floats, ids, ready
from support.exports import SERVERS, expected, serve
from support.sweeps import covering, sweep
from support.training import MIXED
from support.zoo import CACHE_KINDS, FAMILIES, MODELS

import jaxlm
from jaxlm import export
from jaxlm import layers as tl
from jaxlm.core import tree
from jaxlm.kernels import hardware, int8

pytestmark = pytest.mark.accelerator


@pytest.mark.parametrize('platform', ['cpu', 'gpu'])
def test_a_product_is_that_of_the_rounded_matrix(platform, monkeypatch):
  monkeypatch.setattr(hardware, 'platform', lambda arrays: platform)
  kernel, x = floats(2, 24, 5) + floats(24, 1, seed=1), floats(3, 24, seed=2)
  x[0, 7], x[1], kernel[0, :, 0] = 500, 0, 0  # An outlier, and no scale.
  weight = int8.quantize(kernel, (1,))
  values, scales, mean, spreads = map(np.asarray, jax.tree.leaves(weight))
  rounded = (values * scales[..., None] * spreads + mean).swapaxes(1, 2)
  assert values.dtype == np.int8
  assert (
    abs(rounded - kernel) <= 0.501 * scales[:, None] * spreads[:, None]
  ).all()
  y = int8.project.__wrapped__(x, weight).reshape(3, 2, 5)
  # An input is rounded to 1 / 64,516 of its row's largest.
  slack = abs(x * spreads).max(1)[:, None, None] / 64516
  slack = slack * abs(values * scales[..., None]).sum(2)
  assert (abs(y - np.einsum('ni,hio->nho', x, rounded)) <= slack + 1e-4).all()


def pair(name, **options):
  """A model in float32 and in a lower precision, with what each is given."""
  model_fn, tokens = MODELS[name], ids(2, 9)
  model = model_fn(mode='eval')
  source = {'source': 1 + tokens} if model.n_in > 1 else {}
  ready(model, (*source.values(), tokens) if source else tokens)
  models = (jaxlm.LanguageModel(model_fn, model, **o) for o in ({}, options))
  return *models, tokens, source


def round_in_numpy(model):
  for _, layer in tree.unique(model).values():
    weights, layout = jax.tree.flatten(jax.device_get(layer.weights))
    for name, inputs in layer.int8_inputs.items():
      w = weights[i := [*layer.weight_axes].index(name)]
      outputs = tuple({*range(w.ndim)} - {*inputs})
      mean, spread = (f(outputs, keepdims=True) for f in (w.mean, w.std))
      step = abs((w - mean) / spread).max(inputs, keepdims=True) * spread / 127
      weights[i] = mean + step * np.rint((w - mean) / step)
      layer.weights = jax.tree.unflatten(layout, weights)
  return model


SMOOTH = ['modern', 'like GPT-2', 'ReformerLM', 'RNNLM']
DECODERS = [*FAMILIES, 'sparse Transformer', 'ConfigurableTransformerLM']


@pytest.mark.parametrize('name', sweep(DECODERS, 'like GPT-2'))
def test_eval_equals_predict_in_int8(name):
  exact, lm, tokens, source = pair(name, quantize='int8')
  prompts = source.get('source', tokens).tolist()
  results = lm.generate(prompts, 6, logprobs=0, stop=())
  for i, (new, drawn) in enumerate(results):
    own = {key: rows[i : i + 1] for key, rows in source.items()}
    [scores] = lm.score([new if source else prompts[i] + new], **own)
    np.testing.assert_allclose(
      [t.log_prob for t in drawn], scores[-6:], 0, 2e-3
    )
  if name in SMOOTH:  # Elsewhere, rounding may change a hash or a choice.
    rounded = jaxlm.LanguageModel(MODELS[name], round_in_numpy(exact.model()))
    assert_close(lm.logits(tokens), rounded.logits(tokens), 1e-3)
    assert abs(lm.logits(tokens) - exact.logits(tokens)).max() > 5e-3
    matrices = [w for w in tl.named(lm.model()).values() if w.dtype == np.int8]
    assert sum(w.size for w in matrices) > 0.7 * tl.n_weights(exact.model())


@pytest.mark.parametrize(
  ('name', 'quantize'),
  sweep(covering(CACHE_KINDS, [None, 'int8'])),
)
def test_eval_equals_predict_in_bfloat16_at_batch_one(name, quantize):
  _, lm, tokens, source = pair(name, dtype='bfloat16', quantize=quantize)
  own = {key: rows[:1] for key, rows in source.items()}
  [(new, drawn)] = lm.generate(own.get('source', tokens[:1]), 6, logprobs=0)
  [scores] = lm.score([new if own else [*tokens[0], *new]], **own)
  np.testing.assert_allclose([t.log_prob for t in drawn], scores[-6:], 0, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize('name', ['like GPT-2', 'ReformerLM'])
def test_int8_on_a_mesh(name):
  if jax.device_count() < 8:
    pytest.skip('It needs 8 devices.')
  _, alone, tokens, _ = pair(name, quantize='int8')
  _, split, *_ = pair(name, quantize='int8', mesh=MIXED)
  assert_close(split.logits(tokens), alone.logits(tokens), 1e-3)
  for w in tl.named(split.model()).values():
    assert w.dtype != np.int8 or 4 * w.addressable_shards[0].data.size == w.size


@pytest.mark.slow
@pytest.mark.parametrize('kind', SERVERS)
def test_int8_exports(kind, tmp_path):
  _, lm, tokens, _ = pair('like GPT-2', quantize='int8')
  export.save(lm, tmp_path, kind)
  request = dict(inp=tokens, length=8, top_k=0, top_p=1.0, temperature=0.7)
  assert serve(kind, tmp_path, [request]) == [expected(lm, **request)]


def test_what_int8_cannot_do(tmp_path):
  _, lm, *_ = pair('like GPT-2', quantize='int8')
  with pytest.raises(ValueError, match='do not train'):
    lm.model('train')
  with pytest.raises(ValueError, match='are not saved'):
    lm.model().save_to_file(tmp_path / 'weights')
  with pytest.raises(ValueError, match='do not quantize'):
    export.save(lm, tmp_path, 'hf')
  with pytest.raises(ValueError, match="None or 'int8'"):
    jaxlm.load(tmp_path, quantize='int4')
