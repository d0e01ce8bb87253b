"""Runs jaxlm beside the installed peers, and prints ratios and memory.

Each reading is a process of its own, and the contestants take turns, so that a
noisy machine treats them alike. docs/performance.md describes the workloads.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import os
import pathlib
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time

from workers import measure

HERE = pathlib.Path(__file__).parent


@dataclasses.dataclass
class Contestant:
  name: str
  python: str
  command: str
  rivals: dict[str, float] = dataclasses.field(default_factory=dict)  # Targets.
  readings: list[float] = dataclasses.field(default_factory=list)
  losses: list[float] = dataclasses.field(default_factory=list)
  megabytes: float = 0


def execute(command, cache=None):
  """Returns a process's output, seconds and peak megabytes."""
  with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
    env = os.environ | {
      'NO_GCE_CHECK': 'true',
      'XDG_CACHE_HOME': cache or folder,
    }
    start = time.perf_counter()
    with subprocess.Popen(
      command, stdout=subprocess.PIPE, stderr=log, env=env
    ) as p:
      output = p.stdout.read()
      _, status, usage = os.wait4(p.pid, 0)
    seconds = time.perf_counter() - start
    if status:
      log.seek(0)
      sys.exit(f'{command} failed:\n{log.read().decode()}')
  return (
    output,
    seconds,
    usage.ru_maxrss / (1e6 if sys.platform == 'darwin' else 1e3),
  )


def race(title, contestants, rounds, text=None):
  """With a `text`, the reading is the whole process's seconds; else a rate."""
  print(f'\n{title}')
  present = {c.name: c for c in contestants if os.path.exists(c.python)}
  for _ in range(rounds):
    for c in present.values():
      worker, *arguments = c.command.split()
      command = [c.python, HERE / 'workers' / worker, *arguments]
      output, seconds, megabytes = execute(
        [*command, text] if text else command
      )
      result = json.loads(output.splitlines()[-1])
      c.readings += [seconds] if text else result
      c.losses += [result] if text else []
      c.megabytes = max(c.megabytes, megabytes)

  for c in contestants:
    if not c.readings:
      print(f'  {c.name:36} skipped: {c.python} is not installed')
      continue
    median, digits = statistics.median(c.readings), 1 if text else 0
    spread = f'({min(c.readings):,.{digits}f}-{max(c.readings):,.{digits}f})'
    notes = [f'loss {max(c.losses):.3f}'] if text else []
    for name in filter(present.__contains__, c.rivals):
      ratio = (median / statistics.median(present[name].readings)) ** (
        -1 if text else 1
      )
      met = (
        ratio >= c.rivals[name]
        and max(c.losses, default=0) <= measure.TARGET_LOSS
      )
      verdict = 'meets' if met else 'MISSES'
      notes.append(f'{ratio:.2f}x {name} ({verdict} {c.rivals[name]}x)')
    print(
      f'  {c.name:36} {median:7,.{digits}f} {spread:15} '
      f'{c.megabytes:6,.0f} MB  ' + ', '.join(notes)
    )


def decode(args):
  ours = {'Trax': 6}
  contestants = [
    Contestant('Trax', args.trax, 'trax_api.py sample trax'),
    Contestant(
      'jaxlm autoregressive_sample',
      sys.executable,
      'trax_api.py sample jaxlm',
      ours,
    ),
    Contestant(
      'jaxlm autoregressive_sample_stream',
      sys.executable,
      'trax_api.py stream jaxlm',
      ours,
    ),
    Contestant(
      'jaxlm.load(...).generate', sys.executable, 'native.py generate', ours
    ),
  ]
  race('Decode, tokens/s', contestants, args.rounds)


def train(args):
  contestants = [
    Contestant('Trax', args.trax, 'trax_api.py train trax float32')
  ]
  for dtype, target in (('float32', 2.2), ('bfloat16', 3)):
    peer = f'PyTorch {dtype}'
    ours = {'Trax': target, peer: 1}
    contestants += [
      Contestant(peer, args.torch, f'pytorch.py train {dtype}'),
      Contestant(
        f'jaxlm train, {dtype}',
        sys.executable,
        f'native.py train {dtype}',
        ours,
      ),
      Contestant(
        f'jaxlm Trainer, {dtype}',
        sys.executable,
        f'trax_api.py train jaxlm {dtype}',
        ours,
      ),
    ]
  race('Train, tokens/s', contestants, args.rounds)


def shakespeare(args):
  title = (
    f'Tiny Shakespeare to a held-out loss of {measure.TARGET_LOSS}, seconds'
  )
  if not os.path.exists(args.text):
    print(f'\n{title}\n  skipped: there is no {args.text}; give --text')
    return
  contestants = [
    Contestant('PyTorch', args.torch, 'pytorch.py shakespeare'),
    Contestant(
      'jaxlm train', sys.executable, 'native.py shakespeare', {'PyTorch': 3.5}
    ),
  ]
  race(title, contestants, args.rounds, args.text)


def commands(args):
  print('\nCommands on quickstart.gin, seconds with an empty and a warm cache')
  with tempfile.TemporaryDirectory() as folder:
    text = pathlib.Path(folder, 'text')
    text.write_text(pathlib.Path(argparse.__file__).read_text()[:50_000])
    for name, line in {
      '--help': '--help',
      'train, 1 step': 'train quickstart.gin --steps 1 --output-dir {new}',
      'sample, 1 token': 'sample {run} --max-new-tokens 1',
      'sample, 2,000 tokens': 'sample {run} --max-new-tokens 2000',
      'eval, 50 kB': 'eval {run} --text {text}',
      'check': 'check {run}',
    }.items():
      times = []
      for i in range(2):
        paths = {
          'run': f'{folder}/run0',
          'new': f'{folder}/run{i}',
          'text': text,
        }
        words = [word.format(**paths) for word in line.split()]
        command = [sys.executable, '-m', 'jaxlm', *words]
        _, seconds, megabytes = execute(command, cache=f'{folder}/{name}')
        times.append(f'{seconds:7.2f}')
      print(f'  {name:36} {"".join(times)} {megabytes:15,.0f} MB')


def describe_machine():
  info = pathlib.Path('/proc/cpuinfo')
  model = info.exists() and re.search(r'model name\s*: (.*)', info.read_text())
  probe = 'import jax; d = jax.devices(); print(len(d), "x", d[0].device_kind)'
  devices, _, _ = execute([sys.executable, '-c', probe])
  print(
    f'{model[1] if model else platform.machine()}, {os.cpu_count()} cores; '
    f'Python {platform.python_version()}; '
    f'JAX {importlib.metadata.version("jax")} on {devices.decode().strip()}'
  )


def main():
  workloads = {f.__name__: f for f in (decode, train, shakespeare, commands)}
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--only', nargs='+', choices=workloads, default=workloads)
  parser.add_argument('--rounds', type=int, default=3)
  for peer in ('trax', 'torch'):
    default = str(HERE.parent / '.peers' / peer / 'bin' / 'python')
    parser.add_argument(f'--{peer}', default=default, metavar='PYTHON')
  parser.add_argument('--text', default='tinyshakespeare.txt')
  args = parser.parse_args()
  describe_machine()
  for name in args.only:
    workloads[name](args)


if __name__ == '__main__':
  main()
