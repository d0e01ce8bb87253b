"""Which family of transformers a model belongs to, or why it fits none.

A family proposes a config for the model's description. The model fits if that
config, read back as an import would read it, describes the same model.
"""

import dataclasses
import inspect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm import config
from jaxlm import layers as tl
from jaxlm.core import binding, tree
from jaxlm.importers import hf, pretrained
from jaxlm.importers.hf.family import Family
from jaxlm.models import BlockSpec, DecoderSpec, LayerSpec
from jaxlm.models.decoder_spec import Decoder
from jaxlm.models.description import Described, Description
from jaxlm.models.layer_spec import Factory

# Settings in which the two may differ. An export puts the start token in the
# tokenizer and shortens the context; the weights show which have a bias; and
# the others matter only in training.
_FREE = (
  *('start_token', 'max_len', 'max_inference_length', 'output_bias'),
  *('dropout', 'dropout_shared_axes', 'output_initializer', 'use_bfloat16'),
  *('balance_loss', 'z_loss'),
)
_BIASES = ('use_bias', 'conv_bias', 'balance_bias')
_N_NEAREST = 3


class Fit(NamedTuple):
  """A model as a member of a family.

  Attributes:
    model_type: The family's `model_type`.
    config: What the family's `write_config` gives for the model.
    ours: The model's description.
    theirs: The description that an import of `config` has. It may have biases
      that the model lacks, which are then zero.
  """

  model_type: str
  config: dict[str, Any]
  ours: Description
  theirs: Description

  @property
  def family(self) -> Family:
    """The family of `model_type`."""
    return hf.FAMILIES[self.model_type]


def refusal(reason: str) -> ValueError:
  """The error for a model that cannot be written in this format."""
  return ValueError(
    f'This model fits no family of transformers: {reason}. The savedmodel and '
    'stablehlo formats take any model.'
  )


def fit(model: tl.Layer, max_len: int | None, origin: str | None) -> Fit:
  """Finds the first family that can express a model, or raises `refusal`.

  Args:
    model: In eval mode, built under the gin bindings that are in force.
    max_len: The context to write, if it is not the description's.
    origin: The `model_type` that it was imported as, which is tried first.
  """
  if not isinstance(model, Described):
    raise refusal(
      "it is not a DecoderLM or a T5 (Trax's Transformers have a bias on their "
      'logits, and its other models have other layers)'
    )
  if not model.is_as_described:
    raise refusal('its layers were changed after it was built')
  explicit = (
    _explicit(model) if isinstance(model, Decoder) else model.description
  )
  ours = dataclasses.replace(explicit, max_len=max_len or explicit.max_len)
  # By what is in the way: how much that is, and the first family to say so.
  misses: dict[str, tuple[float, str]] = {}
  families = sorted(hf.families(origin).items(), key=lambda x: x[0] != origin)
  for model_type, family in families:
    if family.write_config is None or not isinstance(ours, family.model.spec):
      continue
    try:
      written = family.write_config(ours)
      theirs = pretrained.describe(family.read(written), family.model)
    except ValueError as error:
      distance, reason = math.inf, f'does not fit: {str(error).rstrip(".")}'
    else:
      with config.isolated():
        differences = list(dict.fromkeys(_differences('', ours, theirs)))
      if not differences:
        _require_built_from(explicit, model)
        return Fit(model_type, written, ours, theirs)
      distance, reason = (
        len(differences),
        f'cannot have {", ".join(differences)}',
      )
    miss = 0 if model_type == origin else distance, f'{family.title} {reason}'
    misses.setdefault(reason, miss)
  nearest = sorted(misses.values(), key=lambda miss: miss[0])[:_N_NEAREST]
  raise refusal('of the nearest, ' + '; '.join(text for _, text in nearest))


def _explicit(model: Decoder) -> DecoderSpec:
  """The model's description, with the settings that it leaves to its layers.

  A default or a gin binding may give a layer any setting. This takes those of
  norms and rotary positions from the first such layer of each block, and
  `_require_built_from` then checks that they hold for all.
  """
  description, layers = model.description, dict(tree.walk(model))
  if not description.blocks:
    raise refusal('it has no blocks')

  def norm(given: Factory, found: Sequence[tl.Layer]) -> LayerSpec:
    for layer in found:
      if type(layer) in (tl.LayerNorm, tl.RMSNorm):
        return LayerSpec(type(layer), epsilon=layer.weight_settings['epsilon'])
    return LayerSpec.of(given)

  def block(spec: BlockSpec, layer: tl.Layer) -> BlockSpec:
    inner, mixer = tree.layers(layer), spec.mixer.in_full()
    filled: dict[str, Any] = {
      key: size
      for each in inner[::-1]
      for key, size in each.sizes.items()
      if mixer.keywords.get(key, size) is None
    }
    if mixer.keywords.get('rotary') and (found := tree.find(layer, tl.Rotary)):
      names = 'base', 'scaling', 'fraction', 'interleaved'
      settings = {name: getattr(found[0], name) for name in names}
      filled['rotary'] = LayerSpec(tl.Rotary, **settings)
    if qk_norm := mixer.keywords.get('qk_norm'):
      named = [each for each in inner if each.path_name == 'q_norm']
      filled['qk_norm'] = norm(qk_norm, named) if named else qk_norm
    last = norm(spec.output_norm, inner[::-1]) if spec.output_norm else None
    return dataclasses.replace(
      spec,
      feed_forward=spec.feed_forward and _feed_forward(spec.feed_forward),
      mixer=LayerSpec.of(mixer, **filled),
      norm=norm(spec.norm, inner),
      output_norm=last,
    )

  return dataclasses.replace(
    description,
    blocks=tuple(
      block(spec, layers[f'block_{i}'])
      for i, spec in enumerate(description.blocks)
    ),
    final_norm=norm(description.final_norm, [*layers.values()][::-1]),
  )


def _feed_forward(given: LayerSpec) -> LayerSpec:
  """With every setting of its own and of its router, if it has one."""
  spec = given.in_full()
  if router := spec.keywords.get('router'):
    spec = LayerSpec.of(spec, router=LayerSpec.of(router).in_full())
  if activation := spec.keywords.get('activation'):
    # In a gin scope it is a wrapper, which no family would know by name.
    own = getattr(tl, LayerSpec.of(activation).name, None)
    if _are_same(activation, own):
      spec = LayerSpec.of(spec, activation=own)
  return spec


def _differences(path: str, ours: Any, theirs: Any) -> Iterator[str]:
  """Each setting of `ours` that `theirs` lacks, as in 'mixer.window=8'."""
  if isinstance(ours, LayerSpec) and isinstance(theirs, LayerSpec):
    if _are_same(ours.func, theirs.func) and ours.args == theirs.args:
      both = (spec.in_full().keywords for spec in (ours, theirs))
      yield from _differences_by_key(f'{path}.', *both)
    else:
      yield f'{path}={ours.name}'
  elif isinstance(ours, Description | BlockSpec):
    yield from _differences_by_key('', vars(ours), vars(theirs))
  elif path == 'blocks' and len(ours) == len(theirs):
    for pair in zip(ours, theirs, strict=True):
      yield from _differences('', *pair)
  elif path.endswith(_BIASES) and not ours:
    return  # A zero bias does for none.
  elif path == 'mixer.scale' and ours is None:
    return  # The family has written out the usual one.
  elif not _are_same(ours, theirs):
    yield f'{path}={LayerSpec.of(ours).name if callable(ours) else repr(ours)}'


def _differences_by_key(
  prefix: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]
) -> Iterator[str]:
  for key in {**ours, **theirs}:
    if key not in _FREE:
      yield from _differences(prefix + key, ours.get(key), theirs.get(key))


def _are_same(ours: Any, theirs: Any) -> bool:
  """Equality, under which a function is the same in any gin scope."""
  if callable(ours) and callable(theirs):
    return inspect.unwrap(ours) is inspect.unwrap(theirs)
  return ours == theirs


def _require_built_from(description: Description, model: tl.Layer) -> None:
  """Raises unless `description` alone builds the layers that `model` has.

  Gin can give a layer a setting that no description shows, and the factory of a
  norm may return any layers.
  """
  with config.isolated():
    plain = description.build('eval')
  require_same_settings(model, plain)
  pairs = itertools.zip_longest(_leaves(model), _leaves(plain))
  for ours, theirs in pairs:
    if ours != theirs:
      raise refusal(f'its layer {(ours or theirs)[0]} is not as they have it')
  for (path, ours), (_, theirs) in zip(
    tree.walk(model), tree.walk(plain), strict=False
  ):
    if type(ours) is not type(theirs):
      raise refusal(f'its layer {path} is not as they have it')


def _leaves(model: tl.Layer) -> Iterator[tuple[Any, ...]]:
  """The path, class, settings and weights' names of each innermost layer."""
  for path, layer in tree.walk(model):
    if not layer.sublayers:
      yield path, type(layer), layer.weight_settings, list(layer.weight_axes)


def require_same_settings(ours: tl.Layer, theirs: tl.Layer) -> None:
  """Raises `refusal` if both declare a weight setting, with other values."""
  other = binding.settings_of(theirs)
  for key, values in binding.settings_of(ours).items():
    if other.get(key, values) != values:
      raise refusal(f'they cannot have {key}={values[0]!r}')
