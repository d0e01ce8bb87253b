"""Tests, times and tunes jaxlm on one GPU, in parts of under 8 minutes.

A race tries the library's default against other choices, and names the winner.
What fails, or does not fit in its part's time, is reported and passed over.
TINY=1 in the environment rehearses it all at sizes that suit a CPU.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

from racing import WORKERS
from workers.measure import LLAMA, LLAMA_BATCH, TINY

SECONDS = 460
ROOT = WORKERS.parents[1]
# An H100's dense bfloat16 FLOP/s by its data sheet, and the bytes/s of a copy.
PEAK_FLOPS, BANDWIDTH = 989e12, 3.0e12


class Part:
  """Runs processes until its time is up."""

  def __init__(self, args):
    self.args, self.end = args, time.monotonic() + SECONDS
    self.is_complete = True

  def execute(self, command, **options):
    """The finished process, or None if time ran out."""
    try:
      left = max(self.end - time.monotonic(), 0)
      done = subprocess.run(command, timeout=left, text=True, **options)
    except subprocess.TimeoutExpired:
      print('  Out of time.', flush=True)
      done = None
    self.is_complete &= done is not None and not done.returncode
    return done

  def test(self, *paths):
    marks = 'accelerator and not pretrained' + ' and not slow' * TINY
    pytest = [sys.executable, '-m', 'pytest', '-q', '-m', marks, *paths]
    self.execute([*pytest, '-n', 'auto', '--dist', 'worksteal'], cwd=ROOT)

  def rate(self, name, command, note=lambda rate: ''):
    """Prints and returns a worker's tokens a second; None if it gave none."""
    worker, *arguments = command.split()
    python = self.args.torch if worker == 'pytorch.py' else sys.executable
    print(f'  {name:32}', end='', flush=True)
    if not os.path.exists(python):
      print(f'  Skipped: {python} is not installed.')
      return None
    line = [python, WORKERS / worker, *arguments]
    if (done := self.execute(line, capture_output=True)) is None:
      return None
    if done.returncode:
      print(f'  Failed:\n{done.stderr[-2000:]}', flush=True)
      return None
    readings, megabytes = json.loads(done.stdout.splitlines()[-1])
    rate = statistics.median(readings)
    memory = f'{megabytes:9,.0f} MB' if megabytes else ''
    print(f'{rate:12,.1f} tokens/s{memory}  {note(rate)}', flush=True)
    return rate

  def race(self, default, **others):
    """Each of `others` is a worker's command."""
    entries = {'default': default} | others
    rates = {name: self.rate(name, line) for name, line in entries.items()}
    if rates['default']:
      winner = max(rates, key=lambda name: rates[name] or 0)
      print(f'  Winner: {winner}, {rates[winner] / rates["default"]:.2f}x.')

  def choices(self, command, *choices):
    self.race(command, **{x: f'choices.py {x} {command}' for x in choices})


def against(peer, target):
  return lambda x: (
    f'{x / peer:.2f}x its rate; must be {target}x' if peer else ''
  )


def llama_weights():
  d, share = LLAMA['d_model'], LLAMA['n_kv_heads'] / LLAMA['n_heads']
  block = d * (2 * d * (1 + share) + 3 * LLAMA['d_ff'])
  return LLAMA['n_layers'] * block + LLAMA['vocab_size'] * d


def reformer(dtype='tensorfloat32', times=1):
  length = (512 if TINY else 65536) * times
  return f'trax_api.py reformer jaxlm {dtype} {length}'


def kernel_tests(part):
  part.test(
    'tests/kernels', 'tests/layers', 'tests/optimizers', 'tests/transforms'
  )


def model_tests(part):
  part.test('tests/models', 'tests/decoding', 'tests/importers')


def gpt2(part):
  peer = part.rate('PyTorch, compiled', 'pytorch.py gpt2')
  part.rate('Train', 'large.py gpt2', against(peer, 1.05))
  part.rate('Train on packed rows', 'large.py gpt2 packed', against(peer, 1.05))


def llama(part):
  # Attention counts for its causal half.
  attention = LLAMA['n_layers'] * LLAMA['d_model'] * LLAMA_BATCH[1]
  flops, n_bytes = 6 * (llama_weights() + attention), 2 * llama_weights()
  part.rate(
    'Train',
    'large.py llama_train',
    lambda x: f"{x * flops / PEAK_FLOPS:.0%} of an H100's FLOP/s; must be 52%",
  )
  part.rate('transformers, decode', 'pytorch.py llama_decode')
  part.rate(
    'Decode',
    'large.py llama_decode',
    lambda x: (
      f"{x * n_bytes / BANDWIDTH:.0%} of an H100's bytes/s; must be 45%"
    ),
  )


def long_rows(part):
  own = reformer()
  length = own.split()[-1]
  peer = part.rate('transformers', f'pytorch.py reformer float32 {length}')
  part.rate('Train a ReformerLM', own, against(peer, 2))
  part.rate('In bfloat16', reformer('bfloat16'))
  longest = reformer('bfloat16', 16)
  part.rate('16 times as long', longest, lambda _: 'must be under 16,000 MB')


def training_race(part):
  chunks = 'log2-logits=28', 'log2-logits=31'
  part.choices('large.py gpt2', 'cublas', 'separate-products', *chunks)


def kernel_race(part):
  kernels = ['blockwise'] + ['cudnn_varlen'] * (not TINY)
  command = 'large.py gpt2 packed'
  part.race(command, **{name: f'{command} {name}' for name in kernels})


def decoding_race(part):
  options = 'cublas', 'loops-in-graphs', 'separate-products'
  part.choices('large.py llama_decode', *options, 'stride=1', 'stride=32')


def band_race(part):
  sizes = 'block=32', 'block=128', 'log2-scores=24', 'log2-scores=28'
  part.choices(reformer(), *sizes, 'cublas')


def main():
  steps = (
    *(kernel_tests, model_tests, gpt2, llama, long_rows),
    *(training_race, kernel_race, decoding_race, band_race),
  )
  parts = {f.__name__: f for f in steps}
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--only', nargs='+', choices=parts, default=list(parts))
  torch = ROOT / '.peers/torch/bin/python'
  parser.add_argument('--torch', default=torch, metavar='PYTHON')
  args = parser.parse_args()
  os.environ['NO_GCE_CHECK'] = 'true'
  incomplete = []
  for name in args.only:
    print(f'\n{name}', flush=True)
    parts[name](part := Part(args))
    incomplete += [] if part.is_complete else [name]
  sys.exit(f'Not complete: {", ".join(incomplete)}.' if incomplete else 0)


if __name__ == '__main__':
  main()
