"""What a model reads: prompts that do not fit, and the length it trained on."""

import functools
import json
import shutil

import numpy as np
import pytest
from support.arrays import assert_close, ids, ready
from support.commands import refuse, succeed
from support.decoding import language_model
from support.paths import ROOT
from support.zoo import MODELS, decoder

import jaxlm
from jaxlm import layers as tl
from jaxlm import models, tokenizers
from jaxlm.inference.byte_model import ByteModel
from jaxlm.supervised import decoding
from jaxlm.training.callbacks import Samples

RUN = ROOT / 'testdata' / 'format_1' / 'run'  # max_len 32, and rows of 16.
LONG = (ids(40) + 1).tolist()


@pytest.mark.parametrize(
  'call',
  [
    lambda lm: lm.generate([[1], LONG], on_result=pytest.fail),
    lambda lm: lm.generate([LONG], draft='lookup'),
    lambda lm: next(lm.stream(LONG)),
    lambda lm: lm.beam_search([LONG]),
  ],
)
@pytest.mark.parametrize('name', ['TransformerLM', 'Transformer'])
def test_a_long_prompt_is_refused_with_both_lengths(name, call):
  with pytest.raises(ValueError, match=r'40 tokens.*max_len=32.*truncate=True'):
    call(language_model(name))


def test_traxs_samplers_refuse_a_long_prompt():
  model, rows = (
    language_model('TransformerLM').model('predict'),
    np.array([LONG]),
  )
  for sample in (
    lambda: decoding.autoregressive_sample(model, rows),
    lambda: next(decoding.autoregressive_sample_stream(model, prefix=rows)),
    lambda: decoding.beam_search(model, rows),
  ):
    with pytest.raises(ValueError, match=r'40 tokens.*max_len=32'):
      sample()


def test_a_model_of_bytes_refuses_a_long_prompt():
  tiny = functools.partial(models.Llaminate, 8, 16, 16, 1, 2, max_len=12)
  lm = ByteModel(tiny, ready(tiny(mode='eval'), ids(1, 2, 8)))
  with pytest.raises(ValueError, match=r'Prompt 2 .*12 tokens.*max_len=12'):
    lm.generate(['x' * 23, 'x' * 24], on_result=pytest.fail)
  with pytest.raises(AttributeError, match='no effect'):
    lm.weights = ()


def test_samples_in_training_refuse_a_long_prompt_before_the_first_step():
  model_fn = functools.partial(decoder, vocab_size=256)
  with pytest.raises(ValueError, match=r'sample_prompt.*40 tokens.*max_len=32'):
    Samples(None, model_fn, tokenizers.load('byte'), 'x' * 40, 10)


@pytest.mark.slow
def test_truncate_keeps_a_sources_beginning_and_leaves_room_for_beams():
  lm = language_model('Transformer')
  assert lm.generate([LONG], 5, 0, truncate=True) == lm.generate(
    [LONG[:32]], 5, 0
  )
  lm = language_model('TransformerLM')
  found = lm.beam_search([LONG], 2, 5, truncate=True)
  assert found == lm.beam_search([LONG[-27:]], 2, 5)


def test_a_run_reads_the_length_that_it_trained_on(tmp_path):
  # It records no length, so this holds only if it did not choose its max_len.
  assert jaxlm.load(RUN).max_len == 32
  run = shutil.copytree(RUN, tmp_path / 'run')
  manifest = json.loads((run / 'run.json').read_text())
  manifest['bound'].remove('DecoderLM.max_len')
  (run / 'run.json').write_text(json.dumps(manifest))
  lm, whole = jaxlm.load(run), jaxlm.load(run, max_len=32)
  assert (lm.max_len, whole.max_len) == (16, 32)
  # The second window is tokens 8 to 23, of which the first half is context.
  first, second = whole.score([LONG[:16], LONG[8:24]])
  assert_close(lm.score([LONG[:24]])[0], np.append(first, second[8:]))
  with pytest.raises(ValueError, match=r'rows of 16 .*--max-len.* up to 32'):
    lm.generate([LONG[:16]])
  with pytest.raises(ValueError, match="Bind the model's own max_len"):
    jaxlm.load(RUN, max_len=33)


def test_the_recorded_length_yields_to_a_binding_and_survives_convert(tmp_path):
  run = shutil.copytree(RUN, tmp_path / 'run')
  manifest = json.loads((run / 'run.json').read_text())
  (run / 'run.json').write_text(json.dumps(manifest | {'trained_length': 20}))
  with (run / 'config.gin').open('a') as file:
    file.write('context = 32\nDecoderLM.max_len = %context\n')
  for binding, expected in [
    ('DecoderLM.dropout=0.0', 20),
    ('DecoderLM.max_len=32', 32),
    ('context=64', 64),
  ]:
    assert jaxlm.load(run, bindings=binding).max_len == expected
  succeed('convert', run, tmp_path / 'converted')
  model_fn = jaxlm.load(run).model
  assert jaxlm.LanguageModel(model_fn, tmp_path / 'converted').max_len == 20


def test_what_a_trained_length_limits():
  def limited(model_fn, inputs=ids(1, 2)):
    weights = ready(model_fn(mode='eval'), inputs)
    return jaxlm.LanguageModel(model_fn, weights, trained_length=8)

  # The last token of a row was never read, so its position was not trained.
  assert limited(functools.partial(decoder, start_token=False)).max_len == 7
  assert limited(functools.partial(models.GRULM, 12, 8)).max_len is None
  lm = limited(MODELS['Transformer'], (ids(1, 2),) * 2)
  with pytest.raises(ValueError, match='source of 9 tokens exceeds max_len=8'):
    lm.score([[1]], source=[LONG[:9]])
  assert tl.max_len(lm.model('predict')) == 32


@pytest.mark.slow
def test_the_commands_after_training_on_short_rows(tmp_path):
  text, run = tmp_path / 'text', tmp_path / 'run'
  text.write_text('Door 3 is shut. ' * 30)
  sizes = 'd_model=8', 'd_ff=8', 'n_layers=1', 'n_heads=2', 'max_len=2048'
  succeed(
    *('train', 'quickstart.gin', '--text', text, '--output-dir', run),
    *('--steps', 3, '--mesh', 'data=1', '-p', 'context=16'),
    *('-p', 'train.sample_prompt=None'),
    *(x for size in sizes for x in ('-p', f'DecoderLM.{size}')),
  )
  default, short, long = (
    succeed('eval', run, '--text', text, *options).stdout
    for options in ((), ('--max-len', 16), ('--max-len', 64))
  )
  assert default == short != long

  prompt = 'abcdefghijklmnopqrst'
  sample = 'sample', run, '--temperature', 0, '--max-new-tokens', 30, '--prompt'
  assert '20 tokens does not fit in max_len=16' in refuse(*sample, prompt)
  cut = succeed(*sample, prompt, '--truncate').stdout
  assert cut == prompt[:5] + succeed(*sample, prompt[5:]).stdout
