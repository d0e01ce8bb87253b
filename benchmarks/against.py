"""Times the main table's eight workloads in this checkout and in another.

`python benchmarks/against.py OTHER --text tinyshakespeare.txt`

A process for each checkout stays alive, and they take turns at each repetition,
since a shared machine changes speed from one minute to the next.
"""

import argparse
import contextlib
import importlib
import os
import pathlib
import statistics
import subprocess
import sys
import time

from main_races import GPT2
from racing import WORKERS, ask

ROOT = pathlib.Path(__file__).resolve().parents[1]
# Each worker's command, and how often it is repeated.
WORKLOADS = {
  '1. autoregressive_sample': ('trax_api sample jaxlm', 50),
  '1. autoregressive_sample_stream': ('trax_api stream jaxlm', 50),
  '1. generate': ('native generate', 50),
  '2. generate': (f'native pretrained {GPT2}', 6),
  '3. int8': (f'native narrow {GPT2} 1 float32 int8', 6),
  '4. int8, batch 16': (f'native narrow {GPT2} 16 float32 int8', 4),
  '5. autoregressive_sample': ('trax_api sample jaxlm sparse', 8),
  '6. Trainer, float32': ('trax_api train jaxlm float32', 4),
  '7. Trainer': ('trax_api reformer jaxlm float32 16384 256', 4),
  '8. jaxlm train': ('native.py shakespeare', 2),
}


def serve(module, function, *arguments):
  """Prints the seconds of one repetition for each line that comes in."""

  def rates(work, *unused):
    for _ in sys.stdin:
      start = time.perf_counter()
      work()
      print(time.perf_counter() - start, flush=True)
    sys.exit()

  sys.path.insert(0, str(WORKERS))
  importlib.import_module('measure').rates = rates
  getattr(importlib.import_module(module), function)(
    *(int(x) if x.isdigit() else x for x in arguments)
  )


@contextlib.contextmanager
def timer(checkout, command, text):
  """Gives a function that returns the seconds of one more repetition."""
  env = {'PYTHONPATH': str(checkout), 'NO_GCE_CHECK': 'true'}

  def whole_process():
    os.environ.update(env)
    return ask(sys.executable, command, text)[1]

  if 'shakespeare' in command:
    yield whole_process
    return
  with subprocess.Popen(
    [sys.executable, ROOT / 'benchmarks/against.py', 'serve', *command.split()],
    stdin=subprocess.PIPE,
    stdout=subprocess.PIPE,
    text=True,
    env=os.environ | env,
  ) as worker:

    def repeat():
      print(file=worker.stdin, flush=True)
      return float(worker.stdout.readline())

    repeat()  # It compiles.
    yield repeat


def main():
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('other', type=pathlib.Path, help='another checkout')
  parser.add_argument(
    '--text', type=pathlib.Path, default='tinyshakespeare.txt'
  )
  parser.add_argument('--rows', default='12345678')
  args = parser.parse_args()
  other, text = args.other.resolve(), args.text.resolve()
  os.chdir(
    WORKERS
  )  # From the root, `python -m jaxlm` would find this checkout.
  print(f'{"Median seconds":32} {"other":>8} {"this":>8}  speed')
  for name, (command, n) in WORKLOADS.items():
    if name[0] not in args.rows:
      continue
    with (
      timer(other, command, text) as theirs,
      timer(ROOT, command, text) as ours,
    ):
      seconds = {theirs: [], ours: []}
      for i in range(n):
        for run in (ours, theirs) if i % 2 else (theirs, ours):
          seconds[run].append(run())
    before, now = map(statistics.median, seconds.values())
    print(
      f'{name:32} {before:8.3f} {now:8.3f}  {before / now:.2f}x', flush=True
    )


if __name__ == '__main__':
  serve(*sys.argv[2:]) if sys.argv[1:2] == ['serve'] else main()
