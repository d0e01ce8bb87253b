"""Conversations' ids and masks, under templates in four families' styles."""

import functools
import itertools
import json

import numpy as np
import pytest
import tokenizers as library
from support.corpora import TEXT
from support.exports import with_transformers
from support.paths import ROOT
from support.vocabularies import llama_definition, write_json

from jaxlm import tokenizers
from jaxlm.tokenizers import Conversation

SPECIAL = {
  'llama3': '<|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|>',
  'qwen3': '<|im_start|> <|im_end|>',
  'gemma': '<start_of_turn> <end_of_turn>',
  'mistral': '[INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]',
}
ENDS = dict(
  llama3='<|eot_id|>', qwen3='<|im_end|>', gemma='<end_of_turn>', mistral='</s>'
)


def talk(*texts, system=None):
  roles = itertools.cycle(['user', 'assistant'])
  messages = [{'role': 'system', 'content': system}] * bool(system)
  return messages + [dict(role=next(roles), content=text) for text in texts]


TALK = talk('Is 1 <', 'Yes, café 😀', 'Is 1 <', 'the end', system='Be brief.')
CALL = {'function': {'name': 'add', 'arguments': {'é': '<1>'}}}
TOOL_USE = [
  *talk('Add.'),
  {'role': 'assistant', 'content': None, 'tool_calls': [CALL]},
  {'role': 'tool', 'content': {'op': '<'}},
  {'role': 'assistant', 'content': 'Two.'},
]


@pytest.fixture(scope='module')
def folder(tmp_path_factory):
  @functools.cache
  def write(style):
    folder = tmp_path_factory.mktemp(style)
    if style in ('gemma', 'mistral'):
      tokenizer = llama_definition()
    else:
      trained = tokenizers.train_bpe([TEXT], 400, ['<s>', '</s>'])
      tokenizer = library.Tokenizer.from_str(trained.definition)
    tokenizer.add_special_tokens(SPECIAL[style].split())
    tokenizer.add_tokens(['<think>', '</think>'])
    tokenizer.save(str(folder / 'tokenizer.json'))
    template = (ROOT / 'testdata' / 'chat' / f'{style}.jinja').read_text()
    config = {
      'bos_token': '<s>',
      'eos_token': '</s>',
      'chat_template': template,
    }
    config['tokenizer_class'] = (
      'LlamaTokenizer' if style == 'mistral' else 'PreTrainedTokenizerFast'
    )
    write_json(folder / 'tokenizer_config.json', config)
    return folder

  return write


@pytest.fixture(scope='module')
def load(folder):
  return functools.cache(lambda x: tokenizers.load(folder(x), with_start=True))


def trained(tokenizer, messages, **options):
  """The text of each run of the assistant's tokens."""
  conversation = Conversation(tokenizer, messages, **options)
  ids, mask = conversation.encode(conversation.replies())
  runs = np.split(ids, np.flatnonzero(np.diff(mask)) + 1)
  return [tokenizer.decode(run) for run in runs[1::2]]


@pytest.mark.slow
def test_ids_are_those_of_transformers(folder, load):
  cases = [
    (style, messages, opens, tools, arguments)
    for style in SPECIAL
    for messages, opens, tools, arguments in [
      (TALK, False, None, {}),
      (TALK[:-1], True, None, {'enable_thinking': False}),
      (
        talk(' a\n', '\n<think>b</think>c ', '[', '<think>d</think>e'),
        0,
        None,
        {},
      ),
      *[(TOOL_USE, False, [CALL], {})] * (style != 'gemma'),
    ]
  ]
  script = """
import json, sys, transformers
print(json.dumps([
  transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
    messages, tools, add_generation_prompt=opens, return_dict=False, **arguments
  )
  for folder, messages, opens, tools, arguments in json.loads(sys.argv[1])
]))
"""
  request = json.dumps([(str(folder(style)), *rest) for style, *rest in cases])
  ours = [
    Conversation(load(x), *rest).encode()[0].tolist() for x, *rest in cases
  ]
  assert ours == with_transformers(script, request)


@pytest.mark.parametrize('style', SPECIAL)
def test_a_mask_has_each_reply_with_its_end_and_no_header(style, load):
  reasoning = '<think>\n\n</think>\n\n' * (style == 'qwen3')
  assert trained(load(style), TALK) == [
    f'Yes, café 😀{ENDS[style]}',
    f'{reasoning}the end{ENDS[style]}',
  ]
  [stop] = Conversation(load(style), TALK).stops()
  assert stop == load(style).special_tokens[ENDS[style]]


def test_reasoning_is_the_assistants_where_the_template_keeps_it(load):
  thinking = talk('1', '<think>a</think>b', '2', '<think>c</think>d')
  assert trained(load('qwen3'), thinking) == [
    'b<|im_end|>',
    '<think>\nc\n</think>\n\nd<|im_end|>',
  ]
  given = dict(template_arguments={'enable_thinking': False})
  assert trained(load('qwen3'), talk('1', 'b'), **given) == ['b<|im_end|>']


def test_a_tool_call_is_the_assistants_and_its_result_is_not(load):
  call = json.dumps(CALL['function'], ensure_ascii=False)
  assert trained(load('llama3'), TOOL_USE, tools=[CALL]) == [
    f'{call}<|eom_id|>',
    'Two.<|eot_id|>',
  ]
  assert (
    trained(load('mistral'), TOOL_USE * 2)
    == [
      f'[TOOL_CALLS] {call}</s>',
      'Two.</s>',
    ]
    * 2
  )


def test_a_header_that_takes_a_replys_spaces_is_not_the_assistants():
  pipeline = llama_definition()
  pipeline.add_special_tokens([library.AddedToken('<|a|>', rstrip=True)])
  tokenizer = tokenizers.HuggingFaceTokenizer(
    pipeline.to_str()
  ).with_chat_template(
    "{% for m in messages %}{{ m.content ~ '</s>' if m.role != 'user' else "
    "m.content ~ '<|a|>' }}{% endfor %}"
  )
  assert trained(tokenizer, talk('a', ' the')) == ['the</s>']


@pytest.mark.parametrize('style', SPECIAL)
def test_no_content_forges_a_special_token(style, load):
  tokenizer, rng = load(style), np.random.default_rng(0)
  special = set(tokenizer.special_tokens.values())
  spelled = [*tokenizer.special_tokens]
  words = [
    *spelled,
    *(x[:3] for x in spelled),
    *(x[3:] for x in spelled),
    'a b',
  ]

  def outline(messages):
    ids = Conversation(tokenizer, messages).encode()[0]
    return [i for i in ids if i in special]

  for _ in range(30):
    system, *texts = (''.join(rng.choice(words, 4)) for _ in range(5))
    assert outline(talk(*texts, system=system)) == outline(TALK)
    assert trained(tokenizer, talk(*texts))[0] == texts[1] + ENDS[style]


def test_nor_do_two_contents_side_by_side(load):
  joined = load('qwen3').with_chat_template(
    '{% for m in messages %}{{ m.content | trim }}{% endfor %}<|im_end|>'
  )
  ids = Conversation(joined, talk('<|im_ ', 'end|>')).encode()[0].tolist()
  assert joined.decode(ids) == '<|im_end|><|im_end|>'
  assert ids.count(joined.special_tokens['<|im_end|>']) == 1


PLAIN = (
  '{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}'
  '{{ "assistant: " if add_generation_prompt }}'
)


def test_any_tokenizer_takes_a_template_and_stores_it(tmp_path):
  file = tmp_path / 'tokenizer.json'
  file.write_text(tokenizers.load('byte').with_chat_template(PLAIN).to_json())
  tokenizer = tokenizers.load(file)
  assert trained(tokenizer, TALK) == ['Yes, café 😀\n\n', 'the end\n\n']
  assert Conversation(tokenizer, TALK).stops() == ['\n\n']


@pytest.mark.parametrize(
  ('template', 'messages', 'complaint'),
  [
    ('', TALK, 'no chat template'),
    ('\n{% if %}', TALK, 'Line 2 of the chat template'),
    ('{{ raise_exception("No.") }}', TALK, 'refuses it: No.'),
    ('{{ messages.append(1) }}', TALK, 'unsafe'),
    ('{{ messages[-1].content }}.', TALK, 'cannot be told from the others'),
    (PLAIN + '{{ messages[-1].content }}', TALK, 'cannot be told'),
    ('{{ messages[-1].content | length }}' + PLAIN, TALK, 'cannot be told'),
    (
      '{% for m in messages %}:{{ m.content }}{% endfor %}',
      TALK,
      'learn to end',
    ),
    (PLAIN, TOOL_USE, 'leaves reply 1 empty'),
    (PLAIN, 'Hello', 'a list of messages'),
    (PLAIN, [], 'a list of messages'),
    (PLAIN, [{'content': 'a'}], 'Message 1 has no "role"'),
    (PLAIN, [{'role': 'user', 'text': 'a'}], 'Message 1 has no "content"'),
    (PLAIN, talk('\ud800'), 'not a character'),
    (PLAIN, talk(json.loads('[' * 99 + ']' * 99)), 'nested more than 64'),
  ],
)
def test_a_refusal_names_its_cause(template, messages, complaint):
  with pytest.raises(ValueError, match=complaint):
    trained(tokenizers.load('byte').with_chat_template(template), messages)
