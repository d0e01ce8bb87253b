"""Prints the sentence pairs of Debian's trans-de-en as JSON Lines.

python examples/dictionary_pairs.py /usr/share/trans/de-en > pairs.jsonl
"""

import json
import pathlib
import random
import re
import sys

# One whole sentence, with none of the dictionary's notes or alternatives.
SENTENCE = re.compile(r'[A-ZÄÖÜ][^;/(){}\[\]<>…]* [^;/(){}\[\]<>…]*[.!?]')

pairs = {}
for line in pathlib.Path(sys.argv[1]).read_text('utf-8').splitlines():
  german, _, english = (side.split(' | ') for side in line.partition(' :: '))
  if len(german) == len(english):
    for source, target in zip(german, english, strict=True):
      # Of alternatives, the first.
      source, target = (
        text.split('; ')[0].strip() for text in (source, target)
      )
      if SENTENCE.fullmatch(source) and SENTENCE.fullmatch(target):
        pairs[source] = target

for source, target in random.Random(0).sample(
  sorted(pairs.items()), len(pairs)
):
  print(json.dumps({'source': source, 'target': target}))
