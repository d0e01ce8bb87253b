"""A chat template, rendered in Jinja's sandbox as transformers renders it."""

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from jaxlm.tokenizers import transformers_files
from jaxlm.tokenizers.interface import Tokenizer


class _Generation(jinja2.ext.Extension):
  """Lets a template have `{% generation %}` blocks, which mean nothing here."""

  tags = {'generation'}  # noqa: RUF012

  def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
    next(parser.stream)
    return parser.parse_statements(('name:endgeneration',), drop_needle=True)


def _refuse(message: str) -> NoReturn:
  raise jinja2.TemplateError(message)


def _now(format: str) -> str:
  return datetime.datetime.now().strftime(format)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
  """Jinja's own filter would escape for HTML, and sort the keys."""
  return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(16)
def compiled(source: str) -> jinja2.Template:
  """The template that has this text, or a ValueError with its faulty line."""
  sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True,
    lstrip_blocks=True,
    extensions=[_Generation, jinja2.ext.loopcontrols],
  )
  sandbox.filters['tojson'] = _to_json
  sandbox.globals |= {'raise_exception': _refuse, 'strftime_now': _now}
  try:
    return sandbox.from_string(source)
  except jinja2.TemplateSyntaxError as error:
    raise ValueError(
      f'Line {error.lineno} of the chat template: {error.message}'
    ) from None


def render(tokenizer: Tokenizer, variables: Mapping[str, Any]) -> str:
  """The tokenizer's template, with `messages`, `tools` and other variables."""
  template = compiled(_source(tokenizer, variables.get('tools') is not None))
  usual = {'tools': None, 'documents': None, **_named_tokens(tokenizer)}
  try:
    return template.render(usual | dict(variables))
  except Exception as error:  # A template may raise whatever Python does.
    raise ValueError(f'The chat template refuses it: {error}') from None


def _source(tokenizer: Tokenizer, has_tools: bool) -> str:
  found = tokenizer.conventions.config.get('chat_template')
  if isinstance(found, list):
    named = {each['name']: each['template'] for each in found}
    found = (has_tools and named.get('tool_use')) or named.get('default')
  if not found:
    raise ValueError(
      'The tokenizer has no chat template. A base model has none; '
      '`tokenizer.with_chat_template` gives it one.'
    )
  return str(found)


def _named_tokens(tokenizer: Tokenizer) -> dict[str, str]:
  """Such as {'eos_token': '</s>'}."""
  config = tokenizer.conventions.config
  ids = {'bos_token': tokenizer.start_token, 'eos_token': tokenizer.end_token}
  keys = {*ids, *(key for key in config if key.endswith('_token'))}
  texts = {key: transformers_files.named_token(config, key) for key in keys}
  if 'tokenizer_class' not in config:  # It is not from transformers.
    plain = tokenizer.with_conventions(prefix=())
    texts |= {k: plain.decode([i]) for k, i in ids.items() if i is not None}
  return {key: text for key, text in texts.items() if isinstance(text, str)}
