"""A base for models whose attributes describe them, and do not steer them."""

from collections.abc import Collection
from typing import Any, ClassVar


class Sealed:
  """Refuses assignments once `_is_sealed` is set, as they would do nothing."""

  _is_sealed = False
  _settable: ClassVar[Collection[str]] = ()  # Those that are read at each call.

  def __setattr__(self, name: str, value: Any) -> None:
    if self._is_sealed and name not in self._settable:
      raise AttributeError(
        f'Setting `{name}` would have no effect: a {type(self).__name__} is '
        'fixed once it is built. Make another with jaxlm.load, or give a '
        'LanguageModel other weights with set_weights.'
      )
    super().__setattr__(name, value)
