"""The streams of an experiment."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm.shapes import Tree
from jaxlm.tokenizers import Tokenizer

Stream = Callable[[int], Iterable[Tree]]


class Packed(NamedTuple):
  """A batch whose rows hold several documents, which do not see each other."""

  inputs: Any
  targets: Any
  weights: Any
  segments: Any  # Changes value where a document begins.


class Inputs:
  """Functions from the number of devices to an iterable of batches."""

  # Hashes and settings that a resumed run must have too, besides gin's.
  identity: Mapping[str, Any] = {}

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


class TokenInputs(Inputs):
  """Inputs for a language model, which know their tokenizer.

  Attributes:
    tokenizer: What made the ids.
    end_token: The id that follows each document, if any.
    control_codes: The ids that open rows.
    tokens_per_byte: For reporting bits per byte, if it is known.
  """

  tokenizer: Tokenizer
  end_token: int | None = None
  control_codes: Sequence[int] = ()
  tokens_per_byte: float | None = None
