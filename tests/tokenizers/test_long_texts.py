"""A long text gets the ids of the whole, however it is cut."""

import base64
import itertools

import numpy as np
import pytest
import sentencepiece
import tiktoken
import tokenizers as library
from support import vocabularies
from support.commands import succeed
from support.corpora import TEXT

from jaxlm import tokenizers

ROWS = ''.join(f'Row {i} ends in a word\n' for i in range(6000))


def test_a_llama_tokenizer_puts_no_space_at_a_cut(tmp_path):
  llama = vocabularies.llama_definition()
  llama.save(file := str(tmp_path / 'llama.json'))
  expected = llama.encode(ROWS, add_special_tokens=False).ids
  assert tokenizers.load(file).encode(ROWS).tolist() == expected
  (tmp_path / 'rows.txt').write_text(ROWS)
  out = tmp_path / 'out'
  succeed(
    'data', 'prepare', tmp_path / 'rows.txt', '--tokenizer', file, '-o', out
  )
  assert np.fromfile(out / 'tokens.bin', '<u2').tolist() == expected


def across_words():
  """BPE with no pre-tokenizer, in which a run's pairs count from its start."""
  vocab = {chr(i): i for i in range(128)} | {'aa': 128, 'a ': 129, 'a a ': 130}
  merges = [('a', 'a'), ('a', ' '), ('a ', 'a ')]
  return library.Tokenizer(library.models.BPE(vocab, merges))


def kinds(name):
  """A tokenizer, and its library's way to encode a text at once."""
  if name in ('llama', 'gpt2', 'across words'):
    theirs = {
      'llama': vocabularies.llama_definition,
      'gpt2': lambda: library.Tokenizer.from_str(
        tokenizers.train_bpe([TEXT], 400).to_json()
      ),
      'across words': across_words,
    }[name]()
    own = tokenizers.HuggingFaceTokenizer(
      theirs.to_str(), [1] * (name == 'llama')
    )
    return own, lambda text: theirs.encode(text).ids
  if name == 'sentencepiece':
    model = vocabularies.llama_model()
    own = tokenizers.SentencePieceTokenizer(base64.b64encode(model).decode())
    return own, sentencepiece.SentencePieceProcessor(model_proto=model).encode
  if name == 'tiktoken':
    ranks = {bytes([i]): i for i in range(256)} | {b'77': 256, b'777': 257}
    theirs = tiktoken.Encoding(
      'own', pat_str=r'\d{1,3}|\D', mergeable_ranks=ranks, special_tokens={}
    )
    return tokenizers.TiktokenTokenizer.from_encoding(theirs), theirs.encode
  if name == 'subword':
    own = tokenizers.SubwordTokenizer([*'_\\u;0123456789aeht ', 'the_', 'aa'])
    return own, lambda text: own.encode(text).tolist()
  return tokenizers.ByteTokenizer(), lambda text: list(text.encode())


@pytest.mark.parametrize(
  'name',
  [
    'llama',
    'gpt2',
    'across words',
    'sentencepiece',
    'tiktoken',
    'subword',
    'byte',
  ],
)
def test_pieces_give_the_ids_of_the_whole(name, monkeypatch):
  monkeypatch.setattr('jaxlm.tokenizers.long_texts.WINDOW', 1500)
  (own, whole), rng = kinds(name), np.random.default_rng(0)
  words = vocabularies.random_texts(600)
  # Runs that are longer than a window, and whose tokens depend on their start.
  for run in ('a' * 4001, 'a ' * 2001, '7' * 4001, ' ' * 4001, '日本' * 999):
    words.insert(rng.integers(len(words)), run)
  text = 'the' + ''.join(words)
  cuts = [0, *sorted(rng.integers(len(text), size=40)), len(text)]
  pieces = [text[i:j] for i, j in itertools.pairwise(cuts)]
  assert np.concatenate([*own.encode_pieces(pieces)]).tolist() == whole(text)
  assert np.concatenate([*own.encode_pieces([])]).tolist() == whole('')


def test_an_endless_text_is_encoded_as_it_comes():
  own, whole = kinds('llama')
  # It has neither a line end nor a space to cut at.
  first = next(own.encode_pieces(itertools.repeat('thework,' * 100))).tolist()
  assert len(first) > 1000
  assert first == whole('thework,' * 10000)[: len(first)]
