"""Post-training with the shipped gin files. A job is a file of JSON."""

import itertools
import json
import pathlib
import time

import gin
import jax
import measure

from jaxlm import config
from jaxlm import layers as tl
from jaxlm.core import passes, tree
from jaxlm.training import trainer_lib


def _start(job, files, inputs, settings):
  """A Loop that has taken one step."""
  config.parse(files, [])
  settings |= {
    f'{inputs}.data': job['data'],
    'trainer_lib.train.init_checkpoint': job['model'],
    'trainer_lib.train.compute_dtype': job['dtype'],
  }
  for name, value in settings.items():
    gin.bind_parameter(name, value)
  config.parse([], job['bindings'])
  return trainer_lib.train(None, steps=1, eval_steps=1, eval_frequency=0)


def _rates(loop, n_steps, count):
  """Tokens per second in each step, where `count` gives a batch's tokens."""
  [task], counts, starts = loop.tasks, [], []
  next_batch = task.next_batch

  def counted():
    with passes.scratch():  # Or the next step would copy them.
      jax.block_until_ready(tl.named(loop.model, but=others))
    starts.append(time.perf_counter())
    counts.append(count(batch := next_batch()))
    return batch

  names = list(tree.signatures(loop.model))
  last = [x for x in names if 'lora' in x] or names
  others = set(names) - {last[-1]}  # One that trains shows when a step ends.
  task.next_batch = counted
  loop.run(n_steps + 2)
  steps = zip(counts, itertools.pairwise(starts), strict=False)
  return [n / (end - start) for n, (start, end) in steps][1:]


def lora(path):
  job = json.loads(pathlib.Path(path).read_text())
  settings = {
    'chat_inputs.batch_size': job['rows'],
    'chat_inputs.length': job['length'],
  }
  loop = _start(job, ['sft.gin', 'lora.gin'], 'chat_inputs', settings)
  return _rates(loop, job['steps'], lambda x: int((x.segments > 0).sum()))


def variety(texts):
  return [len(set(text)) for text in texts]


def grpo(path):
  job = json.loads(pathlib.Path(path).read_text())
  settings = {
    'Rollouts.reward': variety,
    'Rollouts.n_prompts': job['prompts'],
    'Rollouts.group_size': job['group'],
    'Rollouts.max_new_tokens': job['new_tokens'],
    'rollout_inputs.max_prompt_tokens': 2 * job['prompt_tokens'] + 8,
  }
  loop = _start(job, ['grpo.gin'], 'rollout_inputs', settings)
  # No setting lets a completion go past the end token, as TRL's are made to.
  loop.tasks[0].labeled_data._sampler.stop.clear()
  n_tokens = job['prompts'] * job['group'] * job['new_tokens']

  def count(batch):
    assert batch[2].sum() == n_tokens, 'A completion ended early.'
    return n_tokens

  return _rates(loop, job['steps'], count)


if __name__ == '__main__':
  measure.serve(lora, grpo)
