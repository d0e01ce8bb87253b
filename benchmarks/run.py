"""Runs jaxlm beside the installed peers, and prints ratios and memory.

Each reading is a process of its own, and the contestants take turns, so that a
noisy machine treats them alike. docs/performance.md describes the workloads.
"""

import argparse
import dataclasses
import importlib.metadata
import itertools
import json
import os
import pathlib
import platform
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time

import huggingface_hub.constants
from workers import measure

HERE = pathlib.Path(__file__).parent
PRETRAINED = 'openai-community/gpt2', 'HuggingFaceTB/SmolLM2-135M-Instruct'


@dataclasses.dataclass
class Contestant:
  name: str
  python: str
  command: str
  rivals: dict[str, float] = dataclasses.field(default_factory=dict)  # Targets.
  readings: list[float] = dataclasses.field(default_factory=list)
  losses: list[float] = dataclasses.field(default_factory=list)
  megabytes: float = 0


def ours(name, command, **rivals):
  return Contestant(name, sys.executable, command, rivals)


def execute(command, cache=None):
  """Returns a process's output, seconds and peak megabytes."""
  with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
    env = os.environ | {
      'NO_GCE_CHECK': 'true',
      'XDG_CACHE_HOME': cache or folder,
      'HF_HOME': huggingface_hub.constants.HF_HOME,  # Or it would move too.
    }
    start = time.perf_counter()
    with subprocess.Popen(
      command, stdout=subprocess.PIPE, stderr=log, env=env
    ) as p:
      output = p.stdout.read()
      _, status, usage = os.wait4(p.pid, 0)
    seconds = time.perf_counter() - start
    if status:
      log.seek(0)
      sys.exit(f'{command} failed:\n{log.read().decode()}')
  return (
    output,
    seconds,
    usage.ru_maxrss / (1e6 if sys.platform == 'darwin' else 1e3),
  )


def race(title, contestants, rounds, text=None):
  """With a `text`, the reading is the whole process's seconds; else a rate."""
  print(f'\n{title}')
  present = {c.name: c for c in contestants if os.path.exists(c.python)}
  for _ in range(rounds):
    for c in present.values():
      worker, *arguments = c.command.split()
      command = [c.python, HERE / 'workers' / worker, *arguments]
      output, seconds, megabytes = execute(
        [*command, text] if text else command
      )
      result, on_device = json.loads(output.splitlines()[-1])
      c.readings += [seconds] if text else result
      c.losses += [result] if text else []
      c.megabytes = max(c.megabytes, on_device or megabytes)

  for c in contestants:
    if not c.readings:
      print(f'  {c.name:36} skipped: {c.python} is not installed')
      continue
    median = statistics.median(c.readings)
    digits = int(median < 100)
    spread = f'({min(c.readings):,.{digits}f}-{max(c.readings):,.{digits}f})'
    notes = [f'loss {max(c.losses):.3f}'] if text else []
    for name in filter(present.__contains__, c.rivals):
      ratio = (median / statistics.median(present[name].readings)) ** (
        -1 if text else 1
      )
      met = (
        ratio >= c.rivals[name]
        and max(c.losses, default=0) <= measure.TARGET_LOSS
      )
      verdict = 'meets' if met else 'MISSES'
      notes.append(f'{ratio:.2f}x {name} ({verdict} {c.rivals[name]}x)')
    print(
      f'  {c.name:36} {median:7,.{digits}f} {spread:15} '
      f'{c.megabytes:6,.0f} MB  ' + ', '.join(notes)
    )


def decode(args):
  contestants = [
    Contestant('Trax', args.trax, 'trax_api.py sample trax'),
    ours('autoregressive_sample', 'trax_api.py sample jaxlm', Trax=6),
    ours('autoregressive_sample_stream', 'trax_api.py stream jaxlm', Trax=6),
    ours('jaxlm.load(...).generate', 'native.py generate', Trax=6),
  ]
  race('Decode, tokens/s', contestants, args.rounds)


def train(args):
  contestants = [
    Contestant('Trax', args.trax, 'trax_api.py train trax float32')
  ]
  for dtype, target in (('float32', 2.2), ('bfloat16', 3)):
    peer = f'PyTorch {dtype}'
    targets = {'Trax': target, peer: 1}
    contestants += [
      Contestant(peer, args.torch, f'pytorch.py train {dtype}'),
      ours(f'jaxlm train, {dtype}', f'native.py train {dtype}', **targets),
      ours(f'Trainer, {dtype}', f'trax_api.py train jaxlm {dtype}', **targets),
    ]
  race('Train, tokens/s', contestants, args.rounds)


def pretrained(args):
  for name in PRETRAINED:
    own, peer = f'native.py pretrained {name}', f'pytorch.py pretrained {name}'
    contestants = [
      Contestant('transformers', args.torch, peer),
      ours('jaxlm.load(...).generate', own, transformers=1.7),
      ours('autoregressive_sample', f'{own} trax', transformers=1.7),
      ours('stablehlo', f'native.py exported {name} stablehlo'),
      ours('savedmodel', f'native.py exported {name} savedmodel'),
      Contestant('beams', args.torch, f'{peer} 4'),
      ours('jaxlm.load(...).beam_search', f'{own} beams', beams=2),
    ]
    race(f'Decode {name}, tokens/s', contestants, args.rounds)


def precisions(args):
  name, floats = PRETRAINED[0], ('float32', 'bfloat16')
  for n_rows, target in ((1, 2), (16, 1.3)):
    peers = {f'transformers {dtype}': dtype for dtype in floats}
    contestants = [
      Contestant(peer, args.torch, f'pytorch.py narrow {name} {dtype} {n_rows}')
      for peer, dtype in peers.items()
    ]
    for each in (*floats, 'int8'):
      targets = dict.fromkeys(peers if each == 'int8' else (), target)
      contestants += [
        ours(each, f'native.py narrow {name} {each} {n_rows}', **targets)
      ]
    race(f'Decode {name} at batch {n_rows}, tokens/s', contestants, args.rounds)


def first_token(args):
  """The first run of jaxlm in each round fills its cache for the second."""
  for name, n in itertools.product(PRETRAINED, ('1', '64')):
    print(f'\n{name}, seconds from the command to {n} tokens')
    own = [sys.executable, '-m', 'jaxlm', 'sample', name, '--temperature', '0']
    own += ['--prompt', measure.PROMPT, '--max-new-tokens', n]
    peer = [args.torch, HERE / 'workers' / 'pytorch.py', 'sample', name, n]
    lines = {'transformers': peer} if os.path.exists(args.torch) else {}
    lines |= {'jaxlm sample, empty cache': own, 'jaxlm sample': own}
    rounds = []
    for _ in range(args.rounds):
      with tempfile.TemporaryDirectory() as cache:
        rounds.append([execute(line, cache)[1:] for line in lines.values()])
    for title, readings in zip(lines, zip(*rounds, strict=True), strict=True):
      seconds, megabytes = map(statistics.median, zip(*readings, strict=True))
      print(f'  {title:36} {seconds:7.2f} {megabytes:22,.0f} MB')


def sparse(args):
  targets = {'Trax': 6, 'dense': 5}
  contestants = [
    Contestant('Trax', args.trax, 'trax_api.py sample trax sparse'),
    ours('dense', 'trax_api.py sample jaxlm dense'),
    ours('autoregressive_sample', 'trax_api.py sample jaxlm sparse', **targets),
    ours('jaxlm.load(...).generate', 'native.py generate sparse', **targets),
  ]
  race('Sparse decode, tokens/s', contestants, args.rounds)


def reformer(args):
  size = '16384 256'
  contestants = [
    Contestant('Trax', args.trax, f'trax_api.py reformer trax float32 {size}'),
    Contestant(
      'transformers', args.torch, f'pytorch.py reformer float32 {size}'
    ),
    ours('Trainer', f'trax_api.py reformer jaxlm float32 {size}', Trax=1.5),
    ours('jaxlm train', f'native.py reformer float32 {size}', Trax=1.5),
    ours('jaxlm train, bfloat16', f'native.py reformer bfloat16 {size}'),
  ]
  race('Train a ReformerLM, tokens/s', contestants, args.rounds)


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


def gpu_gpt2(args):
  contestants = [
    Contestant('PyTorch', args.torch, 'pytorch.py gpt2'),
    ours('Trainer', 'large.py gpt2', PyTorch=1),
  ]
  race('Train GPT-2 124M, tokens/s', contestants, args.rounds)


def gpu_llama(args):
  contestants = [ours('Trainer', 'large.py llama_train')]
  race('Train a 1B Llama, tokens/s', contestants, args.rounds)
  contestants = [
    Contestant('transformers', args.torch, 'pytorch.py llama_decode'),
    ours('LanguageModel.generate', 'large.py llama_decode', transformers=2),
  ]
  race('Decode a 1B Llama, tokens/s', contestants, args.rounds)


def gpu_reformer(args):
  train = 'trax_api.py reformer jaxlm'
  contestants = [
    Contestant('transformers', args.torch, 'pytorch.py reformer float32 65536'),
    ours('65,536 tokens', f'{train} float32 65536', transformers=2),
    ours('65,536 tokens, bfloat16', f'{train} bfloat16 65536'),
    ours('1,048,576 tokens, bfloat16', f'{train} bfloat16 1048576'),
  ]
  race('Train a ReformerLM, tokens/s', contestants, args.rounds)


def shakespeare(args):
  title = (
    f'Tiny Shakespeare to a held-out loss of {measure.TARGET_LOSS}, seconds'
  )
  if not os.path.exists(args.text):
    print(f'\n{title}\n  skipped: there is no {args.text}; give --text')
    return
  contestants = [
    Contestant('PyTorch', args.torch, 'pytorch.py shakespeare'),
    ours('jaxlm train', 'native.py shakespeare', PyTorch=3.5),
  ]
  race(title, contestants, args.rounds, args.text)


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
  usual = (
    decode,
    pretrained,
    precisions,
    first_token,
    sparse,
    train,
    reformer,
    lengths,
    output_layers,
    shakespeare,
    commands,
  )
  on_request = corpus, depth, huge, gpu_gpt2, gpu_llama, gpu_reformer
  workloads = {f.__name__: f for f in usual + on_request}
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument(
    '--only', nargs='+', choices=workloads, default=[f.__name__ for f in usual]
  )
  parser.add_argument('--rounds', type=int, default=3)
  for peer in ('trax', 'torch'):
    default = str(HERE.parent / '.peers' / peer / 'bin' / 'python')
    parser.add_argument(f'--{peer}', default=default, metavar='PYTHON')
  parser.add_argument('--text', default='tinyshakespeare.txt')
  args = parser.parse_args()
  describe_machine()
  for name in args.only:
    workloads[name](args)


if __name__ == '__main__':
  main()
