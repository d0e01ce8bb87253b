"""What the files beside a vocabulary mean to transformers 5.

Its classes for GPT-2, Qwen, Llama and T5 take little but the tokens and merges
of a tokenizer.json, and build the other steps anew from tokenizer_config.json.
"""

import json
import pathlib
from collections.abc import Mapping
from typing import Any

import tokenizers

from jaxlm.checkpoints.saved import read_json

Config = Mapping[str, Any]

CONFIG = 'tokenizer_config.json'
GENERIC, GPT2 = 'PreTrainedTokenizerFast', 'GPT2Tokenizer'
LLAMA, T5 = 'LlamaTokenizer', 'T5Tokenizer'
QWEN2, QWEN3_5 = 'Qwen2Tokenizer', 'Qwen3_5Tokenizer'
END_OF_TEXT = '<|endoftext|>'
_NAMED = ('bos', 'eos', 'unk', 'sep', 'pad', 'cls', 'mask')
_FLAGS = ('single_word', 'lstrip', 'rstrip', 'normalized', 'special')
_DEFAULT_TOKENS = {
  GPT2: dict.fromkeys(('bos_token', 'eos_token', 'unk_token'), END_OF_TEXT),
  LLAMA: {'bos_token': '<s>', 'eos_token': '</s>', 'unk_token': '<unk>'},
  T5: {'eos_token': '</s>', 'unk_token': '<unk>', 'pad_token': '<pad>'},
}
# By a model's type, where no file names a class.
_DEFAULT_CLASSES = {'gpt2': GPT2, 't5': T5}
# And whatever class the files name.
FORCED_CLASSES = {'qwen2': QWEN2, 'qwen3_5': QWEN3_5}
# How Qwen's classes split words. They differ in what counts as a letter.
_QWEN_LETTERS = {QWEN2: r'\p{L}', QWEN3_5: r'\p{L}\p{M}'}
_QWEN_WORDS = (
  r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTERS]+|\p{N}"
  r'| ?[^\sLETTERS\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+'
)


def model_files(folder: pathlib.Path) -> dict[str, dict[str, Any]]:
  """A model's config.json and generation_config.json, where it has them."""
  config = folder / 'config.json'
  # Other programs use the name too, and not always for a JSON object.
  if not config.is_file() or b'"model_type"' not in config.read_bytes():
    return {}
  names = 'config.json', 'generation_config.json'
  files = {n: read_json(folder / n) for n in names if (folder / n).is_file()}
  return files if 'model_type' in files.get('config.json', {}) else {}


def token_ids(
  files: Mapping[str, Config], key: str, vocab_size: int
) -> list[int] | None:
  """The ids of a key such as 'eos_token_id' in `model_files`, if one has it."""
  model = files.get('config.json', {})
  for config in (
    files.get('generation_config.json'),
    model,
    model.get('text_config'),
  ):
    if isinstance(config, dict) and (ids := config.get(key)) is not None:
      # A small model's config may keep its family's default, which it lacks.
      ids = ids if isinstance(ids, list) else [ids]
      return [i for i in ids if type(i) is int and 0 <= i < vocab_size]
  return None


def read_config(folder: pathlib.Path) -> dict[str, Any]:
  """One tokenizer_config.json that says what all of a folder's files say.

  It is empty if the folder holds neither such a file nor a model.
  """
  config = read_json(folder / CONFIG)
  model = model_files(folder).get('config.json', {})
  if not config and not model:
    return {}
  config.pop('auto_map', None)  # It names code, which does not travel.
  config['tokenizer_class'] = (
    FORCED_CLASSES.get(str(model.get('model_type')))
    or config.get('tokenizer_class')
    or model.get('tokenizer_class')
    or _DEFAULT_CLASSES.get(str(model.get('model_type')), GENERIC)
  )
  if 'added_tokens_decoder' not in config:
    for key, value in read_json(folder / 'special_tokens_map.json').items():
      config[key] = [*map(text, value)] if type(value) is list else text(value)
      if isinstance(value, dict) and 'content' in value:
        config[key] = {**value, '__type': 'AddedToken', 'special': True}
  if templates := _chat_templates(folder):
    config['chat_template'] = templates
  return config


def _chat_templates(folder: pathlib.Path) -> str | list[dict[str, str]]:
  """The chat templates in .jinja files, in the form that a config has them."""
  others = sorted((folder / 'additional_chat_templates').glob('*.jinja'))
  files = {'default': folder / 'chat_template.jinja'}
  files |= {file.stem: file for file in others}
  named = [
    {'name': name, 'template': file.read_text('utf-8')}
    for name, file in files.items()
    if file.exists()
  ]
  return named[0]['template'] if named and not others else named


def class_name(config: Config) -> str:
  """The tokenizer class that a config names, without its 'Fast'."""
  return config.get('tokenizer_class', GENERIC).removesuffix('Fast')


def text(token: Any) -> Any:
  """A token's text. A config has it as a string, or in an object with flags."""
  return token.get('content', token) if isinstance(token, dict) else token


def named_token(config: Config, key: str) -> str | None:
  """The text of a token such as 'eos_token'."""
  defaults = _DEFAULT_TOKENS.get(class_name(config), {})
  return text(config.get(key, defaults.get(key)))


def added_token(token: Any, **defaults: bool) -> tokenizers.AddedToken:
  given = token if isinstance(token, dict) else {}
  flags = {key: given[key] for key in _FLAGS if key in given}
  return tokenizers.AddedToken(text(token), **defaults | flags)


def pipeline(definition: str, config: Config) -> tokenizers.Tokenizer:
  """The tokenizer that transformers makes of a tokenizer.json and a config."""
  name = class_name(config)
  # Llama 3 and its kin name Llama's class, and are not rebuilt.
  is_llama = name == LLAMA and '"ByteLevel"' not in definition
  if is_llama or name in (GPT2, *_QWEN_LETTERS):
    fields = json.loads(definition)
    if 'merges' in fields['model']:
      definition = json.dumps(_rebuilt(fields, config))
  elif name == T5:
    definition = json.dumps(_rebuilt_for_t5(json.loads(definition)))
  tokenizer = tokenizers.Tokenizer.from_str(definition)
  # A file made for a classifier would otherwise cut a corpus to one input.
  tokenizer.no_truncation()
  tokenizer.no_padding()
  step, wanted = tokenizer.pre_tokenizer, config.get('add_prefix_space')
  is_generic = name in ('PreTrainedTokenizer', 'TokenizersBackend', LLAMA)
  is_byte_level = isinstance(step, tokenizers.pre_tokenizers.ByteLevel)
  if is_byte_level and wanted is not None and not is_generic:
    step.add_prefix_space = wanted
  _add_tokens(tokenizer, config)
  tokenizer.encode_special_tokens = bool(config.get('split_special_tokens'))
  return tokenizer


def _rebuilt(fields: dict[str, Any], config: Config) -> dict[str, Any]:
  """A tokenizer.json with the steps of GPT-2's, Qwen's or Llama's class."""
  is_llama = class_name(config) == LLAMA
  model = {key: fields['model'][key] for key in ('vocab', 'merges')}
  model |= {'type': 'BPE', 'fuse_unk': is_llama, 'byte_fallback': is_llama}
  first: dict[str, Any]
  last: dict[str, Any]
  if is_llama:
    has_space = config.get('add_prefix_space') is not False
    scheme = 'always' if config.get('legacy') else 'first'
    first = {
      'type': 'Metaspace',
      'replacement': '▁',
      'prepend_scheme': scheme if has_space else 'never',
      'split': False,
    }
    steps = [
      {'type': 'Replace', 'pattern': {'String': '▁'}, 'content': ' '},
      {'type': 'ByteFallback'},
      {'type': 'Fuse'},
      {'type': 'Strip', 'content': ' ', 'start': int(has_space), 'stop': 0},
    ]
    last = {'type': 'Sequence', 'decoders': steps}
  else:
    first = last = {
      'type': 'ByteLevel',
      'add_prefix_space': False,
      'trim_offsets': True,
    }
  if letters := _QWEN_LETTERS.get(class_name(config)):
    words = {'Regex': _QWEN_WORDS.replace('LETTERS', letters)}
    has_space = bool(config.get('add_prefix_space'))
    steps = [
      {
        'type': 'Split',
        'pattern': words,
        'behavior': 'Isolated',
        'invert': False,
      },
      last | {'use_regex': False, 'add_prefix_space': has_space},
    ]
    first = {'type': 'Sequence', 'pretokenizers': steps}
  return fields | {
    'normalizer': {'type': 'NFC'} if letters else None,
    'pre_tokenizer': first,
    'model': model,
    'decoder': last,
  }


def _rebuilt_for_t5(fields: dict[str, Any]) -> dict[str, Any]:
  """A tokenizer.json with the steps of T5's class, which drops extra spaces."""
  given = fields.get('normalizer') or {}
  maps = (
    x
    for x in given.get('normalizers', [given])
    if x.get('type') == 'Precompiled'
  )
  spaces = {'type': 'Metaspace', 'replacement': '▁', 'prepend_scheme': 'always'}
  steps = [{'type': 'WhitespaceSplit'}, spaces]
  return fields | {
    'normalizer': next(maps, None),
    'pre_tokenizer': {'type': 'Sequence', 'pretokenizers': steps},
    'decoder': spaces,
  }


def _add_tokens(tokenizer: tokenizers.Tokenizer, config: Config) -> None:
  """Adds a config's tokens: those with ids, then those with only names."""
  numbered = config.get('added_tokens_decoder', {})
  add_numbered(tokenizer, {int(i): token for i, token in numbered.items()})
  defaults = _DEFAULT_TOKENS.get(class_name(config), {}).items()
  known = {k: t for k, t in defaults if tokenizer.token_to_id(t) is not None}
  given = known | dict(config)
  keys = dict.fromkeys([*(f'{name}_token' for name in _NAMED), *given])
  named = [given.get(key) for key in keys if key.endswith('_token')]
  extra = config.get('extra_special_tokens')
  named += extra.values() if isinstance(extra, dict) else ()
  if not isinstance(extra, list) or not extra:
    extra = config.get('additional_special_tokens') or []
  present = {t.content for t in tokenizer.get_added_tokens_decoder().values()}
  tokenizer.add_tokens(
    [
      added_token(token, special=True)
      for token in (*named, *extra)
      if isinstance(text(token), str) and text(token) not in present
    ]
  )


def add_numbered(
  tokenizer: tokenizers.Tokenizer, tokens: Mapping[int, Any]
) -> None:
  """Adds tokens, or sets their flags. Each must get the id that it is given."""
  present = tokenizer.get_added_tokens_decoder()
  added = {i: added_token(tokens[i]) for i in sorted(tokens)}
  tokenizer.add_tokens(
    [token for i, token in added.items() if repr(token) != repr(present.get(i))]
  )
  for i, token in added.items():
    if (found := tokenizer.token_to_id(token.content)) != i:
      raise ValueError(
        f'the added token {token.content!r} is listed as {i}, but its place in '
        f'the vocabulary is {found}. Correct {CONFIG}.'
      )
