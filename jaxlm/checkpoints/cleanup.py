"""Removes half-written files, also when a signal ends the process."""

import contextlib
import os
import pathlib
import shutil
import signal
import threading
from collections.abc import Iterator
from typing import Any

# Signals that end a process with no exception. Windows has no SIGHUP.
TERMINATING = [s for s in signal.Signals if s.name in ('SIGTERM', 'SIGHUP')]
# By process id, since a forked worker must not remove its parent's.
_pending: list[tuple[int, pathlib.Path]] = []


@contextlib.contextmanager
def removing(path: pathlib.Path) -> Iterator[None]:
  """Removes a file or a folder after the block, or before SIGTERM or SIGHUP.

  A signal that the program ignores or handles itself is left to it.
  """
  with contextlib.ExitStack() as stack:
    if threading.current_thread() is threading.main_thread():
      for number in TERMINATING:
        if signal.getsignal(number) == signal.SIG_DFL:
          signal.signal(number, _remove_all_and_exit)
          stack.callback(signal.signal, number, signal.SIG_DFL)
    _pending.append((os.getpid(), path))
    stack.callback(_pending.remove, (os.getpid(), path))
    stack.callback(_remove, path)
    yield


def exit_by(number: int) -> None:
  """Ends the process as a signal with no handler does."""
  signal.signal(number, signal.SIG_DFL)
  signal.raise_signal(number)
  os._exit(128 + number)  # A container's first process is immune to it.


def _remove(path: pathlib.Path) -> None:
  shutil.rmtree(path, ignore_errors=True)
  with contextlib.suppress(OSError):
    path.unlink()


def _remove_all_and_exit(number: int, frame: Any) -> None:
  # An exception could be swallowed, as it is in a garbage collector's callback.
  for process, path in list(_pending):
    if process == os.getpid():
      _remove(path)
  exit_by(number)
