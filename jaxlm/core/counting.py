"""Positions while decoding: one counter for all the layers of a sequence."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlm.core.cache import PositionCounter
from jaxlm.core.context import Context
from jaxlm.core.passes import Call


class _Sequence(NamedTuple):
  """A sequence whose positions have been counted for the current chunk."""

  name: str
  owner: Call  # Its cache has the count.
  context: Context
  positions: Array
  shape: tuple[int, ...]  # [batch, length]
  is_new: bool


def _key(call: Call) -> str:
  return f'{call.use}.positions'


def advance(call: Call, shape: tuple[int, ...], max_len: int | None) -> Array:
  """The positions of a [batch, length] chunk, which follow the last chunk's.

  Layers whose first chunks had one context and one shape share a counter.
  """
  if call.context.segments is not None:
    raise ValueError('Predict mode takes one document in each row.')
  counter = call.past.get(_key(call))
  if (shared := _shared(call, counter, shape)) is None:
    return _count(call, counter, shape, max_len)
  call.store(_key(call), counter or PositionCounter(None, shared.name))
  main = shared.owner.caches()[_key(shared.owner)]
  limit = min(filter(None, (main.limit, max_len)), default=None)
  shared.owner.store(_key(shared.owner), main.replace(limit=limit))
  return shared.positions


def _shared(
  call: Call, counter: PositionCounter | None, shape: tuple[int, ...]
) -> _Sequence | None:
  """The sequence of an earlier layer that this one reads, if there is one."""
  others = [
    each
    for each in reversed(call.run.sequences)
    if each.owner is not call
    and each.shape == shape
    and _key(each.owner)
    in each.owner.caches()  # Its state may have been reset.
  ]
  if counter is None:
    alike = (x for x in others if x.is_new and x.context is call.context)
    return next(alike, None)
  if counter.count is not None:
    return None
  if found := next((x for x in others if x.name == counter.sequence), None):
    return found
  raise ValueError(
    f'It shares its positions with {counter.sequence}, which did not count '
    'this chunk. Feed the whole model, and have each layer call '
    'self.positions on every chunk or on none.'
  )


def _count(
  call: Call,
  counter: PositionCounter | None,
  shape: tuple[int, ...],
  max_len: int | None,
) -> Array:
  (batch, length), context, is_new = shape, call.context, counter is None
  positions = context.positions(length)
  if counter is None:
    tokens = call.tokens
    follows = tokens is None or (
      tokens.valid is context.valid and tokens.length == length
    )
    zeros = jnp.zeros((batch, 1), jnp.int32)
    counter = PositionCounter(zeros, call.path, max_len, follows)
  assert counter.count is not None
  if len(counter.count) != batch:
    raise ValueError(
      f'Decoding began with {len(counter.count)} rows, not {batch}. To start '
      'again, assign the state that was saved before it began.'
    )
  if not is_new:
    positions = context.mask(positions + counter.count)
  count = counter.count + context.count(length)
  call.store(_key(call), counter.replace(count=count))
  call.run.sequences.append(
    _Sequence(counter.sequence, call, context, positions, shape, is_new)
  )
  return positions
