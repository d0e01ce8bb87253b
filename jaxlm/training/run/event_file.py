"""TensorBoard's event files."""

import pathlib
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorboardX import event_file_writer, summary
from tensorboardX.proto.event_pb2 import Event, SessionLog


class EventFile:
  """A new event file in a folder, for the steps from `first_step` on.

  It writes in the caller's thread, and so raises if the disk is full.
  tensorboardX's SummaryWriter would lose its own thread, and block for good.
  """

  def __init__(self, folder: pathlib.Path, first_step: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    self._writer = event_file_writer.EventsWriter(
      str(folder / 'events'), f'.{first_step}'
    )
    # Has TensorBoard discard later steps from before a restart.
    self._add(first_step, session_log=SessionLog(status=SessionLog.START))

  def scalars(self, step: int, values: Mapping[str, float]) -> None:
    for name, value in values.items():
      self._add(step, summary=summary.scalar(name, value))
    self._writer.flush()

  def text(self, step: int, name: str, markdown: str) -> None:
    self._add(step, summary=summary.text(name, markdown))
    self._writer.flush()

  def histogram(self, step: int, name: str, values: np.ndarray) -> None:
    """Is flushed with the next scalars, since a model has many."""
    self._add(step, summary=summary.histogram(name, values, bins=64))

  def close(self) -> None:
    self._writer.close()

  def _add(self, step: int, **content: Any) -> None:
    self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
