"""Replies, and the cache that a conversation keeps from turn to turn."""

import functools

import pytest
from support.arrays import assert_close, ids, ready
from support.commands import invoke
from support.decoding import language_model
from support.exports import with_transformers
from support.sweeps import sweep
from support.zoo import TINY

import jaxlm
from jaxlm import export, models, tokenizers
from jaxlm.decoding import PrefixCache

TEMPLATE = (
  '{% for m in messages %}{{ m.role[0] ~ m.content }}e{% endfor %}'
  '{{ "a" ~ mood if add_generation_prompt }}'
)
SMOL = 'HuggingFaceTB/SmolLM2-135M-Instruct'


def says(*texts):
  roles = ['user', 'assistant'] * len(texts)
  return [dict(role=r, content=x) for r, x in zip(roles, texts, strict=False)]


@pytest.fixture(scope='module')
def lm():
  tokenizer = tokenizers.CharTokenizer('abesu').with_chat_template(TEMPLATE)
  model_fn = functools.partial(
    models.DecoderLM, 5, n_layers=1, **TINY | {'max_len': 200}
  )
  weights = ready(model_fn(mode='eval'), ids(1, 2) % 5)
  return jaxlm.LanguageModel(model_fn, weights, tokenizer)


def test_a_reply_continues_the_template_until_its_turn_ends(lm):
  conversations = [says('bb'), says('b', 'u', 's')]
  free = lm.generate(['ubbeas', 'ubeaueuseas'], 60)
  assert all('e' in text for text in free)
  replies = lm.chat(conversations, None, {'mood': 's'}, max_new_tokens=60)
  assert replies == [text.partition('e')[0] for text in free]
  assert lm.chat_tokens(conversations[1])[1].tolist() == [
    0,
    0,
    0,
    0,
    1,
    1,
    0,
    0,
    0,
  ]
  with pytest.raises(ValueError, match='Prompt 2 of 2: Message 1 has no'):
    lm.chat([says('b'), [{}]])


@pytest.mark.slow
def test_the_command_gives_the_replies_of_the_library(lm, tmp_path):
  export.save(lm, tmp_path, 'hf')
  loaded, texts = jaxlm.load(tmp_path), []
  for line in ('bb', 'us'):
    system = {'role': 'system', 'content': 'b'}
    texts += [line, *loaded.chat([[system, *says(*texts, line)]], seed=3)]
  result = invoke(
    'chat', tmp_path, '--system', 'b', '--seed', 3, input='\ufeffbb\r\n\n us'
  )
  assert result.stdout.splitlines() == texts[1::2]


@pytest.mark.parametrize(
  'name', sweep(['like GPT-2', 'windowed', 'hybrid', 'LSH'], 'like GPT-2')
)
def test_a_prefix_cache_changes_no_result(name):
  lm, cache = language_model(name), PrefixCache()

  def reused(prompt):
    results = []
    for kept in (cache, None):
      pieces = lm.stream(prompt, 4, stop=(), logprobs=0, prefix_cache=kept)
      results.append([t[:2] for piece in pieces for t in piece.tokens])
    assert_close(*results)
    return cache.n_reused

  row = ids(20).tolist()
  assert [reused(row[:n]) for n in (3, 10, 11, 11)] == [0, 4, 11, 0]
  assert reused([row[0] ^ 1, *row[1:]]) == 0


@pytest.mark.slow
def test_a_prefix_cache_does_not_outlive_the_weights(lm):
  twin, cache = jaxlm.LanguageModel(lm.model, lm.model()), PrefixCache()
  counts = []
  for n in (2, 3, 4):
    list(twin.stream([1] * n, 1, prefix_cache=cache))
    counts.append(cache.n_reused)
    if n == 3:
      twin.set_weights(
        {k: 2 * w for k, w in jaxlm.layers.named(lm.model()).items()}
      )
  assert counts == [0, 3, 0]


@pytest.mark.slow
@pytest.mark.pretrained
def test_smollm_has_the_ids_and_the_replies_of_transformers():
  conversations = [
    says('What is the capital of France?'),
    says('Name a colour.', 'Blue.', 'Café: is that French? Answer in a word.'),
  ]
  script = f"""
import json, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({SMOL!r})
load = transformers.AutoModelForCausalLM.from_pretrained
model = load({SMOL!r}, dtype='float32')
def reply(messages):
  inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, return_tensors='pt'
  )
  [ids] = inputs.input_ids.tolist()
  [whole] = model.generate(**inputs, max_new_tokens=30, do_sample=False)
  return ids, tokenizer.decode(whole[len(ids) :], skip_special_tokens=True)
print(json.dumps(list(map(reply, {conversations!r}))))
"""
  lm = jaxlm.load(SMOL)
  prompts, replies = zip(*with_transformers(script), strict=True)
  assert (
    tuple(lm.chat_tokens(x, True)[0].tolist() for x in conversations) == prompts
  )
  assert lm.chat(conversations, max_new_tokens=30, temperature=0) == [*replies]
