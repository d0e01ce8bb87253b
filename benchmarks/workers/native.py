"""Workloads through jaxlm's own interfaces: `jaxlm.load` and the command."""

import json
import pathlib
import subprocess
import sys
import tempfile

import measure


def _train(folder, model, *bindings):
  """Runs `jaxlm train` on a TransformerLM, and returns its logged rows."""
  sizes = [f'TransformerLM.{name} = {value}' for name, value in model.items()]
  lines = ['train.model = @TransformerLM', 'TransformerLM.dropout = 0.0']
  config = pathlib.Path(folder, 'bench.gin')
  config.write_text('\n'.join([*lines, *sizes, *bindings]))
  return _run(f'{folder}/run', config)


def _run(run, *arguments):
  command = [sys.executable, '-m', 'jaxlm', 'train', '--output-dir', run]
  subprocess.run([*command, *arguments], check=True, capture_output=True)
  log = pathlib.Path(run, 'metrics.jsonl').read_text()
  return [json.loads(line) for line in log.splitlines()]


def generate():
  import jaxlm

  with tempfile.TemporaryDirectory() as folder:
    _train(folder, measure.DECODE, 'train.steps = 1', 'train.eval_steps = 1')
    lm = jaxlm.load(f'{folder}/run')
  n = measure.DECODE_TOKENS
  return measure.rates(lambda: lm.generate([''], n), n)


def train(dtype):
  batch_size, length = measure.TRAIN_BATCH
  with tempfile.TemporaryDirectory() as folder:
    rows = _train(
      folder,
      measure.TRAIN,
      f'text_inputs.batch_size = {batch_size}',
      f'text_inputs.length = {length}',
      f'train.compute_dtype = {dtype!r}',
      'train.optimizer = @Adam',
      'train.checkpoints_at = []',
      'train.eval_steps = 1',
      'train.eval_frequency = 4',
      'train.steps = 20',
    )
  rates = [
    r['training/tokens per second'] for r in rows if r['mode'] == 'train'
  ]
  return rates[1:]  # The first step compiles.


def shakespeare(path):
  with tempfile.TemporaryDirectory() as folder:
    return _run(folder, 'shakespeare_char.gin', '--text', path)[-1]['loss']


if __name__ == '__main__':
  measure.serve(generate, train, shakespeare)
