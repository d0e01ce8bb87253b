"""Tokenising a source once, in parallel and in bounded memory."""

import collections
import concurrent.futures
import hashlib
import itertools
import json
import os
import pathlib
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import google_crc32c
import numpy as np

from jaxlm import tokenizers
from jaxlm.checkpoints import saved
from jaxlm.data import limits
from jaxlm.data.corpora import array_file, ctrl_records
from jaxlm.data.sources.data_source import Source
from jaxlm.data.sources.formats import tfrecords
from jaxlm.shapes import power_of_two

MANIFEST, TOKENS, ENDS = 'prepared.json', 'tokens.bin', 'ends.bin'
_GROUP = 2**18  # The characters that a thread takes at a time.


class Piece(NamedTuple):
  """A tokenized document, or a part of a long one.

  `is_last` says whether the document ends with it.
  """

  n_characters: int
  n_bytes: int
  ids: np.ndarray
  is_last: bool


def pieces(source: Source, tokenizer: tokenizers.Tokenizer) -> Iterator[Piece]:
  """Tokenizes a source's documents on every core, in order, empty ones too."""

  def encode(group: list[tuple[str, str]]) -> list[Piece]:
    done = []
    for text, place in group:
      try:
        ids = tokenizer.encode(text)
      except ValueError as error:
        raise ValueError(f'{place}: {error}') from None
      done.append(Piece(len(text), len(text.encode()), ids, True))
    return done

  # The tokenizer libraries release the interpreter's lock.
  n_threads = min(os.cpu_count() or 1, 16)
  pending: collections.deque[Any] = collections.deque()
  group, size = [], 0
  with concurrent.futures.ThreadPoolExecutor(n_threads) as pool:
    for text, place, rest in _documents(source):
      if rest is None:
        group.append((text, place))
        size += len(text) + 64
      if rest or size > _GROUP:
        pending.append(pool.submit(encode, group))
        group, size = [], 0
      while len(pending) > (0 if rest else 2 * n_threads):
        yield from pending.popleft().result()
      if rest:
        yield from _encode_long(itertools.chain([text], rest), place, tokenizer)
    for future in pending:
      yield from future.result()
    yield from encode(group)


def _documents(
  source: Source,
) -> Iterator[tuple[str, str, Iterator[str] | None]]:
  """Yields (text, place, None) for each document that is short enough to hold.

  For a longer one it yields its beginning, its file, and an iterator of the
  rest.
  """
  for part in source.parts:
    records, held, size = part.read(), [], 0
    for record in records:
      held.append(source.text(record))
      size += len(held[-1])
      if not record.continues:
        yield ''.join(held), record.place, None
        held, size = [], 0
      elif size > _GROUP:  # Only a plain text goes on, and to its file's end.
        yield ''.join(held), str(part.shard.origin), map(source.text, records)
        held = []
    if held:  # A split may end in the middle of a text.
      yield ''.join(held), str(part.shard.origin), None


def _encode_long(
  passages: Iterator[str], file: str, tokenizer: tokenizers.Tokenizer
) -> Iterator[Piece]:
  """Tokenizes one long document in pieces.

  Their counts of characters and bytes are right only in their sum.
  """
  n_characters = n_bytes = 0

  def counted(text: str) -> str:
    nonlocal n_characters, n_bytes
    n_characters += len(text)
    n_bytes += len(text.encode())
    return text

  vectors = tokenizer.encode_pieces(map(counted, passages))
  try:
    for ids, after in itertools.pairwise(itertools.chain(vectors, [None])):
      yield Piece(n_characters, n_bytes, cast(np.ndarray, ids), after is None)
      n_characters = n_bytes = 0
  except ValueError as error:
    is_placed = str(error).startswith(file)  # If it is the reader's.
    raise ValueError(error if is_placed else f'{file}: {error}') from None


def stats(
  source: Source, tokenizer: tokenizers.Source = 'byte'
) -> dict[str, Any]:
  """Counts a source's documents, and measures their lengths.

  Returns:
    A dictionary with 'documents', their number, and with 'characters', 'bytes'
    and 'tokens'. Each of those has the 'total', 'min', 'mean' and 'max' length,
    and a 'histogram' that counts documents by the least power of two that holds
    them.
  """
  units = 'characters', 'bytes', 'tokens'
  seen: Any = [collections.Counter() for _ in units]
  lengths = [0, 0, 0]
  for piece in pieces(source, tokenizers.load(tokenizer, with_start=True)):
    own = piece.n_characters, piece.n_bytes, len(piece.ids)
    lengths = [a + b for a, b in zip(lengths, own, strict=True)]
    if piece.is_last:
      for counter, length in zip(seen, lengths, strict=True):
        counter[length] += 1
      lengths = [0, 0, 0]
  if not seen[0]:
    raise ValueError('The source has no documents.')

  def summary(counter: collections.Counter[int]) -> dict[str, Any]:
    total, histogram = 0, collections.Counter[int]()
    for length, count in sorted(counter.items()):
      total += length * count
      histogram[length and power_of_two(length)] += count
    return {
      'total': total,
      'min': min(counter),
      'mean': total / counter.total(),
      'max': max(counter),
      'histogram': dict(histogram),
    }

  summaries = dict(zip(units, map(summary, seen), strict=True))
  return {'documents': seen[0].total(), **summaries}


def prepare(
  source: Source,
  folder: str | os.PathLike[str],
  tokenizer: tokenizers.Source = 'byte',
  end_token: int | str | None = None,
  format: str = 'tokens',
  control_code: str | None = None,
  length: int | None = None,
) -> dict[str, Any]:
  """Tokenizes a source into a new folder, on every core and in bounded memory.

  Returns the folder's manifest, with its counts of 'documents', 'tokens' and
  'bytes'.

  Args:
    source: The documents. Empty ones are left out.
    folder: It must not exist yet, or be empty.
    tokenizer: Anything that `tokenizers.load` takes. It is stored too.
    end_token: An id, or its text, to put after each document. By default it is
      the tokenizer's, if that has one.
    format: 'tokens' for `prepared_inputs`, or 'tfrecords'.
    control_code: A token that is to open each row of training, as in CTRL.
    length: With a control code, that of TFRecords of `input` and `output`.
  """
  cuts = control_code and format == 'tfrecords'
  is_valid = (length or 0) >= 2 if cuts else length is None
  if not is_valid:
    raise ValueError(
      'A length, of 2 or more, goes with TFRecords that have a control code.'
    )
  if length:
    limits.require_count('length', length, limits.MAX_TOKENS)
  if format not in ('tokens', 'tfrecords'):
    raise ValueError(f"The format is 'tokens' or 'tfrecords', not {format!r}.")
  tokenizer = tokenizers.load(tokenizer, with_start=True)
  end = end_ids(tokenizer, end_token)
  code = token_id(tokenizer, control_code) if control_code else None
  dtype = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder('<')
  digest, counts = hashlib.sha256(), collections.Counter[str]()

  def documents() -> Iterator[tuple[np.ndarray, bool]]:
    is_open = False
    for _, n_bytes, ids, is_last in pieces(source, tokenizer):
      if is_open or n_bytes:
        ids = np.append(ids, end) if is_last and end else ids
        ids, is_open = ids.astype(dtype, copy=False), not is_last
        counts.update(tokens=len(ids), bytes=n_bytes, documents=int(is_last))
        digest.update(ids.tobytes() + bytes([is_last]))
        yield ids, is_last

  with saved.new_folder(folder) as temporary:
    if format == 'tokens':
      _write_tokens(documents(), temporary)
    else:
      texts = (ids for ids, _ in documents())
      examples: Any = ({'tokens': ids.tolist()} for ids in texts)
      if code is not None and length:
        examples = ctrl_records.records(texts, code, length, tokenizer.unknown)
      with open(temporary / 'tokens.tfrecords', 'wb') as file:
        for example in examples:
          tfrecords.write(file, example)
        if counts['tokens'] and not file.tell():
          raise ValueError(
            f'The text gives no record of {length} known tokens.'
          )
    if not counts['tokens']:
      raise ValueError('The source has no text.')
    manifest = {
      'format': saved.FORMAT,
      'dtype': dtype.str,
      'end_token': end[0] if end else None,
      'control_code': code,
      'hash': digest.hexdigest()[:16],
      **counts,
    }
    (temporary / tokenizers.FILE).write_text(tokenizer.to_json(), 'utf-8')
    manifest['checksum'] = checksum(manifest, temporary)
    (temporary / MANIFEST).write_text(json.dumps(manifest, indent=2) + '\n')
  return manifest


def checksum(manifest: dict[str, Any], folder: pathlib.Path) -> int:
  """The CRC-32C of a manifest's other fields and of the folder's tokenizer."""
  fields = {key: value for key, value in manifest.items() if key != 'checksum'}
  text = json.dumps(fields, sort_keys=True)
  text += (folder / tokenizers.FILE).read_text('utf-8', 'replace')
  return google_crc32c.value(text.encode())


def token_id(tokenizer: tokenizers.Tokenizer, token: int | str) -> int:
  """Returns the id of one token, which is given as an id or as its text."""
  ids: Any = [token]
  if isinstance(token, str):
    ids = tokenizer.with_conventions(prefix=()).encode(token).tolist()
  if (
    len(ids) != 1
    or not 0 <= ids[0] < tokenizer.vocab_size
    or ids[0] == tokenizer.unknown
  ):
    raise ValueError(f'{token!r} is not one token of the tokenizer.')
  return ids[0]


def end_ids(
  tokenizer: tokenizers.Tokenizer, end: int | str | None
) -> list[int]:
  """Returns [the id of `end`], or else [the tokenizer's end token], or []."""
  end = tokenizer.end_token if end is None else end
  return [] if end is None else [token_id(tokenizer, end)]


def _write_tokens(documents: Iterator[Any], folder: pathlib.Path) -> None:
  position = 0
  with open(folder / TOKENS, 'wb') as tokens, open(folder / ENDS, 'wb') as ends:
    for ids, is_last in documents:
      tokens.write(ids.tobytes())
      position += len(ids)
      if is_last:
        ends.write(position.to_bytes(8, 'little'))
  array_file.write(folder / TOKENS)
  array_file.write(folder / ENDS)
