"""Times the main table's eight workloads in this checkout and in another.

`python benchmarks/against.py OTHER --text tinyshakespeare.txt`
"""

import argparse
import os
import pathlib
import statistics
import sys

from main_races import GPT2
from racing import ask

ROOT = pathlib.Path(__file__).parents[1]
WORKLOADS = {
  '1. autoregressive_sample': 'trax_api.py sample jaxlm',
  '1. autoregressive_sample_stream': 'trax_api.py stream jaxlm',
  '1. generate': 'native.py generate',
  '2. generate': f'native.py pretrained {GPT2}',
  '3. int8': f'native.py narrow {GPT2} 1 float32 int8',
  '4. int8, batch 16': f'native.py narrow {GPT2} 16 float32 int8',
  '5. autoregressive_sample': 'trax_api.py sample jaxlm sparse',
  '6. Trainer, float32': 'trax_api.py train jaxlm float32',
  '6. Trainer, bfloat16': 'trax_api.py train jaxlm bfloat16',
  '7. Trainer': 'trax_api.py reformer jaxlm float32 16384 256',
  '8. jaxlm train': 'native.py shakespeare',
}


def measure(checkout, command, text):
  """Tokens a second or, for a whole command, its runs a minute."""
  os.environ['PYTHONPATH'] = str(checkout)
  if 'shakespeare' in command:
    return [60 / ask(sys.executable, command, text)[1]]
  return ask(sys.executable, command)[0]


def main():
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('other', help='the root of another checkout')
  parser.add_argument('--text', default='tinyshakespeare.txt')
  parser.add_argument('--rounds', type=int, default=2)
  parser.add_argument('--rows', default='12345678')
  args = parser.parse_args()
  text, other = (
    str(pathlib.Path(x).resolve()) for x in (args.text, args.other)
  )
  os.chdir(
    ROOT / 'benchmarks'
  )  # Or `python -m jaxlm` would find this checkout.
  for name, command in WORKLOADS.items():
    if name[0] not in args.rows:
      continue
    readings = {other: [], ROOT: []}
    for i in range(args.rounds):
      for checkout in list(readings)[:: -1 if i % 2 else 1]:
        readings[checkout] += measure(checkout, command, text)
    theirs, ours = map(statistics.median, readings.values())
    print(
      f'{name:32} {theirs:9,.1f} {ours:9,.1f} {ours / theirs:6.2f}x', flush=True
    )


if __name__ == '__main__':
  main()
