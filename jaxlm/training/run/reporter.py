"""Progress and metrics, to stderr, metrics.jsonl and TensorBoard."""

import contextlib
import json
import logging
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from rich import console, progress

from jaxlm import hosts
from jaxlm.checkpoints.runs import Run
from jaxlm.training.history import History

FILE = 'metrics.jsonl'
_RESERVED = 'step', 'mode', 'task', 'sample'  # Of a row's fields.
_console = console.Console(
  stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True
)


def say(text: str) -> None:
  if hosts.is_chief():
    _console.print(text)


class _SayOnce(logging.Handler):
  """Passes on what the kernels log, which they do for every layer."""

  def __init__(self) -> None:
    super().__init__()
    self._said: set[str] = set()

  def emit(self, record: logging.LogRecord) -> None:
    if (message := record.getMessage()) not in self._said:
      self._said.add(message)
      say(message)


class Reporter:
  """Keeps a run's History. Host 0 writes it out, if there is a run folder."""

  def __init__(self, run: Run | None) -> None:
    self.history = History()
    self._run = run
    self._boards: dict[str, Any] = {}
    self._handler = _SayOnce()
    self._bar: progress.Progress | None = None
    self._kept: list[str] | None = []

  def rewind(self, step: int) -> None:
    """Reloads the history up to `step`; the next write drops any after it."""
    assert self._run is not None
    self.history.clear()
    self._kept = []
    for line in (self._run.read_text(FILE) or '').split('\n'):
      with contextlib.suppress(ValueError):  # A kill can cut the last line.
        row = json.loads(line)
        if row['step'] <= step:
          self._remember(row)
          self._kept.append(line + '\n')

  @contextlib.contextmanager
  def session(self, first: int, last: int) -> Iterator[None]:
    """Shows a bar over these steps, and afterwards flushes the files."""
    log = logging.getLogger('jaxlm')
    columns = (
      progress.BarColumn(),
      progress.MofNCompleteColumn(),
      progress.TimeRemainingColumn(),
      progress.TextColumn('{task.description}'),
    )
    self._bar = progress.Progress(
      *columns,
      console=_console,
      transient=True,
      refresh_per_second=4,
      redirect_stdout=False,
      disable=not (_console.is_terminal and hosts.is_chief()),
    )
    self._bar.add_task('compiling', total=last, completed=first)
    with contextlib.ExitStack() as stack:
      stack.callback(log.setLevel, log.level)
      stack.callback(log.removeHandler, self._handler)
      stack.callback(self._close_boards)
      stack.callback(setattr, log, 'propagate', log.propagate)
      log.propagate = False
      log.setLevel(logging.INFO)
      log.addHandler(self._handler)
      stack.enter_context(self._bar)
      yield

  def advance(self, step: int, loss: float) -> None:
    if self._bar is not None:
      [task] = self._bar.task_ids
      self._bar.update(task, completed=step, description=f'loss {loss:.3f}')

  def scalars(
    self, step: int, mode: str, task: str, values: Sequence[tuple[str, float]]
  ) -> None:
    """Logs metrics by their bare names, and statistics as 'training/...'."""
    named: dict[str, float] = {}
    for name, value in values:
      while name in named or name in _RESERVED:
        name += "'"
      named[name] = value
    row = {
      'step': step,
      'mode': mode,
      **({'task': task} if task else {}),
      **named,
    }
    self._remember(row)
    shown = [
      f'{k} {v:.4f}' for k, v in named.items() if not k.startswith('training/')
    ]
    if rate := named.get('training/tokens per second'):
      shown.append(f'{rate:,.0f} tokens/s')
    if use := named.get('training/MFU'):
      shown.append(f'{use:.1%} MFU')
    say(f'step {step:>6}  {f"{mode} {task}":<6} {"  ".join(shown)}')
    if board := self._write(row):
      board.scalars(step, {_full_name(k): v for k, v in named.items()})

  def sample(self, step: int, text: str) -> None:
    say(f'step {step:>6}  sample {text!r}')
    if board := self._write({'step': step, 'mode': 'eval', 'sample': text}):
      # TensorBoard reads Markdown, in which an indent keeps text as it is.
      board.text(step, 'sample', textwrap.indent(text, '    '))

  def histograms(self, step: int, arrays: Mapping[str, Any]) -> None:
    for name, values in arrays.items() if self._run else ():
      values = hosts.fetch(values).astype(np.float32)
      if hosts.is_chief():
        self._board('train', step).histogram(step, name, values)

  def _remember(self, row: dict[str, Any]) -> None:
    for name, value in row.items():
      if name not in _RESERVED:
        self.history.append(row['mode'], _full_name(name), row['step'], value)

  def _write(self, row: dict[str, Any]) -> Any:
    """Appends to metrics.jsonl, and returns the row's TensorBoard writer."""
    if self._run is None or not hosts.is_chief():
      return None
    if self._kept is not None:
      self._run.write_text(FILE, ''.join(self._kept))
      self._kept = None
    self._run.append_text(FILE, json.dumps(row) + '\n')
    return self._board(
      os.path.join(row.get('task', ''), row['mode']), row['step']
    )

  def _board(self, name: str, step: int) -> Any:
    from jaxlm.training.run.event_file import EventFile  # It is slow to import.

    assert self._run is not None
    if name not in self._boards:
      self._boards[name] = EventFile(self._run.path / name, step)
    return self._boards[name]

  def _close_boards(self) -> None:
    while self._boards:
      self._boards.popitem()[1].close()


def _full_name(name: str) -> str:
  return name if name.startswith('training/') else f'metrics/{name}'
