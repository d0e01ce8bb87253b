"""Upper bounds on sizes, so that a typo is refused before it fills memory."""

import numbers

# Each is several times what the largest published runs use.
MAX_ROWS = 2**18  # In a batch.
MAX_TOKENS = 2**28  # In a batch.
MAX_QUEUE = 2**24  # Examples that are shuffled together.


def require_count(name: str, value: int, most: int, least: int = 1) -> None:
  """Raises unless `value` is an integer from `least` to `most`."""
  if not isinstance(value, numbers.Integral) or not least <= value <= most:
    raise ValueError(
      f'{name} must be a whole number from {least} to {most:,}, not {value!r}.'
    )


def require_batch(batch_size: int, length: int, min_length: int = 1) -> None:
  """Raises unless a batch of shape [batch_size, length] is within bounds."""
  require_count('batch_size', batch_size, MAX_ROWS)
  require_count('length', length, MAX_TOKENS, min_length)
  if batch_size * length > MAX_TOKENS:
    raise ValueError(
      f'A batch of {batch_size:,} rows of length {length:,} has more than '
      f'{MAX_TOKENS:,} tokens. Lower the batch size or the length.'
    )
