"""Text to ids and back: one interface, and a file for each kind."""

import codecs
import json
import os
import pathlib
from typing import Any

from jaxlm import hub
from jaxlm.checkpoints import checksums, location, runs
from jaxlm.checkpoints.saved import read_json
from jaxlm.tokenizers import transformers_files
from jaxlm.tokenizers.bytes import ByteTokenizer
from jaxlm.tokenizers.characters import CharTokenizer
from jaxlm.tokenizers.conventions import Conventions
from jaxlm.tokenizers.conversations import ChatPrompt, Conversation
from jaxlm.tokenizers.cpm_jieba import CpmTokenizer
from jaxlm.tokenizers.ctrl_bpe import CtrlTokenizer
from jaxlm.tokenizers.interface import Detokenizer, Tokenizer
from jaxlm.tokenizers.sentencepiece import SentencePieceTokenizer
from jaxlm.tokenizers.subword import SubwordTokenizer
from jaxlm.tokenizers.tiktoken import TiktokenTokenizer
from jaxlm.tokenizers.tokenizer_json import HuggingFaceTokenizer, train_bpe

FILE = runs.TOKENIZER
Source = Tokenizer | str | os.PathLike[str]
_SUFFIXES = ('.json', '.model', '.subword', '.tiktoken')
# The config files of a folder speak of the files that have these names.
_USUAL_NAMES = (FILE, 'tokenizer.model', 'vocab.json')
# Without one of these, nothing ties a config.json to the file beside it.
_DESCRIPTIONS = (transformers_files.CONFIG, runs.MANIFEST, 'prepared.json')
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
  """Returns the tokenizer of a name, a file, a folder or a Hugging Face id.

  Args:
    source: 'byte'; 'tiktoken:NAME'; a tokenizer.json, or a .model, .tiktoken or
      .subword file; a folder with one, or with GPT-2's, CTRL's or CPM's
      vocabulary; or a Hugging Face id. A `Tokenizer` is returned as it is.
    with_start: Whether the tokenizer of a Hugging Face model starts each text
      as it does for that model, with Llama's <s> for instance, and closes a
      source so, with T5's </s>.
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
  folder = _folder(path)
  if with_start and folder and transformers_files.model_files(folder):
    return for_model(tokenizer, folder)
  return tokenizer


def find(path: pathlib.Path) -> Tokenizer | None:
  """The tokenizer in a file or a folder, if there is one."""
  folder = _folder(path)
  if folder and checksums.KEY in read_json(folder / runs.MANIFEST):
    runs.Run(folder).verify_tokenizer()
  try:
    if path.is_dir() and (path / FILE).exists():
      path /= FILE
    tokenizer, is_stored = _read(path)
    if tokenizer and folder:
      tokenizer = tokenizer if is_stored else tokenizer.configured(folder)
      tokenizer = _with_ids(tokenizer, folder)
    if tokenizer and not tokenizer.vocab_size:
      raise ValueError('it has no tokens.')
    return tokenizer
  except (ImportError, OSError):
    raise
  except Exception as error:  # The libraries raise bare Exceptions.
    raise ValueError(f'{path} is not a tokenizer: {error}') from None


def for_model(tokenizer: Tokenizer, folder: pathlib.Path) -> Tokenizer:
  """Returns a copy with the special ids of a folder's model."""
  opening, tokenizer = tokenizer.opening(folder), _with_ids(tokenizer, folder)
  closing = tokenizer.closing(folder)
  return tokenizer.with_conventions(prefix=opening, suffix=closing)


def _folder(path: pathlib.Path) -> pathlib.Path | None:
  """The folder whose config files apply to the tokenizer at `path`, if any."""
  if path.is_dir():
    return path
  is_described = any((path.parent / name).exists() for name in _DESCRIPTIONS)
  return path.parent if path.name in _USUAL_NAMES and is_described else None


def _read(path: pathlib.Path) -> tuple[Tokenizer | None, bool]:
  """The tokenizer, and whether the file holds its conventions too."""
  contents = b'' if path.is_dir() else path.read_bytes()
  fields: dict[str, Any] = {}
  if contents.lstrip(codecs.BOM_UTF8 + b' \r\n').startswith(b'{'):
    fields = json.loads(contents)
  if all(type(x) is int for x in fields.values()):  # As in a vocab.json.
    return next(filter(None, (k.from_files(path) for k in _KINDS)), None), False
  if (name := fields.pop('kind', None)) is None:
    return HuggingFaceTokenizer(contents.decode('utf-8-sig')), False
  conventions = fields.pop('conventions', {})
  tokenizer = {kind.kind: kind for kind in _KINDS}[name](**fields)
  return tokenizer.with_conventions(**conventions), True


def _with_ids(tokenizer: Tokenizer, folder: pathlib.Path) -> Tokenizer:
  """Copies the start and end tokens of a model, a run or prepared data."""
  files = transformers_files.model_files(folder)
  starts, ends = (
    transformers_files.token_ids(files, key, tokenizer.vocab_size) or []
    for key in ('bos_token_id', 'eos_token_id')
  )
  ends += read_json(folder / 'run.json').get('end_tokens') or []
  if (end := read_json(folder / 'prepared.json').get('end_token')) is not None:
    ends.append(end)
  ends = [i for i in ends if i < tokenizer.vocab_size]
  # Of a chat model's several, the tokenizer names the one that ends a turn.
  keeps_end = not ends or tokenizer.end_token in ends
  return tokenizer.with_conventions(
    start_token=starts[0] if starts else tokenizer.start_token,
    end_token=tokenizer.end_token if keeps_end else ends[0],
  )
