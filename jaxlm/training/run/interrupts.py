"""Lets a step finish, on all hosts, before the process is stopped."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxlm import hosts
from jaxlm.checkpoints import cleanup


class Signals:
  """A request to stop that any host has had. All learn of it at one step.

  Attributes:
    number: The first signal, or 0.
    output_error: Why stdout or stderr could not be written, or None.
  """

  def __init__(self) -> None:
    self.number = 0
    self.output_error: OSError | None = None
    self._vote: Any = 0

  def _request(self) -> int:
    """The signal by which the other hosts are to stop, or 0."""
    if self.number == signal.SIGINT:
      return signal.SIGINT
    # Under nohup they would ignore a SIGHUP.
    return signal.SIGTERM if self.number or self.output_error else 0

  def poll(self) -> bool:
    """Among hosts the answer is one call old, so that nobody has to wait."""
    if not hosts.are_several():
      return bool(self._request())
    last, self._vote = self._vote, hosts.start_max(self._request())
    return bool(last)

  def agree(self) -> bool:
    """The answer as of now."""
    agreed = max(hosts.gather(self._request()))
    if not self._request():
      self.number = agreed
    return bool(agreed)


class _Output:
  """A text stream that records a failure to write, where it would raise."""

  def __init__(self, stream: Any, signals: Signals) -> None:
    self._stream, self._signals = stream, signals

  def write(self, text: str) -> int:
    self._attempt(self._stream.write, text)
    return len(text)

  def flush(self) -> None:
    self._attempt(self._stream.flush)

  def _attempt(self, method: Callable[..., Any], *arguments: Any) -> None:
    try:
      method(*arguments)
    except OSError as error:
      self._signals.output_error = error

  def __getattr__(self, name: str) -> Any:
    return getattr(self._stream, name)


@contextlib.contextmanager
def deferred() -> Iterator[Signals]:
  """Holds back a request to stop until the block ends, and then obeys it.

  That is SIGINT, SIGTERM, SIGHUP, or a failure to write to stdout or stderr,
  as when a pipe is closed. A second SIGINT or SIGTERM is not held back.
  """
  signals = Signals()
  handlers: dict[int, Any] = {}

  def defer(number: int, frame: Any) -> None:
    signals.number = signals.number or number
    # Not SIGHUP: a terminal that closes sends one, and its shell another.
    for each in handlers.keys() & {signal.SIGINT, signal.SIGTERM}:
      signal.signal(each, handlers[each])

  with contextlib.ExitStack() as stack:
    if threading.current_thread() is threading.main_thread():
      for number in (signal.SIGINT, *cleanup.TERMINATING):
        if signal.getsignal(number) not in (None, signal.SIG_IGN):
          handlers[number] = signal.signal(number, defer)
          stack.callback(signal.signal, number, handlers[number])
      for name in ('stdout', 'stderr'):
        if stream := getattr(sys, name):
          setattr(sys, name, _Output(stream, signals))
          stack.callback(setattr, sys, name, stream)
    yield signals
    is_agreed = signals.agree()
  is_fatal = handlers.get(signals.number) == signal.SIG_DFL
  error = None if signals.number else signals.output_error
  if is_agreed and hosts.are_several() and (is_fatal or error):
    jax.distributed.shutdown()  # Or the first to go would crash the others.
  if error:
    raise error
  if is_fatal:
    cleanup.exit_by(signals.number)
  if signals.number:
    signal.raise_signal(signals.number)
