"""Prepared tokens as packed batches, read from the disk a row at a time."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxlm import tokenizers
from jaxlm.checkpoints import saved
from jaxlm.checkpoints.saved import read_json
from jaxlm.config import configurable
from jaxlm.data.corpora import array_file, preparing, text
from jaxlm.data.inputs import Packed, TokenInputs

Folder = str | os.PathLike[str]


class Corpus:
  """A folder from `prepare`. Its last documents, or tokens, are held out."""

  def __init__(self, folder: Folder, held_out: float) -> None:
    path = saved.local(folder)
    self.manifest = facts = read_json(path / preparing.MANIFEST)
    if not facts or not (path / preparing.TOKENS).exists():
      raise FileNotFoundError(
        f'{folder} is not a folder of tokens from `jaxlm data prepare`.'
      )
    saved.require_known_format(facts.get('format'), path)
    has_checksums = 'checksum' in facts  # The first release wrote none.
    if has_checksums and facts['checksum'] != preparing.checksum(facts, path):
      raise ValueError(
        f'{path / preparing.MANIFEST} or the tokenizer beside it has been '
        'changed or damaged. Copy the folder or prepare it again.'
      )
    self.size, self.code = facts['tokens'], facts['control_code']
    self._tokens = array_file.ArrayFile(
      path / preparing.TOKENS, facts['dtype'], self.size, has_checksums
    )
    self._ends = array_file.ArrayFile(
      path / preparing.ENDS, '<i8', facts['documents'], has_checksums
    )
    self.tokenizer = tokenizers.load(path)
    # At the end of a document, if one is near, so that none is on both sides.
    cut = int(self.size * (1 - held_out))
    end = self._ends.first_from(cut)
    self.cut = end if end - cut < (self.size - cut) / 2 else cut

  def row(self, start: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """`length` ids from `start` on, and where documents end among them."""
    ends = self._ends.between(start + 1, start + length)
    return self._tokens.read(start, length), ends - start


class PreparedInputs(TokenInputs):
  """See `prepared_inputs`."""

  def __init__(
    self,
    corpora: Sequence[Corpus],
    weights: Sequence[float],
    shape: tuple[int, int],
    isolate: bool,
    seed: int,
    host: tuple[int, int],
  ) -> None:
    self._corpora, self._weights, self._seed = corpora, weights, seed
    (self._batch_size, self._length), self._isolate = shape, isolate
    host_id, n_hosts = host
    share = self._batch_size // n_hosts
    self._share = range(host_id * share, (host_id + 1) * share)
    self.n_rows = share
    self._used: Sequence[int] = range(share)
    facts = [corpus.manifest for corpus in corpora]
    self.tokenizer, self.end_token = corpora[0].tokenizer, facts[0]['end_token']
    self.control_codes = sorted({c.code for c in corpora} - {None})
    self._lead = int(bool(self.control_codes))
    tokens, n_bytes = (sum(f[k] for f in facts) for k in ('tokens', 'bytes'))
    self.tokens_per_byte = tokens / n_bytes
    self.identity = {
      'corpora': [[c.manifest['hash'], c.cut, c.code] for c in corpora],
      'weights': list(weights),
      'shape': list(shape),
      'isolate': isolate,
      'seed': seed,
    }
    super().__init__(lambda _: self._shuffled(), lambda _: self._in_order())

  @contextlib.contextmanager
  def reading_only(self, rows: Sequence[int]) -> Iterator[None]:
    """Meanwhile, the other rows of each batch are left as zeros."""
    self._used = rows
    try:
      yield
    finally:
      self._used = range(self.n_rows)

  def _batch(self, rows: Mapping[int, tuple[Corpus, int, int]]) -> Any:
    """From some rows' corpus, start and end. Padding has no weight."""
    ids, segments = np.zeros((2, self.n_rows, self._length), np.int32)
    weights = np.zeros(ids.shape, np.float32)
    for i, (corpus, start, end) in rows.items():
      own = slice(self._lead, self._lead + end - start)
      ids[i, own], ends = corpus.row(start, end - start)
      segments[i, 0], segments[i, ends], weights[i, own] = 1, 1, 1
      segments[i].cumsum(out=segments[i])
      ids[i, : self._lead] = corpus.code or 0
    if self._lead or not self._isolate:  # Every document must see the code.
      return ids, ids, weights
    return Packed(ids, ids, weights, segments)

  def _batches(self, rows: Any, n_batches: int) -> Any:
    """This host's share of each batch of one order that all hosts have."""
    import grain

    def batch(n: int) -> Any:
      first = n * self._batch_size + self._share.start
      used = (i for i in self._used if first + i < len(rows))
      return self._batch({i: rows[first + i] for i in used})

    return grain.MapDataset.range(n_batches).map(batch)

  def _shuffled(self) -> Any:
    import grain

    def rows(i: int, corpus: Corpus) -> Any:
      length = self._length - self._lead
      starts = text.shuffled_starts(corpus.cut, length, self._seed + i)
      return starts.map(lambda start: (corpus, start, start + length))

    each = [rows(i, corpus) for i, corpus in enumerate(self._corpora)]
    mixed = grain.MapDataset.mix(each, self._weights) if each[1:] else each[0]
    batches = self._batches(mixed, len(mixed) // self._batch_size)
    ahead = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
    return iter(batches.to_iter_dataset(ahead))

  def _in_order(self) -> Any:
    """Each held-out token once, shuffled so that the first rows are fair."""
    import grain

    def rows(corpus: Corpus) -> Any:
      length = self._length - self._lead
      starts = grain.MapDataset.range(corpus.cut, corpus.size, length)
      return starts.map(lambda i: (corpus, i, min(i + length, corpus.size)))

    every = grain.MapDataset.concatenate([*map(rows, self._corpora)]).shuffle(0)
    return self._batches(every, -(-len(every) // self._batch_size))


@configurable
def prepared_inputs(
  data: Folder | Sequence[Folder] = (),
  weights: Sequence[float] | None = None,
  batch_size: int = 32,
  length: int = 128,
  held_out: float = 0.01,
  isolate: bool = True,
  seed: int = 0,
  host_id: int | None = None,
  n_hosts: int | None = None,
) -> PreparedInputs:
  """Packs documents end to end, and cuts them into rows.

  Args:
    data: Folders from `jaxlm data prepare`, all with one tokenizer. If they
      have control codes, each row opens with its folder's.
    weights: Each one's share of the rows; by default, its share of the tokens.
    batch_size: The rows in a batch, over all hosts and devices.
    length: The tokens in a row.
    held_out: The share of each, at its end, that is kept for evaluation.
    isolate: Whether documents in a row are hidden from each other.
    seed: Sets the order of training.
    host_id: Which share of each batch to give, for a loop of your own. `train`
      takes whole batches, of which each host reads only its rows.
    n_hosts: How many shares there are.
  """
  names = [data] if isinstance(data, str | os.PathLike) else data
  n_hosts, host_id = n_hosts or 1, host_id or 0
  text.require_sizes(held_out, batch_size, length)
  if not names:
    raise ValueError(
      'Give the prepared data, as --data or prepared_inputs.data.'
    )
  if batch_size % n_hosts or not 0 <= host_id < n_hosts:
    raise ValueError(
      f'A batch of {batch_size} has no share {host_id} of {n_hosts} equal ones.'
    )
  corpora = [Corpus(name, held_out) for name in names]
  for name, corpus in zip(names, corpora, strict=True):
    if not corpus.tokenizer.same_as(corpora[0].tokenizer):
      how = ''
      if corpus.tokenizer.shares_origin(corpora[0].tokenizer):
        how = (
          ': the vocabulary is the same, but not the start token or settings, '
          'as when an earlier jaxlm prepared one of them'
        )
      raise ValueError(
        f'{name} and {names[0]} have different tokenizers{how}. Prepare one '
        "again, with the other's folder as --tokenizer."
      )
    if (corpus.code is None) != (corpora[0].code is None):
      raise ValueError(f'Only one of {name} and {names[0]} has a control code.')
    if corpus.cut < length:
      raise ValueError(f'{name} has too few tokens for a row of {length}.')
  weights = [c.cut for c in corpora] if weights is None else weights
  if len(weights) != len(corpora) or not all(0 < w < math.inf for w in weights):
    raise ValueError(f'Expected a positive weight for each folder: {weights}.')
  return PreparedInputs(
    corpora, weights, (batch_size, length), isolate, seed, (host_id, n_hosts)
  )
