"""Post-training with TRL's trainers. A job is a file of JSON."""

import itertools
import json
import os
import pathlib
import tempfile
import time

os.environ['HF_HUB_DISABLE_TELEMETRY'] = '1'

import datasets
import measure
import peft
import transformers
import trl


def _read(path):
  job = json.loads(pathlib.Path(path).read_text())
  lines = pathlib.Path(job['data']).read_text().splitlines()
  return job, list(map(json.loads, lines))


def _rates(job, records, classes, options, weights, count, **arguments):
  """Tokens per second in each step, where `count` gives a batch's tokens."""
  (trainer_class, config_class), counts, ends = classes, [0], []

  class Counting(trainer_class):
    def compute_loss(self, model, inputs, *rest, **named):
      counts[-1] += int(count(inputs))
      return super().compute_loss(model, inputs, *rest, **named)

  class Clock(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
      ends.append(time.perf_counter())
      counts.append(0)

  common = dict(
    max_steps=1 + job['steps'],
    use_cpu=True,
    bf16=job['dtype'] == 'bfloat16',
    model_init_kwargs={'dtype': job['weights'] or weights},
    pad_to_multiple_of=None,  # Its default of 128 only helps a GPU.
    report_to='none',
    save_strategy='no',
    logging_strategy='no',
    disable_tqdm=True,
  )
  with tempfile.TemporaryDirectory() as folder:
    Counting(
      job['model'],
      args=config_class(folder, **common | options | job['options']),
      train_dataset=datasets.Dataset.from_list(records),
      callbacks=[Clock()],
      **arguments,
    ).train()
  steps = zip(counts[1:-1], itertools.pairwise(ends), strict=True)
  return [n / (end - start) for n, (start, end) in steps]


def _real_tokens(batch):
  if 'attention_mask' in batch:
    return batch['attention_mask'].sum()
  # Padding has position 0, as has the token before each position 1.
  positions = batch['position_ids']
  return (positions > 0).sum() + (positions == 1).sum()


def lora(path):
  job, records = _read(path)
  if job['loss'] == 'completion':
    chats = (x['messages'] for x in records)
    records = [{'prompt': x[:-1], 'completion': x[-1:]} for x in chats]
  options = dict(
    per_device_train_batch_size=job['conversations'],
    assistant_only_loss=job['loss'] == 'assistant',
    learning_rate=1e-4,
    max_length=None,
  )
  adapter = peft.LoraConfig(
    task_type='CAUSAL_LM', r=8, lora_alpha=32, target_modules='all-linear'
  )
  return _rates(
    job,
    records,
    (trl.SFTTrainer, trl.SFTConfig),
    options,
    job['dtype'],
    _real_tokens,
    peft_config=adapter,
  )


def variety(completions, **_):
  return [float(len(set(text))) for text in completions]


def grpo(path):
  job, records = _read(path)
  options = dict(
    per_device_train_batch_size=job['prompts'] * job['group'],
    num_generations=job['group'],
    max_completion_length=job['new_tokens'],
    generation_kwargs={'min_new_tokens': job['new_tokens']},
  )

  def count(batch):
    mask = batch['completion_mask']
    assert (mask.sum(1) == job['new_tokens']).all(), 'A completion ended early.'
    return mask.sum()

  classes = trl.GRPOTrainer, trl.GRPOConfig
  return _rates(
    job, records, classes, options, 'float32', count, reward_funcs=variety
  )


if __name__ == '__main__':
  measure.serve(lora, grpo)
