"""Contestants take turns, so that a noisy machine treats them alike."""

import dataclasses
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

import huggingface_hub.constants
from workers import measure

WORKERS = pathlib.Path(__file__).parent / 'workers'


@dataclasses.dataclass
class Contestant:
  name: str
  python: str
  command: str
  rivals: dict[str, float] = dataclasses.field(default_factory=dict)  # Targets.
  readings: list[float] = dataclasses.field(default_factory=list)
  losses: list[float] = dataclasses.field(default_factory=list)
  megabytes: float = 0
  # A step's bytes and operations for each token, and the dtype of its products.
  work: tuple[float, float, str] | None = None
  notes: list[str] = dataclasses.field(default_factory=list)

  @property
  def median(self):
    return statistics.median(self.readings)

  @property
  def figures(self):
    digits = int(self.median < 100)
    return '{0:,.{3}f} ({1:,.{3}f}-{2:,.{3}f})'.format(
      self.median, min(self.readings), max(self.readings), digits
    )

  def doing(self, *work):
    self.work = work
    return self


def ours(name, command, **rivals):
  return Contestant(name, sys.executable, command, rivals)


def execute(command, cache=None):
  """Returns a process's output, seconds and peak megabytes."""
  with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
    env = os.environ | {
      'NO_GCE_CHECK': 'true',
      'XDG_CACHE_HOME': cache or folder,
      'HF_HOME': huggingface_hub.constants.HF_HOME,  # Or it would move too.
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


def ask(python, command, *more):
  """A worker's result, and its process's seconds and peak megabytes."""
  worker, *arguments = command.split()
  output, seconds, megabytes = execute(
    [python, WORKERS / worker, *arguments, *more]
  )
  result, on_device = json.loads(output.splitlines()[-1])
  return result, seconds, on_device or megabytes


def race(title, contestants, rounds, text=None):
  """With a `text`, the reading is the whole process's seconds; else a rate."""
  print(f'\n{title}')
  present = {c.name: c for c in contestants if os.path.exists(c.python)}
  for _ in range(rounds):
    for c in present.values():
      result, seconds, megabytes = ask(
        c.python, c.command, *[text] * bool(text)
      )
      c.readings += [seconds] if text else result
      c.losses += [result] if text else []
      c.megabytes = max(c.megabytes, megabytes)

  for c in contestants:
    if not c.readings:
      print(f'  {c.name:36} skipped: {c.python} is not installed')
      continue
    c.notes += [f'loss {max(c.losses):.3f}'] if text else []
    for name in filter(present.__contains__, c.rivals):
      ratio = (c.median / present[name].median) ** (-1 if text else 1)
      target = c.rivals[name]
      met = ratio >= target and max(c.losses, default=0) <= measure.TARGET_LOSS
      c.notes.append(
        f'{ratio:.2f}x {name}' + f' (MISSES {target}x)' * (not met)
      )
    print(
      f'  {c.name:36} {c.figures:>24} {c.megabytes:6,.0f} MB  '
      + ', '.join(c.notes),
      flush=True,
    )
  return title, list(present.values())
