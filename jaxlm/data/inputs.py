"""The streams of an experiment."""

from collections.abc import Callable, Iterable

from jaxlm.shapes import Tree

Stream = Callable[[int], Iterable[Tree]]


class Inputs:
  """Functions from the number of devices to an iterable of batches."""

  def __init__(
    self,
    train_stream: Stream,
    eval_stream: Stream | None = None,
    train_eval_stream: Stream | None = None,
  ) -> None:
    if not callable(train_stream):
      raise ValueError(
        'Inputs takes functions of the number of devices, such as '
        '`lambda _: batches`.'
      )
    self.train_stream = train_stream
    self.eval_stream = eval_stream or train_stream
    self.train_eval_stream = train_eval_stream or train_stream
