"""LoRA against the plain model whose matrices have the products added."""

import functools

import jax
import numpy as np
import pytest
from support import zoo
from support.arrays import assert_close, assert_same, first, ready
from support.sweeps import sweep
from support.training import KEY, LOSS, MIXED, batch_for
from support.tuning import perturb

import jaxlm
from jaxlm import layers as tl
from jaxlm import optimizers, testing
from jaxlm.core import binding, tree
from jaxlm.transforms import lora, quantization
from jaxlm.transforms.lora import LoRA

ADAPTER = LoRA(rank=3, alpha=6)
KINDS = (
  *('like GPT-2', 'LSH', 'like DeepSeek', 'hybrid', 'shared block', 'RNNLM'),
  *('T5', 'sparse Terraformer'),
)


def plain_and_adapted(name, adapter=ADAPTER, mode='eval'):
  plain = zoo.MODELS[name](mode=mode)
  inputs = batch_for(plain)[: plain.n_in]
  inputs = inputs[0] if plain.n_in == 1 else inputs
  return ready(plain, inputs), adapter(plain), inputs


def outputs(model, inputs):
  return first(
    jax.jit(model.pure_fn)(inputs, model.weights, model.state, KEY)[0]
  )


def merged_by_hand(weights, scale):
  return {
    name: w + scale * weights[f'{name}.lora_a'] @ weights[f'{name}.lora_b']
    if f'{name}.lora_a' in weights
    else w
    for name, w in weights.items()
    if '.lora_' not in name
  }


@pytest.mark.parametrize('name', sweep(KINDS, 'like GPT-2'))
def test_it_has_the_outputs_and_the_gradients_of_the_merged_model(name):
  plain, adapted, inputs = plain_and_adapted(name)
  assert_same(lora.merged(adapted), tl.named(plain))
  weights = tl.named(perturb(adapted))

  def total(model, named):
    layout = jax.tree.structure(model.weights)
    nested = layout.unflatten(named[x] for x in tree.signatures(model))
    y, *_ = jax.tree.leaves(model.pure_fn(inputs, nested, model.state, KEY))
    return (jax.nn.log_softmax(y)[..., 1]).mean()

  @jax.jit
  def both(weights):
    theirs = jax.value_and_grad(lambda w: total(plain, merged_by_hand(w, 2)))
    return jax.value_and_grad(lambda w: total(adapted, w))(weights), theirs(
      weights
    )

  actual, expected = both(weights)
  assert_close(actual, expected, 2e-5)
  assert any(g.any() for k, g in actual[1].items() if k.endswith('lora_a'))
  assert_close(lora.merged(adapted), merged_by_hand(weights, 2))


@pytest.mark.parametrize('name', sweep(['LSH', 'like DeepSeek', 'hybrid']))
def test_an_adapted_model_decodes_as_it_evaluates(name):
  weights = perturb(plain_and_adapted(name)[1])
  testing.assert_eval_equals_predict(
    lambda mode: ADAPTER(zoo.MODELS[name](mode=mode)),
    weights=weights,
    length=12,
  )


def test_the_factors_have_the_usual_shapes():
  def shapes(name, part):
    found = tree.signatures(plain_and_adapted(name)[1]).items()
    return [x.shape for k, x in found if part in k][:2]

  assert shapes('LSH', '.q.lora') == [(16, 3), (2, 3, 6)]
  assert shapes('LSH', '.output.lora') == [(2, 4, 3), (3, 16)]
  assert shapes('LSH', 'Embedding.embedding.lora') == []
  assert shapes('like DeepSeek', 'Experts.up.lora') == [(8, 16, 3), (8, 3, 24)]


class Square(tl.Weighted):
  """It declares a projection of its input, but projects something else."""

  input_projection = 'kernel'

  def __init__(self):
    draw = tl.GlorotUniformInitializer()
    super().__init__({'kernel': tl.Weight(draw, (None, 4), input_axes=(0,))})

  def forward(self, x):
    return self.project(x * x) + self.weights.sum()


def test_a_users_layer_is_adapted_however_it_reads_its_matrix():
  x = np.linspace(-1, 1, 10, dtype='float32').reshape(2, 5)
  adapted = perturb(ADAPTER(ready(tl.Serial(Square()), x)))
  kernel = merged_by_hand(tl.named(adapted), 2)['Square.kernel']
  assert_close(adapted(x), (x * x) @ kernel + kernel.sum())


def one_step(model, **options):
  batch = batch_for(model)
  whole = tl.Serial(model, LOSS())
  trainer = optimizers.Trainer(
    whole,
    optimizers.SGD(0.1),
    trainable=lora.FACTORS,
    **{'n_devices': 1} | options,
  )
  loss, _ = trainer.one_step(batch, KEY)
  return loss, {k: w for k, w in tl.named(model).items() if 'lora' in k}


@pytest.mark.parametrize(
  ('name', 'mesh'),
  sweep(
    [('modern', MIXED), ('ReformerLM', 'fsdp=2'), ('like DeepSeek', 'expert=2')]
  ),
)
def test_scan_remat_and_a_mesh_change_no_step(name, mesh):
  def model():
    return perturb(plain_and_adapted(name, mode='train')[1])

  options = {'scan': True, 'remat': 'full', 'mesh': mesh, 'n_devices': None}
  assert_close(one_step(model(), **options), one_step(model()))


@pytest.mark.parametrize(
  ('name', 'pattern'),
  sweep(
    [
      ('like GPT-2', None),
      ('like DeepSeek', '*Attention*'),
      ('ReformerLM', None),
    ]
  ),
)
def test_a_step_over_8_bits_is_that_over_the_rounded_floats(name, pattern):
  adapter = LoRA(3, 6, pattern)
  _, small, _ = plain_and_adapted(name, adapter)
  _, large, _ = plain_and_adapted(name, adapter)
  quantization.quantize(perturb(small))
  rounded = map(jaxlm.kernels.int8.dequantize, tree.stored(small).values())
  binding.bind(large, dict(zip(tree.stored(small), rounded, strict=True)))
  assert_close(one_step(small, scan=True), one_step(large), 2e-4)
  assert tree.is_quantized(small)


def test_merged_weights_go_into_a_loaded_model():
  plain, adapted, tokens = plain_and_adapted(
    'modern', LoRA(pattern=['head', '*.q'])
  )
  assert len(tl.named(adapted)) == len(tl.named(plain)) + 6
  lm = jaxlm.LanguageModel(zoo.MODELS['modern'], plain)
  lm.set_weights(lora.merged(perturb(adapted)))
  assert_close(lm.logits(tokens)[:, :-1], outputs(adapted, tokens)[:, 1:])


@pytest.mark.parametrize(
  ('make', 'complaint'),
  [
    (functools.partial(LoRA, rank=0), 'rank is a whole number'),
    (functools.partial(LoRA, base_dtype='int4'), 'base_dtype is'),
    (functools.partial(LoRA, pattern='Embedding'), 'tied embedding'),
    (functools.partial(LoRA, pattern=['*.q', 'qq']), "matches 'qq'"),
    (lambda: lambda model: ADAPTER(ADAPTER(model)), 'an adapter already'),
    (lambda: lambda model: ADAPTER(tl.Relu()), 'no matrix to adapt'),
  ],
)
def test_what_cannot_be_adapted_is_refused(make, complaint):
  with pytest.raises(ValueError, match=complaint):
    make()(zoo.MODELS['like GPT-2'](mode='eval'))
