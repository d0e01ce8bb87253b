"""A layer as data: the function that makes it, and the settings to give it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import gin

from jaxlm import layers as tl
from jaxlm.config import configurable

# A function or a Layer subclass. It returns a layer, or a list of layers.
Factory = Callable[..., Any]

_Parameter = inspect.Parameter
_SIZES = 'd_model', 'd_ff'


class LayerSpec(functools.partial[Any]):
  """A layer's factory, `func`, with its settings, `keywords`.

  It is a `functools.partial` that compares by value, so that two descriptions
  of one model are equal.
  """

  @classmethod
  def of(cls, factory: Factory, /, **settings: Any) -> 'LayerSpec':
    """Adds `settings` to those that `factory` has if it is a partial."""
    if not isinstance(factory, functools.partial):
      return cls(factory, **settings)
    inner = cls.of(factory.func, **factory.keywords | settings)
    return cls(inner.func, *inner.args, *factory.args, **inner.keywords)

  def __eq__(self, other: object) -> bool:
    return isinstance(other, LayerSpec) and (
      (self.func, self.args, self.keywords)
      == (other.func, other.args, other.keywords)
    )

  def __hash__(self) -> int:
    return hash(self.name)

  @property
  def name(self) -> str:
    """The name of the factory, such as 'CausalAttention'."""
    return getattr(self.func, '__name__', repr(self.func))

  def is_made_by(self, factory: Factory) -> bool:
    """Whether `func` is this factory, in any gin scope."""
    return inspect.unwrap(self.func) is inspect.unwrap(factory)

  def in_full(self) -> 'LayerSpec':
    """A copy with the factory's defaults and gin bindings as settings too."""
    defaults = {
      p.name: p.default for p in self._parameters if p.default is not p.empty
    }
    bound = {}
    with contextlib.suppress(ValueError):  # Gin may not know the factory.
      bound = gin.get_bindings(self.func)
    return LayerSpec.of(self, **defaults | bound | self.keywords)

  def takes(self, keyword: str) -> bool:
    """Whether the factory names this keyword argument, or takes any."""
    return any(
      p.kind is _Parameter.VAR_KEYWORD
      or (p.name == keyword and p.kind is not _Parameter.POSITIONAL_ONLY)
      for p in self._parameters
    )

  def positional_sizes(self, keywords: Collection[str]) -> list[str]:
    """Which of `d_model` and `d_ff` go by position, before any of `keywords`.

    A size that the factory names goes by keyword. Otherwise it fills the next
    parameter if that has no default, or is the width of an attention layer.
    """
    names = [p.name for p in self._parameters]
    kinds = _Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD
    sizes: list[str] = []
    for size, p in zip(_SIZES, self._parameters, strict=False):
      if p.kind is _Parameter.VAR_POSITIONAL:
        return list(_SIZES)
      is_width = size == 'd_model' and self.takes('max_inference_length')
      is_free = p.name not in {*keywords, *_SIZES} and size not in names
      is_open = is_free and (p.default is p.empty or is_width)
      if p.kind not in kinds or not (p.name == size or is_open):
        break
      sizes.append(size)
    return sizes

  def build(self, d_model: int, mode: str) -> Any:
    """Calls the factory as a block does, with only what it takes."""
    keywords: dict[str, Any] = self.keywords | {'mode': mode}
    sizes = {'d_model': d_model}
    if 'd_ff' in keywords:
      sizes['d_ff'] = keywords.pop('d_ff')
    leading = self.positional_sizes(keywords)[: len(sizes)]
    positional = [sizes.pop(name) for name in leading]
    keywords |= sizes
    for name in ('d_model', 'mode'):
      if not self.takes(name):
        keywords.pop(name, None)
    return self.func(*self.args, *positional, **keywords)

  @functools.cached_property
  def _parameters(self) -> list[inspect.Parameter]:
    """The factory's parameters, after those that `args` fill."""
    if not isinstance(self.func, type):
      parameters = [*inspect.signature(self.func).parameters.values()]
      return _after(parameters, len(self.args))
    # Gin gives a class a scope by a metaclass, which hides its signature.
    constructor = inspect.unwrap(self.func.__init__)  # type: ignore[misc]
    if constructor is tl.Layer.__init__:  # Its `n_in` is no place for a width.
      return [_Parameter('mode', _Parameter.KEYWORD_ONLY)]
    parameters = [*inspect.signature(constructor).parameters.values()]
    return _after(parameters, 1 + len(self.args))


def _after(
  parameters: list[inspect.Parameter], n_filled: int
) -> list[inspect.Parameter]:
  """The parameters that `n_filled` positional arguments leave open."""
  return [
    p
    for i, p in enumerate(parameters)
    if i >= n_filled or p.kind >= _Parameter.VAR_POSITIONAL
  ]


@configurable
def with_settings(layer: Factory, **settings: Any) -> LayerSpec:
  """A layer's factory with some of its arguments set: `partial`, for gin.

  The settings hold for this use of the layer alone, and come before those that
  `DecoderLM` would give it:

      DecoderLM.attention = [@local/with_settings(), @CausalAttention]
      local/with_settings.layer = @CausalAttention
      local/with_settings.window = 128

  Args:
    layer: A function or a class that makes a layer.
    **settings: Its keyword arguments.
  """
  return LayerSpec.of(layer, **settings)
