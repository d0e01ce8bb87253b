"""Hugging Face's tokenizer.json, and training byte-level BPE."""

import functools
import pathlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from jaxlm.checkpoints.saved import read_json
from jaxlm.tokenizers import long_texts, transformers_files
from jaxlm.tokenizers.conventions import Conventions
from jaxlm.tokenizers.interface import (
  RESERVED,
  Ids,
  Span,
  Tokenizer,
  added_tokens,
  lines,
  probe_texts,
  read_model,
)
from jaxlm.tokenizers.transformers_files import END_OF_TEXT, named_token

# 100,000 characters and on to a line that ends in a word, where GPT-2's do too.
_PIECE = re.compile(r'.{100000,}?(?<=\w)(?=\n)|.+', re.DOTALL)


class HuggingFaceTokenizer(Tokenizer):
  """A tokenizer of Hugging Face's `tokenizers` library.

  Args:
    definition: The text of a tokenizer.json.
    prefix: The ids to put before every text.
  """

  kind = 'huggingface'

  def __init__(self, definition: str, prefix: Sequence[int] = ()) -> None:
    self.definition, self.fields = definition, {'definition': definition}
    self.conventions = Conventions(prefix)

  @functools.cached_property
  def pipeline(self) -> tokenizers.Tokenizer:
    """The library's tokenizer, with the settings of `conventions.config`."""
    return transformers_files.pipeline(self.definition, self.conventions.config)

  @functools.cached_property
  def vocab_size(self) -> int:  # type: ignore[override]
    return max(self.pipeline.get_vocab().values()) + 1

  @functools.cached_property
  def special_tokens(self) -> dict[str, int]:  # type: ignore[override]
    added = self.pipeline.get_added_tokens_decoder().items()
    return {token.content: i for i, token in added if token.special}

  @functools.cached_property
  def _verbatim(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
    """A pipeline for which special tokens are text, unless they are marked.

    The mark replaces a token's first character. The dictionary gives each
    marked token's true id.
    """
    config, true_ids = self.conventions.config, dict[Any, int]()
    pipeline = transformers_files.pipeline(self.definition, config)
    pipeline.encode_special_tokens = True
    added = pipeline.get_added_tokens_decoder()
    for text, i in self.special_tokens.items():
      strips = {'lstrip': added[i].lstrip, 'rstrip': added[i].rstrip}
      marked = RESERVED + text[1:]
      token = tokenizers.AddedToken(marked, normalized=False, **strips)
      pipeline.add_tokens([token])
      true_ids[pipeline.token_to_id(marked)] = i
    return pipeline, true_ids

  def with_conventions(self, **changes: Any) -> Self:
    tokenizer = super().with_conventions(**changes)
    if 'config' in changes:
      for name in ('pipeline', 'vocab_size', 'special_tokens', '_verbatim'):
        vars(tokenizer).pop(name, None)
    return tokenizer

  @classmethod
  def from_files(cls, path: pathlib.Path) -> Tokenizer | None:
    """Reads GPT-2's vocab.json and merges.txt."""
    path = path.parent if path.name == 'vocab.json' else path
    if not (path / 'vocab.json').exists() or not (path / 'merges.txt').exists():
      return None
    vocab = read_json(path / 'vocab.json')
    merges: list[Any] = [
      tuple(line.split(' '))
      for line in lines(path / 'merges.txt')
      if line and not line.startswith('#version')
    ]
    config = read_json(path / transformers_files.CONFIG)
    tokenizer = _byte_level(
      models.BPE(vocab, merges), bool(config.get('add_prefix_space'))
    )
    if END_OF_TEXT in vocab:
      tokenizer.add_special_tokens([END_OF_TEXT])
    transformers_files.add_numbered(tokenizer, added_tokens(path))
    start = transformers_files.text(config.get('bos_token')) or END_OF_TEXT
    end = transformers_files.text(config.get('eos_token')) or END_OF_TEXT
    if config.get('add_bos_token') or config.get('add_eos_token'):
      ids = tokenizer.get_vocab()
      set_template(
        tokenizer,
        [ids[start]] if config.get('add_bos_token') else [],
        [ids[end]] if config.get('add_eos_token') else [],
      )
    return cls(tokenizer.to_str())

  def configured(self, folder: pathlib.Path) -> Tokenizer:
    model = folder / 'tokenizer.model'
    tokenizer = self.with_conventions(
      config=transformers_files.read_config(folder),
      sentencepiece=read_model(model) if model.exists() else None,
    )
    config = tokenizer.conventions.config
    start, end = (
      tokenizer.pipeline.token_to_id(token) if token else None
      for token in (named_token(config, f'{x}_token') for x in ('bos', 'eos'))
    )
    return tokenizer.with_conventions(start_token=start, end_token=end)

  def opening(self, folder: pathlib.Path) -> Sequence[int]:
    return template_ids(self.pipeline)[0] or self.conventions.prefix

  def closing(self, folder: pathlib.Path) -> Sequence[int]:
    model = transformers_files.model_files(folder).get('config.json', {})
    has_source = bool(model.get('is_encoder_decoder'))
    return (
      super().closing(folder) or template_ids(self.pipeline)[1] * has_source
    )

  def _origins(self) -> set[str]:
    # The library writes one form, whichever of its versions wrote the file.
    plain = transformers_files.pipeline(self.definition, {}).to_str()
    return {plain, self.conventions.sentencepiece or plain}

  def _probe_texts(self) -> list[str]:
    added = self.pipeline.get_added_tokens_decoder().values()
    return probe_texts(token.content for token in added)

  def encode(self, text: str) -> np.ndarray:
    if len(text) > long_texts.WINDOW:  # It takes 200 bytes a character.
      return np.concatenate(list(self.encode_pieces([text])))
    return self._encode_at_once(text)

  def encode_pieces(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
    return long_texts.encode(self._encode_at_once, pieces)

  def encode_chat(
    self, text: str, spans: Sequence[Span], special_at: Sequence[int] | None
  ) -> tuple[np.ndarray, np.ndarray]:
    pipeline, true_ids = self.pipeline, dict[int, int]()
    if special_at is not None:
      (pipeline, true_ids), characters = self._verbatim, list(text)
      for i in special_at:
        characters[i] = RESERVED
      text = ''.join(characters)
    encoding = _encoding(pipeline.encode_batch, text)
    # A unigram model has its special tokens among its pieces too.
    if forged := set(encoding.ids) & set(true_ids.values()):
      raise ValueError(
        f'A message has text that this tokenizer can only make the special '
        f'token {pipeline.id_to_token(min(forged))}. Remove it.'
      )
    ids = np.array([true_ids.get(i, i) for i in encoding.ids], np.int32)
    starts, ends = np.array(encoding.offsets, int).reshape(-1, 2).T
    for i in np.flatnonzero(
      np.isin(ids, [*self.special_tokens.values()])
    ).tolist():
      # One that ends a header may have taken a reply's first spaces.
      ends[i] = starts[i] + len(text[starts[i] : ends[i]].rstrip())
    # The offsets of a token of spaces may both be at its end.
    starts = np.minimum(starts, ends - 1)
    firsts, lasts = np.array([(-1, -1), *spans]).T
    return ids, starts < lasts[firsts.searchsorted(ends) - 1]

  def _encode_at_once(self, text: str) -> np.ndarray:
    encoding = _encoding(self.pipeline.encode_batch_fast, text)
    ids, prefix = encoding.ids, list(self.conventions.prefix)
    # A text may spell out its own <s>, as a rendered chat does. An ordinary
    # token that also serves as the start token is part of the text.
    for n in range(len(prefix), 0, -1):
      added = (
        ids[:n] == prefix[-n:] and self.pipeline.get_added_tokens_decoder()
      )
      if added and ids[0] in added:
        return np.array(prefix[:-n] + ids, np.int32)
    return np.array(prefix + ids, np.int32)

  def decode(self, ids: Ids) -> str:
    ids, prefix = list(ids), list(self.conventions.prefix)
    if ids[: len(prefix)] == prefix:
      ids = ids[len(prefix) :]
    return self.pipeline.decode(ids, skip_special_tokens=False)

  def to_json(self) -> str:
    return super().to_json() if self.conventions.given() else self.definition


def _encoding(encode: Callable[..., Any], text: str) -> tokenizers.Encoding:
  """By a call for batches, since only those release the interpreter's lock."""
  try:
    return encode([text], add_special_tokens=False)[0]
  except Exception as error:  # The library raises bare Exceptions.
    raise ValueError(f'The tokenizer cannot encode it: {error}') from None


def template_ids(
  tokenizer: tokenizers.Tokenizer,
) -> tuple[list[int], list[int]]:
  """The ids that the library puts before each text, and those after it."""
  probe = tokenizers.Tokenizer(models.WordLevel({'a': 0}, 'a'))
  probe.post_processor = tokenizer.post_processor
  encoding = probe.encode('a')
  is_text = [each is not None for each in encoding.sequence_ids]
  n = [*is_text, True].index(True)
  return encoding.ids[:n], encoding.ids[n + 1 :]


def set_template(
  tokenizer: tokenizers.Tokenizer,
  prefix: Sequence[int],
  suffix: Sequence[int] = (),
) -> None:
  """Has the library put some ids before each text, and some after it."""
  tokenizer.post_processor = processors.TemplateProcessing(
    single=[
      *(f'start_{i}' for i in prefix),
      '$A',
      *(f'start_{i}' for i in suffix),
    ],
    special_tokens=[
      {'id': f'start_{i}', 'ids': [i], 'tokens': [tokenizer.id_to_token(i)]}
      for i in {*prefix, *suffix}
    ],
  )


def _byte_level(model: Any, prefix_space: bool = False) -> tokenizers.Tokenizer:
  """GPT-2's pipeline, around a model of tokens."""
  tokenizer = tokenizers.Tokenizer(model)
  tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(prefix_space)
  tokenizer.decoder = decoders.ByteLevel()
  return tokenizer


def train_bpe(
  texts: Iterable[str], vocab_size: int, special_tokens: Sequence[str] = ()
) -> HuggingFaceTokenizer:
  """Learns a byte-level BPE tokenizer, like GPT-2's, from some texts.

  Args:
    texts: The documents. They are read once, and not kept.
    vocab_size: With the 256 bytes and the special tokens. The result is smaller
      if no pair of tokens repeats before then.
    special_tokens: Texts that are always one token. They get the first ids.
  """
  if '' in special_tokens:
    raise ValueError('A special token cannot be empty.')
  if not 256 + len(special_tokens) <= vocab_size <= 2**22:
    raise ValueError(
      f'The vocabulary size is from {256 + len(special_tokens)}, for the bytes '
      f'and special tokens, to {2**22}; got {vocab_size}.'
    )
  trainer = trainers.BpeTrainer(
    vocab_size=vocab_size,
    min_frequency=2,
    special_tokens=list(special_tokens),
    initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    show_progress=False,
  )
  tokenizer = _byte_level(models.BPE())
  texts = [texts] if isinstance(texts, str) else texts
  # The library takes 200 bytes a character, so a corpus goes in pieces.
  pieces = (match[0] for text in texts for match in _PIECE.finditer(text))
  tokenizer.train_from_iterator(pieces, trainer)
  return HuggingFaceTokenizer(tokenizer.to_str())
