"""Language-model batches whose rows are windows of long token sequences.

This decides which tokens each row of each batch holds, for a text in memory and
for prepared tokens on disk alike. Batch `n` is a function of `n` and the seed,
so a run resumes from that number alone.
"""

import abc
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from jaxlm.data import limits
from jaxlm.data.inputs import Packed, TokenInputs

if TYPE_CHECKING:
  import grain

Batch = tuple[np.ndarray, np.ndarray, np.ndarray] | Packed


class TokenSequence(abc.ABC):
  """A long sequence of token ids, of which the end is held out.

  Attributes:
    size: The number of tokens.
    n_training: How many, from the start, are for training.
    control_code: An id to put first in each row, if any.
  """

  size: int
  n_training: int
  control_code: int | None = None

  @abc.abstractmethod
  def tokens(self, start: int, length: int) -> np.ndarray:
    """Returns the `length` ids from position `start` on."""

  def document_starts(self, start: int, length: int) -> np.ndarray:
    """Returns the offsets, above 0, at which documents begin in that window."""
    return np.zeros(0, int)


# A sequence, and the start and the length of a window in it.
Window = tuple[TokenSequence, int, int]


def require_sizes(held_out: float, batch_size: int, length: int) -> None:
  """Raises unless these can be the settings of a `WindowInputs`."""
  if not 0 < held_out < 1:
    raise ValueError(f'held_out is a share between 0 and 1, not {held_out}.')
  limits.require_batch(batch_size, length, min_length=2)


class _TrainingWindows:
  """Endless epochs, each cut at another offset and in another order.

  This is a plain sequence because each level of a Grain data set costs about as
  much as reading a row from memory.
  """

  def __init__(self, sequence: TokenSequence, length: int, seed: int) -> None:
    import grain

    self._sequence, self._length = sequence, length
    self._per_epoch = max(sequence.n_training // length - 1, 1)
    # Grain takes an index past the end for a later epoch, in another order.
    self._order = grain.MapDataset.range(self._per_epoch).shuffle(seed)
    n_spare = sequence.n_training - self._per_epoch * length

    @functools.lru_cache(1)
    def offset(epoch: int) -> int:
      return int(np.random.default_rng([seed, epoch]).integers(n_spare + 1))

    self._offset = offset

  def __len__(self) -> int:
    # Not sys.maxsize, which overflows in Grain at a batch size of 1.
    return 2**52 // self._per_epoch * self._per_epoch

  def __getitem__(self, index: int) -> Window:
    offset = self._offset(index // self._per_epoch)
    start = offset + self._order[index] * self._length
    return self._sequence, start, self._length


Windows: TypeAlias = '_TrainingWindows | grain.MapDataset[Window]'


def _held_out_windows(
  sequence: TokenSequence, length: int
) -> 'grain.MapDataset[Window]':
  """Each held-out token once, in order. The last window may be shorter."""
  import grain

  starts = grain.MapDataset.range(sequence.n_training, sequence.size, length)
  return starts.map(lambda i: (sequence, i, min(length, sequence.size - i)))


class WindowInputs(TokenInputs):
  """Batches of (ids, the same ids, loss weights), each [batch, length].

  The training stream never ends. The evaluation stream has each held-out token
  once. Padding and control codes have a weight of 0.

  Args:
    sequences: The tokens. All have a control code, or none has.
    batch_size: The rows in a batch, over all hosts.
    length: The tokens in a row, with any control code.
    seed: Sets the order of training.
    weights: Each sequence's share of the training rows; by default, equal.
    isolate: Whether batches are `Packed`, with a segment for each document.
    host: (host_id, n_hosts), to get only that share of each batch's rows.
    pad_id: What fills the rest of the last batch of an evaluation.
    shuffle_eval: Whether evaluation takes its rows in a fixed random order, so
      that its first batches are a fair sample of all the sequences.
    prefetch: Whether a thread reads batches ahead of training. That pays for a
      disk, but slicing an array is quicker than handing the work over.

  Attributes:
    n_rows: The rows in this host's share of a batch.
  """

  def __init__(
    self,
    sequences: Sequence[TokenSequence],
    batch_size: int,
    length: int,
    seed: int,
    *,
    weights: Sequence[float] | None = None,
    isolate: bool = False,
    host: tuple[int, int] = (0, 1),
    pad_id: int = 0,
    shuffle_eval: bool = False,
    prefetch: bool = False,
  ) -> None:
    host_id, n_hosts = host
    self.n_rows = batch_size // n_hosts
    codes = {each.control_code for each in sequences}
    self.control_codes = sorted(code for code in codes if code is not None)
    self._batch_size, self._length, self._pad_id = batch_size, length, pad_id
    self._first_row = host_id * self.n_rows
    self._rows_to_read: Sequence[int] = range(self.n_rows)
    # Every document in a row must see the row's control code.
    self._is_packed = isolate and not self.control_codes
    n_tokens = length - bool(self.control_codes)

    def train_stream(n_devices: int) -> 'grain.DatasetIterator[Batch]':
      import grain

      each = [
        _TrainingWindows(sequence, n_tokens, seed + i)
        for i, sequence in enumerate(sequences)
      ]
      windows: Windows = each[0]
      if len(each) > 1:
        sources = [grain.MapDataset.source(one) for one in each]
        windows = grain.MapDataset.mix(sources, weights)
      batches = self._batches(windows, len(windows) // batch_size)
      options = grain.ReadOptions(
        num_threads=int(prefetch), prefetch_buffer_size=4 * prefetch
      )
      return iter(batches.to_iter_dataset(options))

    def eval_stream(n_devices: int) -> 'grain.MapDataset[Batch]':
      import grain

      each = [_held_out_windows(sequence, n_tokens) for sequence in sequences]
      windows = grain.MapDataset.concatenate(each) if each[1:] else each[0]
      windows = windows.shuffle(0) if shuffle_eval else windows
      return self._batches(windows, -(-len(windows) // batch_size))

    super().__init__(train_stream, eval_stream)

  @contextlib.contextmanager
  def reading_only(self, rows: Sequence[int]) -> Iterator[None]:
    """Within the block, reads only these rows, and pads the rest of a batch.

    A host uses it to skip the rows that go to other hosts' devices.
    """
    self._rows_to_read = rows
    try:
      yield
    finally:
      self._rows_to_read = range(self.n_rows)

  def _batches(
    self, windows: Windows, n_batches: int
  ) -> 'grain.MapDataset[Batch]':
    """This host's share of each batch, in an order that all hosts have."""
    import grain

    n_windows = len(windows)

    def batch(number: int) -> Batch:
      first = number * self._batch_size + self._first_row
      rows = (i for i in self._rows_to_read if first + i < n_windows)
      return self._read({i: windows[first + i] for i in rows})

    return grain.MapDataset.range(n_batches).map(batch)

  def _read(self, windows: dict[int, Window]) -> Batch:
    """Reads each window into its row of a new batch."""
    shape, n_codes = (self.n_rows, self._length), int(bool(self.control_codes))
    ids = np.full(shape, self._pad_id, np.int32)
    weights = np.zeros(shape, np.float32)
    for i, (sequence, start, length) in windows.items():
      real = i, slice(n_codes, n_codes + length)
      ids[real], weights[real] = sequence.tokens(start, length), 1
      if sequence.control_code is not None:
        ids[i, 0] = sequence.control_code
    if not self._is_packed:
      return ids, ids, weights
    segments = np.zeros(shape, np.int32)
    for i, (sequence, start, length) in windows.items():
      segments[i, 0] = segments[i, sequence.document_starts(start, length)] = 1
      segments[i].cumsum(out=segments[i])
    return Packed(ids, ids, weights, segments)
