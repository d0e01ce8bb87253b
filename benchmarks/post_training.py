"""Races LoRA fine-tuning and GRPO against TRL, on the same synthetic data."""

import argparse
import itertools
import json
import math
import pathlib
import random
import tempfile

from racing import WORKERS, Contestant, ours, race
from workers import measure

from jaxlm import tokenizers

WORDS = (
  *('the', 'a', 'of', 'and', 'to', 'in', 'is', 'we', 'it', 'for', 'on', 'day'),
  *('water', 'house', 'small', 'river', 'light', 'made', 'time', 'green'),
)
N_RECORDS = 512


def _text(tokenizer, rng, n_tokens):
  words = [rng.choice(WORDS)]
  while len(tokenizer.encode(' '.join(words))) < n_tokens:
    words.append(rng.choice(WORDS))
  return ' '.join(words)


def _conversations(tokenizer, mean):
  """Each has 0.6 to 1.4 times `mean` tokens, half of them the assistant's."""

  def messages(question, reply):
    return [
      {'role': 'user', 'content': question},
      {'role': 'assistant', 'content': reply},
    ]

  empty = tokenizers.Conversation(tokenizer, messages('', ''), False)
  rng, n_fixed = random.Random(0), len(empty.encode([])[0])
  for _ in range(N_RECORDS):
    half = mean * rng.uniform(0.3, 0.7)
    sizes = round(half) - n_fixed, round(half)
    yield {'messages': messages(*(_text(tokenizer, rng, n) for n in sizes))}


def _race(title, workload, args, records, variants, target, **shape):
  """Ours against TRL with each of `variants`, which override its config."""
  with tempfile.TemporaryDirectory() as folder:
    data = pathlib.Path(folder, 'records.jsonl')
    data.write_text(''.join(json.dumps(x) + '\n' for x in records))
    numbers = itertools.count()

    def command(worker, **own):
      job = pathlib.Path(folder, f'{next(numbers)}.json')
      job.write_text(json.dumps(vars(args) | shape | own | {'data': str(data)}))
      return f'{worker} {workload} {job}'

    peers = []
    for variant, switch in itertools.product(variants, args.checkpointing):
      options = variants[variant] | {'activation_checkpointing': switch == 'on'}
      peers.append(
        Contestant(
          f'TRL{variant}' + ', checkpointed' * (switch == 'on'),
          args.torch,
          command('tuning_trl.py', options=options | args.trl),
        )
      )
    targets = {peer.name: target for peer in peers}
    own = ours('jaxlm', command('tuning_jaxlm.py'), **targets)
    contestants = [own] if args.alone else [*peers, own]
    return race(f'{title}, {args.dtype}', contestants, args.rounds)[1]


def lora(args, tokenizer):
  rows = args.rows
  length = 8 * math.ceil(args.conversations * args.tokens / rows / 8)
  if length < 1.5 * args.tokens:
    raise SystemExit('A row must hold the longest conversation: lower --rows.')
  batchings = {
    'padded': {},
    'padding-free': dict(padding_free=True),
    'packed': dict(
      packing=True, max_length=length, per_device_train_batch_size=rows
    ),
  }
  *peers, own = _race(
    f'LoRA, {args.conversations} x {args.tokens} tokens: real tokens/s',
    'lora',
    args,
    _conversations(tokenizer, args.tokens),
    {f' {name}': batchings[name] for name in args.batching},
    2.5,
    length=length,
  )
  for peer in peers:
    share = own.megabytes / peer.megabytes
    verdict = ' (MISSES 0.5x)' * (share > 0.5)
    print(f'  jaxlm takes {share:.2f}x the memory of {peer.name}{verdict}')


def grpo(args, tokenizer):
  rng, shape = random.Random(0), (args.prompts, args.group, args.new_tokens)
  records = (
    {'prompt': _text(tokenizer, rng, args.prompt_tokens)}
    for _ in range(N_RECORDS)
  )
  title = f'GRPO, {" x ".join(map(str, shape))} tokens: new tokens/s'
  for each in _race(title, 'grpo', args, records, {'': {}}, 2):
    print(f'  {each.name}: {math.prod(shape) / each.median:.2f} s a step')


def main():
  workloads = {f.__name__: f for f in (lora, grpo)}
  parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
  )
  add = parser.add_argument
  dtypes = 'float32', 'bfloat16'
  add('--only', nargs='+', choices=workloads, default=[*workloads])
  add('--model', default=measure.PRETRAINED[1], help='An id or a folder.')
  add('--dtype', choices=dtypes, default='bfloat16', help='Of the products.')
  add('--rounds', type=int, default=1, help='Processes for each contestant.')
  add('--steps', type=int, default=5, help='Timed in each, after a warm-up.')
  add('--alone', action='store_true', help='Leaves TRL out.')
  add('-p', dest='bindings', action='append', default=[], help='For gin.')

  add = parser.add_argument_group('LoRA').add_argument
  add('--conversations', type=int, default=8, help='In a step.')
  add('--tokens', type=int, default=114, help='In a conversation, on average.')
  add('--rows', type=int, default=2, help='Of a packed batch.')

  add = parser.add_argument_group('GRPO').add_argument
  add('--prompts', type=int, default=2, help='In a step.')
  add('--group', type=int, default=8, help='The completions of a prompt.')
  add('--prompt-tokens', type=int, default=40, help='In each prompt.')
  add('--new-tokens', type=int, default=48, help='In each completion.')

  add = parser.add_argument_group('TRL').add_argument
  python = WORKERS.parents[1] / '.peers/torch/bin/python'
  add('--torch', default=str(python), metavar='PYTHON')
  add(
    '--batching',
    nargs='+',
    choices=('padded', 'padding-free', 'packed'),
    default=['padding-free'],
    help='For LoRA. Each is a contestant.',
  )
  add(
    '--checkpointing',
    nargs='+',
    choices=('off', 'on'),
    default=['off', 'on'],
    help='Of activations. Each is a contestant.',
  )
  add(
    '--loss',
    choices=('assistant', 'completion'),
    default='assistant',
    help='assistant_only_loss needs a template that TRL knows.',
  )
  add(
    '--weights',
    choices=dtypes,
    help='By default as ours are held: in --dtype if frozen, else in float32.',
  )
  add('--trl', type=json.loads, default={}, help='More of its config, as JSON.')

  args = parser.parse_args()
  tokenizer = tokenizers.load(args.model)
  for name in args.only:
    workloads[name](args, tokenizer)


if __name__ == '__main__':
  main()
