"""A model as data, which importers and the export to transformers read."""

import abc
import dataclasses
from typing import Any

from jaxlm import config
from jaxlm import layers as tl
from jaxlm.core import passes, tree
from jaxlm.core.initialization import InitPass
from jaxlm.models.stock import tested
from jaxlm.shapes import one_token


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description(abc.ABC):
  """All that it takes to build a model, but for the mode.

  Attributes:
    vocab_size: The number of token ids.
    max_len: The longest context.
    dropout: The rate on the embeddings.
  """

  vocab_size: int
  max_len: int = 2048
  dropout: float = 0.0

  @property
  def attention_dropout(self) -> float:
    """The rate on attention weights."""
    return self.dropout

  @abc.abstractmethod
  def build(self, mode: str = 'train') -> tl.Layer:
    """The model for 'train', 'eval' or 'predict' mode, with no weights yet."""

  def weight_shapes(self) -> dict[str, tuple[int, ...]]:
    """The shape of each weight by its name, as `tl.named` would give them.

    It draws no weights, and reads no gin bindings.
    """
    with config.isolated():
      model = self.build('eval')
      InitPass(model, shapes_only=True).initialise(one_token(model.n_in))
    return {name: x.shape for name, x in tree.signatures(model).items()}


@tested
class Described(tl.Serial):
  """The layers that a `Description` builds.

  Attributes:
    description: It is the same in every mode.
  """

  def __init__(self, description: Description, *layers: Any) -> None:
    super().__init__(*layers)
    self._name = 'Serial'  # Paths, and so random keys, are a plain Serial's.
    self.description = description
    self._as_built = self._descendants()

  @property
  def is_as_described(self) -> bool:
    """Whether no layer was added, removed or replaced since it was built."""
    return self._descendants() == self._as_built

  def _descendants(self) -> list[passes.Variables]:
    """What identifies each layer within; a copy of a layer has its own."""
    return [layer.own_variables for layer in tree.layers(self)][1:]
