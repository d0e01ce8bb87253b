"""A tokenizer in the form that Hugging Face's library reads."""

import pathlib
import warnings
from collections.abc import Sequence

import tokenizers as library
from tokenizers import decoders, models, pre_tokenizers

from jaxlm import tokenizers
from jaxlm.tokenizers import huggingface

OWN_FILE = 'jaxlm_tokenizer.json'


def _byte_level_ids() -> dict[str, int]:
  """A byte is its own character, or if that is unprintable the next spare."""
  alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
  spare = (char for char in alphabet if ord(char) > 255)
  return {chr(i) if chr(i) in alphabet else next(spare): i for i in range(256)}


def write(
  own: tokenizers.Tokenizer | None,
  folder: pathlib.Path,
  start: Sequence[int] = (),
) -> library.Tokenizer | None:
  """Writes and returns one that puts `start` first, if there is such a form."""
  prefix = list(start)
  match own:
    case None:
      return None
    case tokenizers.HuggingFaceTokenizer():
      tokenizer = library.Tokenizer.from_str(own.definition)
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
  huggingface.set_template(tokenizer, prefix)
  tokenizer.save(str(folder / tokenizers.FILE))
  return tokenizer
