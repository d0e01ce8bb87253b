"""Text to ids and back: one interface, and a file for each kind."""

import codecs
import json
import os
import pathlib
from typing import Any

from jaxlm import hub
from jaxlm.checkpoints import location
from jaxlm.tokenizers.base import Detokenizer, Tokenizer
from jaxlm.tokenizers.bytes import ByteTokenizer
from jaxlm.tokenizers.characters import CharTokenizer
from jaxlm.tokenizers.cpm import CpmTokenizer
from jaxlm.tokenizers.ctrl import CtrlTokenizer
from jaxlm.tokenizers.huggingface import HuggingFaceTokenizer, train_bpe
from jaxlm.tokenizers.sentencepiece import SentencePieceTokenizer
from jaxlm.tokenizers.subword import SubwordTokenizer
from jaxlm.tokenizers.tiktoken import TiktokenTokenizer

FILE = 'tokenizer.json'
Source = Tokenizer | str | os.PathLike[str]
_SUFFIXES = ('.json', '.model', '.subword', '.tiktoken')
# The first that recognises a folder's files reads them.
_KINDS: tuple[type[Tokenizer], ...] = (
  CpmTokenizer,
  CtrlTokenizer,
  HuggingFaceTokenizer,
  SentencePieceTokenizer,
  SubwordTokenizer,
  TiktokenTokenizer,
  ByteTokenizer,
  CharTokenizer,
)


def load(source: Source, with_start: bool = False) -> Tokenizer:
  """Takes 'byte', 'tiktoken:NAME', a file, a folder or a Hugging Face id.

  Args:
    source: docs/pretrained.md lists the formats.
    with_start: Whether the tokenizer of a Hugging Face model opens each text as
      it does for that model, with Llama's <s> for instance.
  """
  if isinstance(source, Tokenizer):
    return source
  if source == 'byte':
    return ByteTokenizer()
  if source in ('char', 'bpe'):
    raise ValueError(f'Only text_inputs.tokenizer can be {source!r}.')
  if str(source).startswith('tiktoken:'):
    return TiktokenTokenizer.named(str(source).partition(':')[2])
  path = location(source)
  if not path.exists():
    # Hugging Face still knows its oldest models by one word, such as 'gpt2'.
    if path.suffix in _SUFFIXES or not hub.is_id(source, bare=True):
      raise FileNotFoundError(f'There is no tokenizer {source}.')
    path = hub.download(str(source), hub.SMALL_FILES)
  if (tokenizer := find(path)) is None:
    raise ValueError(
      f'{source} is not a tokenizer, or a folder with one. jaxlm reads '
      "tokenizer.json, SentencePiece's .model, .tiktoken and .subword files, "
      "and folders with CPM's, CTRL's or GPT-2's vocabulary."
    )
  if with_start and (path / 'config.json').exists():
    return getattr(tokenizer, 'with_start', lambda: tokenizer)()
  return tokenizer


def find(path: pathlib.Path) -> Tokenizer | None:
  """The tokenizer in a file or a folder, if there is one."""
  try:
    if path.is_dir() and (path / FILE).exists():
      path /= FILE
    fields = _definition(path)
    if fields is None:
      return next(filter(None, (k.from_files(path) for k in _KINDS)), None)
    if (name := fields.pop('kind', None)) is None:
      return HuggingFaceTokenizer(json.dumps(fields))
    conventions = fields.pop('conventions', {})
    tokenizer = {kind.kind: kind for kind in _KINDS}[name](**fields)
    return tokenizer.with_conventions(**conventions)
  except (ImportError, OSError):
    raise
  except Exception as error:  # The libraries raise bare Exceptions.
    raise ValueError(f'{path} is not a tokenizer: {error}') from None


def _definition(path: pathlib.Path) -> dict[str, Any] | None:
  """The fields of a tokenizer.json, whatever it is called."""
  contents = b'' if path.is_dir() else path.read_bytes()
  if not contents.lstrip(codecs.BOM_UTF8 + b' \r\n').startswith(b'{'):
    return None
  fields = json.loads(contents)
  # A vocab.json has ids for values.
  return None if all(type(x) is int for x in fields.values()) else fields
