"""Exports, run in a process that cannot import jaxlm."""

import functools
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from support.arrays import assert_close, assert_same, floats, ids, ready
from support.commands import refuse, succeed
from support.decoding import language_model
from support.exports import SERVERS, expected, in_transformers, own_model, serve
from support.paths import IMPORTS
from support.sweeps import covering, sweep
from support.zoo import FAMILIES, MODELS, tiny_lm

import jaxlm
from jaxlm import export, importers, tokenizers
from jaxlm import layers as tl

DEFAULTS = dict(top_k=0, top_p=1.0, temperature=0.0)


def requests(longest):
  ragged = ids(3, longest, seed=1)[[0, 1, 0]] + 1
  return [
    dict(DEFAULTS, inp=ids(1, 2) + 1, length=1),
    dict(
      inp=ragged,
      prompt_lengths=np.int32([longest, 1, longest]),
      length=4,
      top_k=9,
      top_p=0.9,
      temperature=1.5,
      seed=2**32 - 3,
      repetition_penalty=1.3,
    ),
  ]


# A SavedModel wraps the same program, and TensorFlow is slow to start.
EVERY = covering(
  [*FAMILIES, 'sparse Transformer'],
  ['stablehlo'],
  *((name, 'savedmodel') for name in ('Transformer', 'LSH', 'RNNLM')),
)


@pytest.mark.slow
@pytest.mark.parametrize(('name', 'kind'), EVERY)
def test_every_family_exports(kind, name, tmp_path):
  lm, batch = language_model(name), requests(25)
  export.save(lm, tmp_path, kind)
  assert serve(kind, tmp_path, batch) == [expected(lm, **r) for r in batch]


@pytest.mark.parametrize('kind', sweep(SERVERS))
def test_a_pretrained_model_serves_ends_and_refuses(kind, tmp_path):
  source = IMPORTS / 'llama3_sharded' / 'checkpoint'
  succeed('export', source, tmp_path / 'out', '--format', kind, '--max-len', 60)
  lm, request = jaxlm.load(source), requests(40)[1]  # Past one chunk.
  good = [
    *requests(40),
    request
    | {'length': 20, 'top_k': 0, 'top_p': 1.0, 'temperature': 9.0, 'seed': 1},
    request | {'length': 0},
  ]
  bad = {
    '0 or more': request | {'temperature': -1.0},
    'as inp has columns': request | {'prompt_lengths': np.int32([41, 1, 1])},
    'at most 60': request | {'length': 21},
    'outside the vocabulary': request | {'inp': request['inp'] + 45},
  }
  results = serve(kind, tmp_path / 'out', [*good, *bad.values()])
  assert results[:4] == [expected(lm, **r) for r in good]
  assert any(row[-2:] == lm.end_tokens * 2 for row in results[2])
  if kind == 'stablehlo':
    assert results[4:] == [-1, -2, -3, -4]
  else:
    assert all(map(str.__contains__, results[4:], bad))
  assert 'exists already' in refuse(
    'export', source, tmp_path / 'out', '--format', kind
  )


# Layers in TensorFlow.


@pytest.mark.slow
def test_a_layer_trains_in_tensorflow():
  import tensorflow as tf

  x = ids(2, 5)
  model = ready(tiny_lm(mode='eval'), x)
  module = export.to_tensorflow(model)
  with tf.GradientTape() as tape:
    loss = tf.reduce_sum(module(x) ** 2)
  grads = tape.gradient(loss, module.weights)
  own = jax.jit(jax.value_and_grad(lambda w: (model(x, w) ** 2).sum()))(
    model.weights
  )
  assert_close([loss.numpy(), [g.numpy() for g in grads]], own, 1e-4)
  assert len(module.trainable_variables) == len(grads)

  specs = [tf.TensorSpec([None, 5], tf.int32)]
  with pytest.raises(ValueError, match='by_row=True'):
    tf.function(module, specs)(x)
  any_batch = tf.function(export.to_tensorflow(model, by_row=True), specs)
  assert_close(any_batch(ids(3, 5)).numpy(), model(ids(3, 5)))


def test_a_layer_that_mixes_rows_is_not_run_by_row():
  x = floats(3, 2)
  centred = ready(tl.Fn('Centre', lambda x: x - x.mean(0)), x)
  with pytest.raises(ValueError, match='mixes them'):
    export.to_tensorflow(centred, by_row=True)(x)
  dropped = export.to_tensorflow(ready(tl.Dropout(0.5), x), by_row=True)(x)
  assert ((dropped.numpy() == 0) | (dropped.numpy() == 2 * x)).all()


def test_state_and_caches_carry_on_in_tensorflow():
  x = floats(4, 3)
  layer = ready(tl.BatchNorm(axis=0, momentum=0.5), x)
  module = export.to_tensorflow(layer)
  assert_close(module(x, jax.random.key(0)).numpy(), layer(x))
  assert_close([v.numpy() for v in module.state], layer.state)

  lm, tokens = language_model('own layer'), ids(2, 3)
  module = export.to_tensorflow(lm.model('predict'))
  _, state = module.pure_fn(
    np.pad(tokens[:, :2], [(0, 0), (1, 0)]), module.state
  )
  logits, _ = module.pure_fn(tokens[:, 2:], state)
  assert_close(logits.numpy()[:, 0], lm.logits(tokens)[:, 2])


# Hugging Face's form.


@pytest.mark.parametrize(
  'case', ['hf_gpt2', 'llama3_sharded', 'llama_linear', 'llama_yarn_bin']
)
def test_hf_export_gives_back_what_transformers_wrote(case, tmp_path):
  source = IMPORTS / case / 'checkpoint'
  succeed('export', source, tmp_path, '--format', 'hf')
  assert (
    importers.find(tmp_path).describe() == importers.find(source).describe()
  )
  own, theirs = (
    json.loads((p / 'config.json').read_text()) for p in (tmp_path, source)
  )
  for key in own.keys() & theirs.keys() - {'dtype', 'bos_token_id', 'n_inner'}:
    assert own[key] == theirs[key]
  tensors = safetensors.numpy.load_file(tmp_path / 'model.safetensors')
  originals = importers.huggingface._tensors(source)
  assert_same(tensors, {name: originals[name].read('f') for name in tensors})


OWN_MODELS = {
  'Llama': ('byte', dict(n_kv_heads=1, ff_bias=True)),
  'GPT-2': (
    tokenizers.CharTokenizer('a café'),
    dict(
      positions='learned', norm=tl.LayerNorm, gated=False, ff_activation=tl.Gelu
    ),
  ),
}


@pytest.mark.parametrize('name', OWN_MODELS)
@pytest.mark.parametrize(
  'reader', ['jaxlm', pytest.param('transformers', marks=pytest.mark.slow)]
)
def test_our_own_decoders_export_with_their_start_token(name, reader, tmp_path):
  lm, text = own_model(OWN_MODELS[name][0], **OWN_MODELS[name][1]), 'a café'
  export.save(lm, tmp_path, 'hf')
  if reader == 'jaxlm':
    back = jaxlm.load(tmp_path)
    tokens = back.tokenizer.encode(text).tolist()
    logits, decoded = back.logits([tokens])[0], back.tokenizer.decode(tokens)
  else:
    tokens, logits, decoded = in_transformers(tmp_path, text)
  assert tokens == [0, *lm.tokenizer.encode(text)]
  assert decoded.endswith(text)
  assert_close(np.array(logits)[1:], lm.logits([tokens[1:]])[0], 1e-4)


class OwnNorm(tl.RMSNorm):
  pass


class OwnRotary(tl.Rotary):
  pass


def own_attention(d_model, **options):
  # No logits of a short text show this window.
  return tl.CausalAttention(d_model, **options | {'window': 1000})


@pytest.mark.parametrize(
  ('options', 'reason'),
  [
    ({'qk_norm': OwnNorm}, 'qk_norm=OwnNorm'),
    ({'n_heads': 3, 'd_head': 6, 'ff_bias': True}, 'Mistral cannot .*use_bias'),
    ({'norm': lambda: tl.Serial(tl.RMSNorm(), tl.Tanh())}, 'block_0.Tanh'),
    ({'window': 8, 'ff_bias': True}, 'Llama cannot have mixer.window=8'),
    ({'head_bias': True}, 'Llama cannot have head_bias=True'),
    ({'positions': 'learned'}, "Llama cannot .*positions='learned'"),
    ({'ff_activation': tl.Tanh}, 'activation=Tanh'),
    (
      {
        'norm': functools.partial(tl.LayerNorm, center=False),
        'positions': 'learned',
        'gated': False,
      },
      "norm='rms'",
    ),
    ({'norm': OwnNorm}, 'norm=OwnNorm'),
    ({'norm': lambda: OwnNorm()}, 'norm=<lambda>'),
    ({'positions': OwnRotary}, 'OwnRotary'),
    ({'attention': own_attention}, 'mixer=own_attention'),
    ({'feed_forward': None, 'd_ff': None}, 'feed_forward=None'),
    (
      {'attention': functools.partial(tl.CausalAttention, use_dconv=True)},
      'use_dconv=True',
    ),
    ('TransformerLM', 'not a DecoderLM'),
  ],
)
def test_other_models_are_refused_with_the_reason(options, reason, tmp_path):
  lm = (
    language_model(options)
    if options in [*MODELS]
    else own_model(None, **options)
  )
  with pytest.raises(ValueError, match=f'fits no family.*{reason}'):
    export.save(lm, tmp_path / 'out', 'hf')
  assert not list(tmp_path.iterdir())


def test_an_exported_byte_tokenizer_keeps_the_text_around_a_bad_byte(tmp_path):
  own = jaxlm.tokenizers.load('byte')
  written = export.tokenizer.write(own, tmp_path)
  text = ''.join(map(chr, range(0x250))) + ' 日本 🙂 café'
  assert written.encode(text).ids == list(text.encode())
  cut = list(text.encode())[:-1]
  assert written.decode(cut) == own.decode(cut) == text[:-1] + '\ufffd'
