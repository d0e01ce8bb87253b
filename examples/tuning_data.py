"""Prints made-up records for the recipes of post-training, as JSON Lines.

python examples/tuning_data.py replies|comparisons|sums
"""

import itertools
import json
import random
import sys

WORDS = """apple river candle window tiger garden pencil cloud bridge orange
mirror forest button castle lemon rabbit engine island basket planet violin
hammer desert pillow rocket turtle market ladder silver kitchen""".split()  # noqa: SIM905


def says(role, text):
  return [{'role': role, 'content': text}]


def replies():
  """Conversations in which the assistant answers with one JSON object."""
  facts = []
  for a, b in itertools.product(range(1, 13), repeat=2):
    facts.append((f'What is {a} plus {b}?', 'numbers', str(a + b)))
  for word, other in zip(WORDS * 2, WORDS[1:] + WORDS[2:], strict=False):
    facts.append((f'Which comes second in "{word}, {other}"?', 'words', other))
  for word in WORDS:
    facts.append((f'Write "{word}" in capitals.', 'words', word.upper()))
    facts.append((f'What letter does "{word}" begin with?', 'words', word[0]))
  for question, topic, answer in facts:
    reply = json.dumps({'topic': topic, 'answer': answer})
    yield {'messages': says('user', question) + says('assistant', reply)}


def comparisons():
  """Pairs in which the right answer is the chosen one."""
  for a, b in itertools.combinations(range(10, 100), 2):
    first, second = random.sample([a, b], 2)
    prompt = f'The smaller of {first} and {second} is'
    yield {'prompt': prompt, 'chosen': f' {a}', 'rejected': f' {b}'}


def sums():
  """With a `completion` for SFT, and an `answer` for GRPO's reward."""
  for a, b in itertools.product(range(100), repeat=2):
    yield {
      'prompt': says('user', f'{a:02}+{b:02}'),
      'completion': says('assistant', str(a + b)),
      'answer': a + b,
    }


if __name__ == '__main__':
  random.seed(0)
  records = list(
    {x.__name__: x for x in (replies, comparisons, sums)}[sys.argv[1]]()
  )
  random.shuffle(records)
  print(*map(json.dumps, records), sep='\n')
