"""A tiny chat model and its data, for the tests of post-training."""

import functools
import itertools
import json

import jax
import numpy as np

import jaxlm
from jaxlm import layers as tl
from jaxlm import models, tokenizers

TEMPLATE = (
  "{% for m in messages %}{{ m.role[0] }}{{ m.name or '' }}"
  "{{ m.content }}<e>{% endfor %}{{ 'a' if add_generation_prompt }}"
)
BARE = tokenizers.train_bpe(['x'], 258, ['<s>', '<e>']).with_conventions(
  prefix=[0], end_token=1
)
TOKENIZER = BARE.with_chat_template(TEMPLATE)
chat_model = functools.partial(
  models.DecoderLM, 258, 16, d_ff=24, n_layers=2, n_heads=2, start_token=False
)


def says(*texts):
  roles = itertools.cycle(['user', 'assistant'])
  return [dict(role=next(roles), content=text) for text in texts]


def write(path, records):
  path.write_text(''.join(json.dumps(record) + '\n' for record in records))
  return path


def export_base(folder, seed=0):
  """Writes `chat_model` with random weights, as transformers would."""
  model = chat_model(mode='eval')
  model.init(jaxlm.shapes.one_token(1), jax.random.PRNGKey(seed))
  jaxlm.export.save(
    jaxlm.LanguageModel(chat_model, model, TOKENIZER), folder, 'hf'
  )
  return folder


def perturb(model, part='lora_b', spread=0.05):
  """Adds noise to the weights that have `part` in their names."""
  rng = np.random.default_rng(0)
  noisy = {
    name: w + rng.normal(0, spread, w.shape).astype('float32')
    for name, w in tl.named(model).items()
    if part in name
  }
  jaxlm.core.tree.assign(model, 'weights', noisy)
  return model
