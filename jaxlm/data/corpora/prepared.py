"""Prepared tokens as packed batches, read from the disk a row at a time."""

import math
import os
from collections.abc import Sequence

import numpy as np

from jaxlm import tokenizers
from jaxlm.checkpoints import saved
from jaxlm.checkpoints.saved import read_json
from jaxlm.config import configurable
from jaxlm.data.corpora import array_file, preparing
from jaxlm.data.corpora.token_windows import (
  TokenSequence,
  WindowInputs,
  require_sizes,
)

Folder = str | os.PathLike[str]


class Corpus(TokenSequence):
  """The tokens in a folder from `prepare`, read from disk and verified.

  The last `held_out` of them, as a share, are for evaluation.
  """

  def __init__(self, folder: Folder, held_out: float) -> None:
    path = saved.local(folder)
    self.manifest = manifest = read_json(path / preparing.MANIFEST)
    if not manifest or not (path / preparing.TOKENS).exists():
      raise FileNotFoundError(
        f'{folder} is not a folder of tokens from `jaxlm data prepare`.'
      )
    saved.require_known_format(manifest.get('format'), path)
    has_checksums = 'checksum' in manifest  # The first release wrote none.
    if has_checksums and manifest['checksum'] != preparing.checksum(
      manifest, path
    ):
      raise ValueError(
        f'{path / preparing.MANIFEST} or the tokenizer beside it has been '
        'changed or damaged. Copy the folder or prepare it again.'
      )
    self.size, self.control_code = manifest['tokens'], manifest['control_code']
    self._tokens = array_file.ArrayFile(
      path / preparing.TOKENS, manifest['dtype'], self.size, has_checksums
    )
    self._ends = array_file.ArrayFile(
      path / preparing.ENDS, '<i8', manifest['documents'], has_checksums
    )
    self.tokenizer = tokenizers.load(path)
    # At the end of a document, if one is near, so that none is on both sides.
    cut = int(self.size * (1 - held_out))
    end = self._ends.first_at_least(cut)
    self.n_training = end if end - cut < (self.size - cut) / 2 else cut

  def tokens(self, start: int, length: int) -> np.ndarray:
    return self._tokens.read(start, length)

  def document_starts(self, start: int, length: int) -> np.ndarray:
    return self._ends.between(start + 1, start + length) - start


class PreparedInputs(WindowInputs):
  """The `Inputs` that `prepared_inputs` returns: windows of tokens on disk.

  Args:
    corpora: The opened folders.
    weights: Each one's share of the training rows.
    shape: (batch_size, length), over all hosts.
    isolate: Whether documents in a row are hidden from each other.
    seed: Sets the order of training.
    host: (host_id, n_hosts), to get only that share of each batch's rows.
  """

  def __init__(
    self,
    corpora: Sequence[Corpus],
    weights: Sequence[float],
    shape: tuple[int, int],
    isolate: bool,
    seed: int,
    host: tuple[int, int],
  ) -> None:
    manifests = [corpus.manifest for corpus in corpora]
    self.tokenizer, self.end_token = (
      corpora[0].tokenizer,
      manifests[0]['end_token'],
    )
    tokens, n_bytes = (
      sum(f[k] for f in manifests) for k in ('tokens', 'bytes')
    )
    self.tokens_per_byte = tokens / n_bytes
    self.identity = {
      'corpora': [
        [c.manifest['hash'], c.n_training, c.control_code] for c in corpora
      ],
      'weights': list(weights),
      'shape': list(shape),
      'isolate': isolate,
      'seed': seed,
    }
    super().__init__(
      corpora,
      *shape,
      seed,
      weights=weights,
      isolate=isolate,
      host=host,
      shuffle_eval=True,
      prefetch=True,
    )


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
  """Returns `Inputs` for a language model, from folders of prepared tokens.

  Documents are packed end to end and cut into rows, which are read from disk as
  needed. A batch is a `Packed` of [batch_size, length] arrays. With control
  codes or without `isolate`, it is (ids, the same ids, loss weights).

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
  require_sizes(held_out, batch_size, length)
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
    if (corpus.control_code is None) != (corpora[0].control_code is None):
      raise ValueError(f'Only one of {name} and {names[0]} has a control code.')
    if corpus.n_training < length:
      raise ValueError(f'{name} has too few tokens for a row of {length}.')
  weights = [c.n_training for c in corpora] if weights is None else weights
  if len(weights) != len(corpora) or not all(0 < w < math.inf for w in weights):
    raise ValueError(f'Expected a positive weight for each folder: {weights}.')
  return PreparedInputs(
    corpora, weights, (batch_size, length), isolate, seed, (host_id, n_hosts)
  )
