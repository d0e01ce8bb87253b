"""Translating many texts, and scoring the result."""

from collections.abc import Sequence
from typing import Any

from jaxlm import extras
from jaxlm.inference.language_model import LanguageModel

_BATCH = 32


def translate(
  lm: LanguageModel,
  sources: Sequence[str],
  n_beams: int = 4,
  length_penalty: float = 1.0,
  truncate: bool = False,
) -> list[str]:
  """Translates texts with beam search, and returns the best beam of each.

  A translation has at most 16 tokens more than twice the longest source in its
  batch of 32.

  Args:
    lm: An encoder-decoder.
    sources: The texts.
    n_beams: The width of the search.
    length_penalty: Beams rank by log-probability over length to this power.
    truncate: Whether a source that is too long loses its end, or is refused.
  """
  if not lm.takes_source:
    raise ValueError('Translation needs a model with a source and a target.')
  lengths = [len(ids) for ids in lm.encode_prompts(sources, truncate)]
  order = sorted(range(len(sources)), key=lengths.__getitem__)
  results: dict[int, str] = {}
  for first in range(0, len(order), _BATCH):
    batch = order[first : first + _BATCH]
    batch += batch[-1:] * (min(_BATCH, len(order)) - len(batch))  # One shape.
    limit = min(2 * lengths[batch[-1]] + 16, lm.max_len or 2**30)
    found = lm.beam_search(
      [sources[i] for i in batch],
      n_beams,
      limit,
      length_penalty,
      truncate=truncate,
    )
    results |= {
      i: beams[0].output for i, beams in zip(batch, found, strict=True)
    }
  return [results[i] for i in range(len(sources))]


def bleu(
  lm: LanguageModel,
  sources: Sequence[str],
  references: Sequence[str],
  n_beams: int = 4,
  length_penalty: float = 1.0,
  truncate: bool = False,
) -> dict[str, Any]:
  """Translates `sources` as `translate` does, and scores that with sacrebleu.

  Returns the number of 'pairs', the corpus 'bleu' against `references`, and the
  'signature' that says how sacrebleu computed it.
  """
  metric = extras.require('sacrebleu', 'bleu').BLEU()
  if not sources or len(sources) != len(references):
    raise ValueError('BLEU needs some sources, and a reference for each.')
  found = translate(lm, sources, n_beams, length_penalty, truncate)
  return {
    'pairs': len(sources),
    'bleu': metric.corpus_score(found, [list(references)]).score,
    'signature': str(metric.get_signature()),
  }
