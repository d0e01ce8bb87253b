"""Text to ids and back: one interface, and a file for each kind."""

import json
import os
import pathlib

from jaxlm.tokenizers.base import Detokenizer, Tokenizer
from jaxlm.tokenizers.bytes import ByteTokenizer
from jaxlm.tokenizers.characters import CharTokenizer
from jaxlm.tokenizers.huggingface import HuggingFaceTokenizer

FILE = 'tokenizer.json'
Source = Tokenizer | str | os.PathLike[str]


def load(source: Source) -> Tokenizer:
  """Takes 'byte', a tokenizer.json, a folder with one, or a Hugging Face id."""
  if isinstance(source, Tokenizer):
    return source
  if source == 'byte':
    return ByteTokenizer()
  path = pathlib.Path(source).expanduser()
  if not path.exists() and path.suffix != '.json' and not path.is_absolute():
    return HuggingFaceTokenizer.from_hub(str(source))
  path = path / FILE if path.is_dir() else path
  contents = path.read_bytes()
  try:
    fields = json.loads(contents)
    match fields.get('kind'):
      case 'byte':
        return ByteTokenizer()
      case 'char':
        return CharTokenizer(fields['characters'])
    return HuggingFaceTokenizer(json.dumps(fields))
  except Exception as error:  # `tokenizers` raises bare Exceptions.
    raise ValueError(f'{path} is not a tokenizer: {error}') from None
