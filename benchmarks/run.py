"""Runs jaxlm beside the installed peers, and prints ratios and memory.

docs/performance.md describes the workloads.
"""

import argparse
import importlib.metadata
import itertools
import json
import os
import pathlib
import platform
import pydoc_data.topics
import random
import re
import statistics
import sys
import tempfile

import main_races
import summary
from racing import WORKERS, Contestant, ask, execute, ours, race
from workers import measure
from workers.measure import PRETRAINED


def interfaces(args):
  for name in PRETRAINED:
    own, peer = f'native.py pretrained {name}', f'pytorch.py pretrained {name}'
    contestants = [
      Contestant('transformers', args.torch, peer),
      ours('generate', own, transformers=1.7),
      ours('int8', f'native.py narrow {name} 1 float32 int8', generate=0),
      ours('stablehlo', f'native.py exported {name} stablehlo', generate=0),
      ours('savedmodel', f'native.py exported {name} savedmodel', generate=0),
      Contestant('beams', args.torch, f'{peer} 4'),
      ours('beam_search', f'{own} beams', beams=2),
    ]
    race(f'Decode {name}, tokens/s', contestants, args.rounds)


def _prose(n_words):
  """Paragraphs of Python's manual that have at least so many words."""
  parts = '\n\n'.join(pydoc_data.topics.topics.values()).split('\n\n')
  plain = (' '.join(p.split()) for p in parts if re.match('[A-Z]', p))
  return [p for p in dict.fromkeys(plain) if p.count(' ') >= n_words]


def many(args):
  rng = random.Random(0)
  texts = [p.split() for p in rng.sample(_prose(20), 256)]
  starts = (words[: rng.randint(3, min(len(words) - 5, 40))] for words in texts)
  with tempfile.NamedTemporaryFile('w') as file:
    print(json.dumps([' '.join(x) for x in starts]), file=file, flush=True)
    command = f'many {PRETRAINED[0]} {file.name}'
    contestants = [
      Contestant('transformers', args.torch, f'pytorch.py {command}'),
      ours('generate', f'native.py {command}', transformers=2),
    ]
    race('Finish 256 sentences, a minute', contestants, args.rounds)


def speculation(args):
  code = pathlib.Path(argparse.__file__).read_text()
  for kind, prompts in {
    'prose': [p[:400] for p in _prose(70)[:4]],
    'code': [
      re.sub(' {4}', '\t', code[i : i + 400])
      for i in range(20_000, 60_000, 10_000)
    ],
  }.items():
    with tempfile.NamedTemporaryFile('w') as file:
      print(json.dumps(prompts), file=file, flush=True)
      for temperature in (0, 0.8):
        command = f'native.py speculate {file.name} {temperature}'
        contestants = [
          ours('plain', command),
          ours('look-up', f'{command} lookup', plain=0),
          ours('draft', f'{command} distilbert/distilgpt2', plain=0),
        ]
        title = f'Speculate on {kind} at temperature {temperature}, tokens/s'
        race(title, contestants, args.rounds)


def growth(args):
  sizes = 'usual', 'prompt', 'batch', 'depth', 'vocabulary', 'corpus'
  columns = [ask(sys.executable, f'growth.py features {n}')[0] for n in sizes]
  print(f'\n| Seconds, cold and warm | {" | ".join(sizes)} |')
  print('|---' * 7 + '|')
  for name in columns[0]:
    cells = ('{:.2f}, {:.2f}'.format(*column[name]) for column in columns)
    print(f'| {name} | {" | ".join(cells)} |')


def first_token(args):
  """The first run of jaxlm in each round fills its cache for the second."""
  for name, n in itertools.product(PRETRAINED, ('1', '64')):
    print(f'\n{name}, seconds from the command to {n} tokens')
    own = [sys.executable, '-m', 'jaxlm', 'sample', name, '--temperature', '0']
    own += ['--prompt', measure.PROMPT, '--max-new-tokens', n]
    peer = [args.torch, WORKERS / 'pytorch.py', 'sample', name, n]
    lines = {'transformers': peer} if os.path.exists(args.torch) else {}
    lines |= {'jaxlm sample, empty cache': own, 'jaxlm sample': own}
    rounds = []
    for _ in range(args.rounds):
      with tempfile.TemporaryDirectory() as cache:
        rounds.append([execute(line, cache)[1:] for line in lines.values()])
    for title, readings in zip(lines, zip(*rounds, strict=True), strict=True):
      seconds, megabytes = map(statistics.median, zip(*readings, strict=True))
      print(f'  {title:36} {seconds:7.2f} {megabytes:22,.0f} MB')


def lengths(args):
  contestants = [
    ours(f'{n:,} tokens', f'trax_api.py reformer jaxlm float32 {n}')
    for n in (4096, 16384, 65536)
  ]
  race('Train a ReformerLM by length, tokens/s', contestants, args.rounds)
  contestants = [
    ours(f'position {n:,}', f'large.py lsh_step {n}') for n in (1024, 64000)
  ]
  race('Decode with LSH by position, tokens/s', contestants, args.rounds)


def output_layers(args):
  for n in (1, 512):
    contestants = [
      ours(kind, f'trax_api.py output_layer jaxlm {kind} {n}')
      for kind in ('dense', 'einsum', 'mult', 'lowrank', 'local', 'local3')
    ]
    race(
      f'An output layer on {n} at a time, tokens/s', contestants, args.rounds
    )


def depth(args):
  contestants = [
    ours(f'{n} blocks{", scan" * scan}', f'large.py compile_step {n} {scan}')
    for scan in (1, 0)
    for n in (4, 12, 48)
  ]
  race('Compile a training step, seconds', contestants, args.rounds)


def huge(args):
  contestants = [ours('18 x 16,384 x 16,384', 'large.py huge_step')]
  race('ReversibleSerialTrainer, seconds a step', contestants, 1)


def modern(args):
  targets = {'experts': (1.3, 3), 'hybrid': (1.5, 4)}
  for kind, dtype in itertools.product(targets, ('float32', 'bfloat16')):
    for job, target in zip(('train', 'decode'), targets[kind], strict=True):
      command = f'modern_{job} {kind} {dtype}'
      contestants = [
        Contestant('transformers', args.torch, f'pytorch.py {command}'),
        ours('jaxlm', f'large.py {command}', transformers=target),
      ]
      race(f'{kind}: {job} in {dtype}, tokens/s', contestants, args.rounds)


def commands(args):
  print('\nCommands on quickstart.gin, seconds with an empty and a warm cache')
  with tempfile.TemporaryDirectory() as folder:
    text = pathlib.Path(folder, 'text')
    text.write_text(pathlib.Path(argparse.__file__).read_text()[:50_000])
    for name, line in {
      '--help': '--help',
      'train, 1 step': 'train quickstart.gin --steps 1 --output-dir {new}',
      'sample, 1 token': 'sample {run} --max-new-tokens 1',
      'sample, 2,000 tokens': 'sample {run} --max-new-tokens 2000',
      'eval, 50 kB': 'eval {run} --text {text}',
      'check': 'check {run}',
    }.items():
      times = []
      for i in range(2):
        paths = {
          'run': f'{folder}/run0',
          'new': f'{folder}/run{i}',
          'text': text,
        }
        words = [word.format(**paths) for word in line.split()]
        command = [sys.executable, '-m', 'jaxlm', *words]
        _, seconds, megabytes = execute(command, cache=f'{folder}/{name}')
        times.append(f'{seconds:7.2f}')
      print(f'  {name:36} {"".join(times)} {megabytes:15,.0f} MB')


def corpus(args):
  """Documents of 50 to 4,000 characters, cut at random from the text."""
  print('\nA large corpus, seconds')
  text, rng = pathlib.Path(args.text).read_text(), random.Random(0)
  with tempfile.TemporaryDirectory() as folder:
    for name, n_documents in (('2GB', 10**6), ('50MB', 25_000)):
      with open(f'{folder}/{name}.jsonl', 'w') as file:
        for _ in range(n_documents):
          start = rng.randrange(len(text) - 4000)
          document = text[start : start + rng.randrange(50, 4000)]
          print(json.dumps({'text': document}), file=file)
    train = 'train documents.gin --data {0}/a --output-dir {0}/run --steps'
    for name, line in {
      'prepare 2 GB as bytes': 'data prepare {0}/2GB.jsonl -o {0}/a',
      "prepare 50 MB as GPT-2's tokens": (
        'data prepare {0}/50MB.jsonl -o {0}/b --tokenizer ' + PRETRAINED[0]
      ),
      'train 100 steps': f'{train} 100',
      'resume for one more': f'{train} 101',
    }.items():
      command = [sys.executable, '-m', 'jaxlm', *line.format(folder).split()]
      _, seconds, megabytes = execute(command, cache=f'{folder}/cache')
      print(f'  {name:36} {seconds:7.1f} {megabytes:22,.0f} MB')
    contestants = [
      ours(
        f'{rows} x {length}', f'native.py batches {folder}/a {rows} {length}'
      )
      for rows, length in ((16, 128), (32, 1024))
    ]
    race('Its packed batches alone, tokens/s', contestants, args.rounds)


def describe_machine():
  info = pathlib.Path('/proc/cpuinfo')
  model = info.exists() and re.search(r'model name\s*: (.*)', info.read_text())
  probe = 'import jax; d = jax.devices(); print(len(d), "x", d[0].device_kind)'
  devices, _, _ = execute([sys.executable, '-c', probe])
  print(
    f'{model[1] if model else platform.machine()}, {os.cpu_count()} cores; '
    f'Python {platform.python_version()}; '
    f'JAX {importlib.metadata.version("jax")} on {devices.decode().strip()}'
  )


def main():
  others = (
    *(interfaces, many, speculation, first_token, growth, commands, corpus),
    *(lengths, output_layers, depth, huge, modern),
  )
  workloads = {f.__name__: f for f in main_races.ALL + others}
  parser = argparse.ArgumentParser(description=__doc__)
  usual = [f.__name__ for f in main_races.ALL]
  parser.add_argument('--only', nargs='+', choices=workloads, default=usual)
  parser.add_argument('--rounds', type=int, default=3)
  peers = WORKERS.parents[1] / '.peers'
  for peer in ('trax', 'torch'):
    default = str(peers / peer / 'bin' / 'python')
    parser.add_argument(f'--{peer}', default=default, metavar='PYTHON')
  parser.add_argument('--llama', default=peers / 'llama/bin', metavar='FOLDER')
  parser.add_argument('--text', default='tinyshakespeare.txt')
  parser.add_argument('--chart', metavar='FILE', help='It needs matplotlib.')
  args = parser.parse_args()
  describe_machine()
  if races := list(filter(None, [workloads[name](args) for name in args.only])):
    summary.table(races)
    if args.chart:
      summary.chart(races, args.chart)


if __name__ == '__main__':
  main()
