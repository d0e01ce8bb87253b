"""SentencePiece models."""

import base64
import importlib
import pathlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from jaxlm import extras
from jaxlm.tokenizers import tokenizer_json, transformers_files
from jaxlm.tokenizers.conventions import Conventions
from jaxlm.tokenizers.interface import (
  Ids,
  Tokenizer,
  added_tokens,
  probe_texts,
  read_model,
)


def processor(model: str, extra: str) -> Any:
  """Loads a model from base64. `extra` is what to install if that fails."""
  library = extras.require('sentencepiece', extra)
  return library.SentencePieceProcessor(model_proto=base64.b64decode(model))


class SentencePieceTokenizer(Tokenizer):
  """A SentencePiece model as a tokenizer.

  Args:
    model: The contents of a .model file, in base64.
    prefix: The ids to put before every text.
  """

  kind = 'sentencepiece'

  def __init__(self, model: str, prefix: Sequence[int] = ()) -> None:
    self._processor = pieces = processor(model, 'sentencepiece')
    self.fields, self.vocab_size = {'model': model}, pieces.vocab_size()
    end = pieces.eos_id()
    self.conventions = Conventions(prefix, end_token=end if end >= 0 else None)
    self.special_tokens = {
      pieces.id_to_piece(i): i
      for i in range(self.vocab_size)
      if pieces.is_control(i) or pieces.is_unknown(i)
    }
    longest_first = sorted(self.special_tokens, key=len, reverse=True)
    self._splitter = re.compile(f'({"|".join(map(re.escape, longest_first))})')

  @classmethod
  def from_files(cls, path: pathlib.Path) -> Tokenizer | None:
    file = path / 'tokenizer.model' if path.is_dir() else path
    if file.suffix.lower() != '.model' or not file.exists():
      return None
    return cls.from_file(file)

  @classmethod
  def from_file(cls, path: pathlib.Path) -> Tokenizer:
    return cls(read_model(path))

  def configured(self, folder: pathlib.Path) -> Tokenizer:
    config, added = transformers_files.read_config(folder), added_tokens(folder)
    if transformers_files.class_name(config) == transformers_files.LLAMA:
      llama = _as_bpe(self.fields['model'])
      transformers_files.add_numbered(llama, added)
      end = self.end_token if config.get('add_eos_token') else None
      ends = [] if end is None else [end]
      tokenizer_json.set_template(llama, self.opening(folder), ends)
      return tokenizer_json.HuggingFaceTokenizer(llama.to_str()).configured(
        folder
      )
    if added and max(added) >= self.vocab_size:
      change = f'adds {added[max(added)]["content"]!r} to'
    elif config.get('legacy') is False:
      change = 'sets legacy to false for'
    else:
      start = self._processor.bos_id()
      return self.with_conventions(
        config=config, start_token=start if config and start >= 0 else None
      )
    raise ValueError(
      f'it {change} tokenizer.model, which takes a tokenizer.json. Save the '
      'tokenizer again with transformers.'
    )

  def opening(self, folder: pathlib.Path) -> Sequence[int]:
    model = transformers_files.model_files(folder).get('config.json', {})
    config, start = (
      transformers_files.read_config(folder),
      self._processor.bos_id(),
    )
    opens = config.get('add_bos_token', model.get('model_type') == 'llama')
    return [start] if opens and start >= 0 else self.conventions.prefix

  def _origins(self) -> set[str]:
    return {self.fields['model']}

  def _probe_texts(self) -> list[str]:
    return probe_texts(self.special_tokens)

  def encode(self, text: str) -> np.ndarray:
    ids: list[int] = []
    prefix = list(self.conventions.prefix)
    # For transformers a literal </s> is that token, and for SentencePiece text.
    splits = prefix or self.conventions.config
    for i, part in enumerate(self._splitter.split(text) if splits else [text]):
      ids += (
        [self.special_tokens[part]] if i % 2 else self._processor.encode(part)
      )
    is_open = ids[: len(prefix)] == prefix
    return np.array(ids if is_open else prefix + ids, np.int32)

  def decode(self, ids: Ids) -> str:
    return self._processor.decode([int(i) for i in ids])


def _as_bpe(model: str) -> tokenizers.Tokenizer:
  """The tokens and merges that Llama's class in transformers derives."""
  format = importlib.import_module('sentencepiece.sentencepiece_model_pb2')
  pieces = format.ModelProto.FromString(base64.b64decode(model)).pieces
  vocab = {piece.piece: i for i, piece in enumerate(pieces)}
  merges = [
    (token[:i], token[i:])
    for token in vocab
    for i in range(1, len(token))
    if token[:i] in vocab and token[i:] in vocab
  ]
  tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
  tokenizer.add_tokens(
    [
      tokenizers.AddedToken(
        p.piece, normalized=False, special=p.type == p.CONTROL
      )
      for p in pieces
      if p.type in (p.CONTROL, p.USER_DEFINED)
    ]
  )
  rebuilt = {'tokenizer_class': transformers_files.LLAMA}
  return transformers_files.pipeline(tokenizer.to_str(), rebuilt)
