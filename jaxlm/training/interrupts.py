"""Lets a step finish, on all hosts, before a signal ends the process."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax

from jaxlm import hosts


class Signals:
  """A signal that any host has received. All hosts learn of it at one step."""

  def __init__(self) -> None:
    self.number = 0
    self._vote: Any = 0

  def poll(self) -> bool:
    """Among hosts the answer is one call old, so that nobody has to wait."""
    if not hosts.are_several():
      return bool(self.number)
    last, self._vote = self._vote, hosts.start_max(self.number)
    return bool(last)

  def agree(self) -> bool:
    """The answer as of now."""
    agreed = max(hosts.gather(self.number))
    self.number = self.number or agreed
    return bool(agreed)


@contextlib.contextmanager
def deferred() -> Iterator[Signals]:
  """Holds back the first SIGINT or SIGTERM until the block ends."""
  signals = Signals()
  handlers: dict[int, Any] = {}

  def restore() -> None:
    for number, handler in handlers.items():
      signal.signal(number, handler)

  def defer(number: int, frame: Any) -> None:
    signals.number = number
    restore()

  if threading.current_thread() is threading.main_thread():
    for number in (signal.SIGINT, signal.SIGTERM):
      if signal.getsignal(number) not in (None, signal.SIG_IGN):
        handlers[number] = signal.signal(number, defer)
  try:
    yield signals
    is_agreed = signals.agree()
  finally:
    restore()
  if is_agreed and hosts.are_several() and handlers.get(signals.number) == 0:
    jax.distributed.shutdown()  # Or the first to go would crash the others.
  if signals.number:
    signal.raise_signal(signals.number)
