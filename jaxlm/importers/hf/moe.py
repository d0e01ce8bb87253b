"""What the families with a mixture of experts share."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxlm import layers as tl
from jaxlm.models import DecoderSpec, LayerSpec

PATH = 'block_{}.MixtureOfExperts'


def names(
  module: str,
  gate: str = 'gate_proj',
  up: str = 'up_proj',
  down: str = 'down_proj',
) -> dict[str, str]:
  """Entries of a name table, for the mixture that has this name in a block."""
  theirs = f'model.layers.{{}}.{module}'
  return {
    f'{PATH}.Router': f'{theirs}.gate',
    f'{PATH}.Experts.gate': f'{theirs}.experts.*.{gate}.weight',
    f'{PATH}.Experts.up': f'{theirs}.experts.*.{up}.weight',
    f'{PATH}.Experts.down': f'{theirs}.experts.*.{down}.weight',
  }


def in_blocks(
  arguments: Mapping[str, Any], is_sparse: Sequence[bool], **mixture: Any
) -> dict[str, Any]:
  """DecoderLM's arguments, with a `MixtureOfExperts(**mixture)` in some blocks.

  Args:
    arguments: Those of a model in which every block is dense.
    is_sparse: For each block, whether it has the mixture.
    **mixture: Its settings, with `d_ff` for the width of one expert.
  """
  if all(is_sparse):
    d_ff = mixture.pop('d_ff')
    sparse = LayerSpec(tl.MixtureOfExperts, **mixture)
    return {**arguments, 'd_ff': d_ff, 'feed_forward': sparse}
  sparse = LayerSpec(tl.MixtureOfExperts, **mixture)
  kinds = [sparse if x else tl.FeedForward for x in is_sparse]
  return {**arguments, 'ff_bias': False, 'feed_forward': kinds}


def settings(decoder: DecoderSpec) -> dict[str, Any]:
  """Those of a model's first mixture and of its router, together."""
  mixture = decoder.settings(tl.MixtureOfExperts)
  router = mixture.get('router')
  return (router.keywords if isinstance(router, LayerSpec) else {}) | mixture


def dense_blocks(decoder: DecoderSpec) -> list[int]:
  """The numbers of the blocks that have no mixture."""
  blocks = enumerate(decoder.blocks)
  return [i for i, block in blocks if not block.has(tl.MixtureOfExperts)]
