"""Runs the recipes of docs/post-training.md, and prints what they learn.

python benchmarks/tuning_recipes.py lora|dpo|grpo
"""

import contextlib
import json
import pathlib
import shutil
import subprocess
import sys
import tempfile

import numpy as np
from recipes import ROOT, train

import jaxlm
from jaxlm import data

MODEL = 'HuggingFaceTB/SmolLM2-135M-Instruct'


def make(kind, split):
  """Writes `kind`.jsonl, and returns the records of a split."""
  script = [sys.executable, 'tuning_data.py', kind]
  pathlib.Path(f'{kind}.jsonl').write_bytes(subprocess.check_output(script))
  return [x.fields for x in data.Source(f'{kind}.jsonl', split).records()]


def is_formatted(reply):
  with contextlib.suppress(ValueError, TypeError):
    return list(json.loads(reply)) == ['topic', 'answer']
  return False


def lora():
  held_out = [x['messages'] for x in make('replies', 'train[80%:]')]
  train(
    f'sft.gin lora.gin --init-from {MODEL} --data replies.jsonl -p steps=30 '
    "-p cosine.max_value=5e-4 -p chat_inputs.split='train[:80%]'",
    'run',
  )
  # No conversation in training has a question like these.
  unlike = 'Name a colour.', 'Who wrote Hamlet?', 'Say hello in French.'
  unlike += 'How many legs has a dog?', 'Is the sun a star?'
  others = [[{'role': 'user', 'content': text}] for text in unlike]
  for source in (MODEL, 'run'):
    lm = jaxlm.load(source)
    for name, asked in (('held out', held_out), ('other kinds', others)):
      results = lm.chat(
        [x[:1] for x in asked], max_new_tokens=40, temperature=0, logprobs=0
      )
      n = sum(is_formatted(x.output) and len(x.tokens) < 40 for x in results)
      print(f'{source}, {name}: {n} of {len(asked)} are in the format, and end')
      print(f'  {asked[0][0]["content"]} {results[0].output!r}')


def dpo():
  held_out = make('comparisons', 'train[95%:]')
  train(
    f'dpo.gin lora.gin --init-from {MODEL} --data comparisons.jsonl '
    '-p steps=40 -p cosine.max_value=1e-4 -p preference_inputs.length=256 '
    '-p train.eval_steps=None',
    'run',
  )
  for source in (MODEL, 'run'):
    lm = jaxlm.load(source)
    chosen, rejected = (
      [row.sum() for row in lm.score([x['prompt'] + x[name] for x in held_out])]
      for name in ('chosen', 'rejected')
    )
    share = np.greater(chosen, rejected).mean()
    print(
      f'{source}: {share:.1%} of {len(held_out)} chosen replies are likelier'
    )


def grpo():
  from matplotlib import pyplot

  make('sums', 'train[:1]')
  hybrid = (
    '-p DecoderLM.attention=[@GatedDeltaNet,@CausalAttention] --steps 450'
  )
  figure, axes = pyplot.subplots(figsize=(6, 3.2), layout='constrained')
  for name, more in (('Transformer', ''), ('Hybrid', hybrid)):
    template = "-p chat_inputs.template='sums.jinja'"
    train(f'sums_sft.gin --data sums.jsonl {template} {more}', 'start' + name)
    train(f'sums_grpo.gin --data sums.jsonl --init-from start{name}', name)
    lines = pathlib.Path(name, 'metrics.jsonl').read_text().splitlines()
    rows = [row for row in map(json.loads, lines) if 'reward' in row]
    points = [
      (x['step'], 100 * x['reward']) for x in rows if x['mode'] == 'eval'
    ]
    gap = max(row.get('log_prob_gap', 0) for row in rows)
    print(
      f'{name}: from {points[0][1]:.1f}% to {points[-1][1]:.1f}%; gap {gap:.1e}'
    )
    axes.plot(*zip(*points, strict=True), marker='.', label=name)
  axes.set(xlabel='GRPO step', ylabel='Held-out sums right, %', ylim=(0, 100))
  axes.spines[['top', 'right']].set_visible(False)
  axes.legend(frameon=False)
  figure.savefig(ROOT / 'docs' / 'grpo.png', dpi=110)


if __name__ == '__main__':
  recipe = {f.__name__: f for f in (lora, dpo, grpo)}[sys.argv[1]]
  with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    shutil.copytree(ROOT / 'examples', folder, dirs_exist_ok=True)
    recipe()
