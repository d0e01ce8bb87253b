"""Finding a user's files, and opening them whether compressed or not."""

import bz2
import contextlib
import functools
import glob
import gzip
import io
import lzma
import os
import pathlib
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

if sys.version_info >= (3, 14):
  from compression import zstd
else:
  from backports import zstd

MAX_LINE = 2**26  # Characters.
# What the decompressors raise for a damaged file.
CORRUPTION_ERRORS = (
  OSError,
  EOFError,
  zlib.error,
  lzma.LZMAError,
  zipfile.BadZipFile,
  zstd.ZstdError,
)
_CHUNK = 2**16  # Bytes.
_BAD_BYTE = re.compile('[\udc80-\udcff]')


def matching(pattern: pathlib.Path) -> list[pathlib.Path]:
  """The files that a glob matches, in the order of their names.

  A part of the path that exists as it is written, such as a folder `d [1]`,
  stands for itself. So do the brackets in `d [1]*`, if some name has them.
  """

  def within(folders: set[pathlib.Path], part: str) -> set[pathlib.Path]:
    patterns = (f'{glob.escape(str(folder))}/{part}' for folder in folders)
    return {
      pathlib.Path(path)
      for each in patterns
      for path in glob.glob(each, recursive=True)
    }

  found = {pathlib.Path()}
  for part in pattern.parts:
    found = (
      {folder / part for folder in found if os.path.lexists(folder / part)}
      or within(found, part.replace('[', '[[]'))
      or within(found, part)
    )
  return sorted(filter(os.path.isfile, found), key=str)


def _with_arrow(codec: str, file: IO[bytes]) -> Any:
  import pyarrow

  return pyarrow.input_stream(file, compression=codec)


class _ConcatenatedStreams(io.RawIOBase):
  """The contents of compressed streams that follow one another in a file.

  `bz2.open` and `lzma.open` take a later stream that fails at its start for
  trailing bytes, and end there without an error.

  Args:
    new: Makes the decompressor of one stream.
    file: The compressed bytes.
    padding: A byte that may be repeated after a stream.
  """

  def __init__(
    self, new: Callable[[], Any], file: IO[bytes], padding: bytes
  ) -> None:
    self._new, self._file, self._padding = new, file, padding
    self._stream = new()

  def readable(self) -> bool:
    return True

  def readinto(self, buffer: Any) -> int:
    found = b''
    while not found:
      data = b''
      if self._stream.eof:
        data = self._stream.unused_data
        while not (data := data.lstrip(self._padding)):
          if not (data := self._file.read(_CHUNK)):
            return 0
        self._stream = self._new()
      elif self._stream.needs_input and not (data := self._file.read(_CHUNK)):
        raise EOFError('it ends within a compressed stream')
      found = self._stream.decompress(data, len(buffer))
    buffer[: len(found)] = found
    return len(found)


def _streams(new: Callable[[], Any], padding: bytes = b'') -> Any:
  return lambda file: io.BufferedReader(
    _ConcatenatedStreams(new, file, padding), _CHUNK
  )


def _zstd_decompressor() -> zstd.ZstdDecompressor:
  """A decompressor that accepts the largest window, of `zstd --long=31`."""
  window = zstd.DecompressionParameter.window_log_max
  return zstd.ZstdDecompressor(options={window: window.bounds()[1]})


def _unzipped(file: IO[bytes]) -> IO[bytes]:
  try:
    archive = zipfile.ZipFile(file)
    members = [
      name
      for name in archive.namelist()
      if not name.endswith('/') and not name.startswith('__MACOSX/')
    ]
    if len(members) == 1:
      return archive.open(members[0])
    cause = f'it holds {len(members)} files, not one'
  except (zipfile.BadZipFile, RuntimeError) as error:  # Or it has a password.
    cause = str(error)
  raise ValueError(f'{file.name} cannot be read: {cause}. Unpack it first.')


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
  '.gz': gzip.open,
  '.gzip': gzip.open,
  '.bz2': _streams(bz2.BZ2Decompressor),
  '.xz': _streams(lzma.LZMADecompressor, padding=b'\0'),
  '.lzma': _streams(lzma.LZMADecompressor),
  '.zst': _streams(_zstd_decompressor),
  '.zstd': _streams(_zstd_decompressor),
  '.lz4': functools.partial(_with_arrow, 'lz4'),
  '.br': functools.partial(_with_arrow, 'brotli'),
  '.zip': _unzipped,
}


@contextlib.contextmanager
def opened(path: pathlib.Path) -> Iterator[IO[bytes]]:
  """A file's bytes, decompressed as the ending of its name says."""
  decompress = _DECOMPRESSORS.get(path.suffix.lower(), contextlib.nullcontext)
  with path.open('rb') as file, decompress(file) as contents:
    yield contents


def unpacked_name(path: pathlib.Path) -> str:
  """The name that a file would have once decompressed, in lower case."""
  if path.suffix.lower() == '.zip':
    with opened(path) as member:
      return f'{path.stem}/{member.name}'.lower()
  is_compressed = path.suffix.lower() in _DECOMPRESSORS
  return (path.stem if is_compressed else path.name).lower()


def lines(
  path: pathlib.Path, cut_long: bool = False
) -> Iterator[tuple[int, str]]:
  """The lines of a UTF-8 file, with their numbers from 1.

  A byte-order mark is dropped. Each line keeps its end, which becomes LF. A
  line of MAX_LINE characters or more is refused, or with `cut_long` comes in
  several pieces under one number.
  """
  number = 1
  with opened(path) as file:
    # Bad bytes are let through, so that the error can name their line.
    text = io.TextIOWrapper(file, 'utf-8-sig', 'surrogateescape')
    try:
      while line := text.readline(MAX_LINE):
        if '\0' in line or (not line.isascii() and _BAD_BYTE.search(line)):
          raise ValueError(
            f'{path}, line {number}, is not UTF-8, or has NUL bytes. Save it '
            'as UTF-8 text; or, if the file is compressed or binary, give it '
            "its format's ending."
          )
        if len(line) == MAX_LINE and not cut_long:
          raise ValueError(
            f'{path}, line {number}, has {MAX_LINE:,} characters or more. '
            'Break it into shorter lines.'
          )
        yield number, line
        number += line[-1] == '\n'
    except CORRUPTION_ERRORS as error:
      raise ValueError(
        f'{path} is truncated or corrupt near line {number}, or is not '
        f'compressed as its name says: {error}'
      ) from None
