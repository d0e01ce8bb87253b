"""Lets a step finish before a signal ends the process."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
  """Holds back the first SIGINT or SIGTERM until the block ends."""
  received: list[int] = []
  handlers: dict[int, Any] = {}

  def restore() -> None:
    for number, handler in handlers.items():
      signal.signal(number, handler)

  def defer(number: int, frame: Any) -> None:
    received.append(number)
    restore()

  if threading.current_thread() is threading.main_thread():
    for number in (signal.SIGINT, signal.SIGTERM):
      if signal.getsignal(number) not in (None, signal.SIG_IGN):
        handlers[number] = signal.signal(number, defer)
  try:
    yield received
  finally:
    restore()
  if received:
    signal.raise_signal(received[0])
