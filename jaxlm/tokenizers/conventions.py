"""How a model uses its tokenizer, apart from the vocabulary."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Conventions:
  """The special ids and settings with which a model uses its tokenizer.

  They are stored with the tokenizer, in run folders and in prepared data.

  Attributes:
    prefix: The ids that open every text, such as Llama's <s>.
    start_token: The id from which a model continues an empty text.
    end_token: The id that follows each document.
    config: transformers' tokenizer_config.json, with the special tokens, the
      added tokens and the chat template that the files beside it hold.
    sentencepiece: In base64, a tokenizer.model that came with a tokenizer.json.
      llama.cpp's converter takes its scores from there.
    suffix: The ids that close an encoder's source, such as T5's </s>.
  """

  prefix: Sequence[int] = ()
  start_token: int | None = None
  end_token: int | None = None
  config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  sentencepiece: str | None = None
  suffix: Sequence[int] = ()

  def __post_init__(self) -> None:
    for name in ('prefix', 'suffix'):  # JSON gives lists.
      object.__setattr__(self, name, tuple(getattr(self, name)))

  def given(self) -> dict[str, Any]:
    """Returns the fields that differ from their defaults."""
    defaults = vars(Conventions())
    return {k: v for k, v in vars(self).items() if v != defaults[k]}
