"""The ids of a long text, computed in overlapping windows.

A tokenizer treats the two ends of its input specially: it may put a space or a
start token first, and it ends a word at the last character. So no place is safe
to cut at for every tokenizer. Two windows are joined only at a place in their
overlap where both give the same tokens, and are encoded as one if they have
none.
"""

import collections
import concurrent.futures
import os
from collections.abc import Callable, Iterable, Iterator

import numpy as np

Encode = Callable[[str], np.ndarray]

WINDOW, _OVERLAP = 2**16, 2**10  # Characters.
_MIN_MATCH = 16  # How many tokens in a row two windows must share.


def encode(whole: Encode, pieces: Iterable[str]) -> Iterator[np.ndarray]:
  """Yields arrays that join to `whole(''.join(pieces))`."""
  windows = _encoded(whole, _windows(pieces))
  text, ids, _ = next(windows)
  # `ids` are those of `text[:n_encoded]`, and `n_emitted` of them are yielded.
  n_encoded, n_emitted = len(text), 0
  for window, following, overlap in windows:
    if len(text) >= 2 * n_encoded:  # Doubling keeps the time linear.
      ids, n_encoded = whole(text), len(text)
    # Where the overlap's own ids start to be those of the earlier text, and
    # where they stop being those of the later one.
    first = len(overlap) - _n_shared(ids[::-1], overlap[::-1])
    last = _n_shared(following, overlap)
    if n_encoded < len(text) or last - first < _MIN_MATCH:
      text += window[_OVERLAP:]
      continue
    seam = (first + last) // 2
    yield ids[n_emitted : len(ids) - len(overlap) + seam]
    text, ids, n_encoded, n_emitted = window, following, len(window), seam
  yield (ids if n_encoded == len(text) else whole(text))[n_emitted:]


def _n_shared(a: np.ndarray, b: np.ndarray) -> int:
  """The length of the common beginning of two vectors."""
  n = min(len(a), len(b))
  return int(np.append(a[:n] == b[:n], False).argmin())


def _windows(pieces: Iterable[str]) -> Iterator[str]:
  """One or more, of which each begins with the end of the one before."""
  text = ''
  for piece in pieces:
    text, start = text + piece, 0
    while len(text) - start > WINDOW:
      yield text[start : start + WINDOW]
      start += WINDOW - _OVERLAP
    text = text[start:]
  yield text


def _encoded(
  whole: Encode, windows: Iterable[str]
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
  """Each window, its ids, and the ids of its overlap with the one before."""

  def encode_window(text: str) -> tuple[str, np.ndarray, np.ndarray]:
    return text, whole(text), whole(text[:_OVERLAP])

  # The tokenizer libraries release the interpreter's lock.
  n_threads = min(os.cpu_count() or 1, 16)
  pending: collections.deque[concurrent.futures.Future] = collections.deque()
  with concurrent.futures.ThreadPoolExecutor(n_threads) as pool:
    for window in windows:
      pending.append(pool.submit(encode_window, window))
      if len(pending) > 2 * n_threads:
        yield pending.popleft().result()
    yield from (future.result() for future in pending)
