"""A tokenizer in the form that Hugging Face's library reads."""

import base64
import pathlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers as library
from tokenizers import decoders, models, pre_tokenizers

from jaxlm import tokenizers
from jaxlm.inference.language_model import LanguageModel
from jaxlm.tokenizers import tokenizer_json, transformers_files

OWN_FILE = 'jaxlm_tokenizer.json'


class Unloaded(NamedTuple):
  """The attributes of a LanguageModel that its tokenizer's files depend on."""

  tokenizer: tokenizers.Tokenizer | None
  hf_config: Mapping[str, Any]
  end_tokens: Sequence[int]
  max_len: int | None
  has_start_token: bool
  takes_source: bool


def _byte_level_ids() -> dict[str, int]:
  """A byte is its own character, or if that is unprintable the next spare."""
  alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
  spare = (char for char in alphabet if ord(char) > 255)
  return {chr(i) if chr(i) in alphabet else next(spare): i for i in range(256)}


def write(
  own: tokenizers.Tokenizer | None,
  folder: pathlib.Path,
  start: Sequence[int] = (),
  is_source: bool = False,
) -> library.Tokenizer | None:
  """Writes a tokenizer as tokenizer.json, or else in jaxlm's own form.

  Args:
    own: The model's tokenizer. For None, nothing is written.
    folder: Where the file goes.
    start: Ids that the written tokenizer puts before each text.
    is_source: Whether it closes each text as a source, as with T5's </s>.

  Returns:
    The library's tokenizer, or None if it has no form for this kind.
  """
  prefix = list(start)
  match own:
    case None:
      return None
    case tokenizers.HuggingFaceTokenizer():
      tokenizer = library.Tokenizer.from_str(own.pipeline.to_str())
      prefix += own.conventions.prefix
    case tokenizers.ByteTokenizer():
      tokenizer = library.Tokenizer(models.BPE(_byte_level_ids(), []))
      tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
      )
      tokenizer.decoder = decoders.ByteLevel()
    case tokenizers.CharTokenizer():
      # As there is no such token, another character is an error and not lost.
      vocab = {own.decode([i]): i for i in range(own.vocab_size)}
      tokenizer = library.Tokenizer(models.BPE(vocab, [], unk_token='<unk>'))
      tokenizer.decoder = decoders.Fuse()
    case _:
      (folder / OWN_FILE).write_text(own.to_json(), 'utf-8')
      warnings.warn(
        f'A {own.kind} tokenizer has no form as a tokenizer.json. It is in '
        f'{OWN_FILE}, which only jaxlm reads.',
        stacklevel=1,
      )
      return None
  suffix = own.conventions.suffix if is_source else ()
  tokenizer_json.set_template(tokenizer, prefix, suffix)
  tokenizer.save(str(folder / tokenizers.FILE))
  return tokenizer


def opening(lm: LanguageModel | Unloaded) -> list[int]:
  """What must begin a text in transformers, which adds no start token itself.

  An encoder-decoder's text is its source, and its config names the start token.
  """
  return [0] if lm.has_start_token and not lm.takes_source else []


def write_for_transformers(
  lm: LanguageModel | Unloaded, folder: pathlib.Path
) -> dict[str, Any]:
  """Writes the vocabulary. Returns any tokenizer_config.json, by that name."""
  if (own := lm.tokenizer) is None:
    return {}
  config = dict(own.conventions.config)
  if lm.hf_config and config and not opening(lm) and _copy(own, folder):
    return {transformers_files.CONFIG: config}
  if (written := write(own, folder, opening(lm), lm.takes_source)) is None:
    return {}
  for key in ('bos_token', 'eos_token', 'unk_token'):
    token = transformers_files.named_token(config, key)
    if token and written.token_to_id(token) is not None:
      config.setdefault(key, token)  # It may be a default of the class.
  for key in ('add_bos_token', 'add_eos_token'):  # The template has the say.
    config.pop(key, None)
  config['model_max_length'] = lm.max_len
  # Any other class would rebuild the tokenizer in its own way.
  config['tokenizer_class'] = transformers_files.GENERIC
  added = written.get_added_tokens_decoder()
  if lm.end_tokens and lm.end_tokens[0] in added:
    config['eos_token'] = added[lm.end_tokens[0]].content
  if lm.takes_source and 0 in added:
    config['pad_token'] = added[0].content
  return {transformers_files.CONFIG: config}


def _copy(own: tokenizers.Tokenizer, folder: pathlib.Path) -> bool:
  """Writes the files that a tokenizer came in, if it has kept them."""
  match own:
    case tokenizers.HuggingFaceTokenizer():
      (folder / tokenizers.FILE).write_text(own.definition, 'utf-8')
      model = own.conventions.sentencepiece
    case tokenizers.SentencePieceTokenizer():
      model = own.fields['model']
    case _:
      return False
  if model:
    (folder / 'tokenizer.model').write_bytes(base64.b64decode(model))
  return True
