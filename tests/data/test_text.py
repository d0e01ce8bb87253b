"""Tokenizers, and text as batches."""

import itertools

import numpy as np
import pytest
import tokenizers as hf

from jaxlm import data, tokenizers

TEXT = 'To be, or not to be:\n\n사느냐 죽느냐 🎭 naïve café\n' * 20


def trained(kind):
  tokenizer = hf.Tokenizer(hf.models.BPE())
  alphabet = []
  if kind == 'byte-level':
    tokenizer.pre_tokenizer = hf.pre_tokenizers.ByteLevel(
      add_prefix_space=False
    )
    tokenizer.decoder = hf.decoders.ByteLevel()
    alphabet = hf.pre_tokenizers.ByteLevel.alphabet()
  else:  # It drops the space before the first token that it decodes.
    tokenizer.pre_tokenizer, tokenizer.decoder = (
      hf.pre_tokenizers.Metaspace(),
      hf.decoders.Metaspace(),
    )
  trainer = hf.trainers.BpeTrainer(
    vocab_size=270, initial_alphabet=alphabet, show_progress=False
  )
  tokenizer.train_from_iterator([TEXT], trainer)
  tokenizer.enable_truncation(8)
  return tokenizers.HuggingFaceTokenizer(tokenizer.to_str())


@pytest.fixture(params=['byte', 'char', 'byte-level', 'metaspace'])
def tokenizer(request):
  if request.param == 'char':
    return tokenizers.CharTokenizer(TEXT)
  return (
    tokenizers.load('byte')
    if request.param == 'byte'
    else trained(request.param)
  )


def test_round_trip_through_a_file(tokenizer, tmp_path):
  (tmp_path / 'tokenizer.json').write_text(tokenizer.to_json(), 'utf-8-sig')
  ids = tokenizer.encode(TEXT)
  assert ids.max() < tokenizer.vocab_size
  assert tokenizers.load(tmp_path).decode(ids) == TEXT
  assert tokenizers.load(tmp_path).to_json() == tokenizer.to_json()


@pytest.mark.parametrize('seed', range(5))
def test_pieces_join_to_the_whole_and_split_no_character(tokenizer, seed):
  ids, prompt = tokenizer.encode(TEXT), tokenizer.encode('To be,')
  cuts = np.cumsum(np.random.default_rng(seed).integers(3, size=len(ids)))
  detokenizer = tokenizers.Detokenizer(tokenizer, prompt)
  pieces = [
    detokenizer.push(part) for part in np.split(ids[len(prompt) :], cuts)
  ]
  assert ''.join(pieces) + detokenizer.push([], final=True) == TEXT[6:]
  assert max(map(len, pieces)) < 40


def test_a_long_text_gets_the_ids_that_it_gets_in_one_piece():
  ours, text = trained('byte-level'), TEXT * 400
  theirs = hf.Tokenizer.from_str(ours.to_json())
  theirs.no_truncation()
  assert len(text) > 300_000
  assert ours.encode(text).tolist() == theirs.encode(text).ids
  assert ours.encode('').tolist() == []


def test_an_unknown_character_is_named():
  with pytest.raises(ValueError, match="'z' is not among the 2"):
    tokenizers.CharTokenizer('ab').encode('abz')


def numbered(tmp_path, **options):
  """Inputs in which each token is its own place in the text."""
  path = tmp_path / 'text'
  path.write_text(''.join(map(chr, range(0x4E00, 0x4E00 + 1000))), 'utf-8')
  return data.text_inputs(path, 'char', batch_size=4, length=10, **options)


@pytest.mark.slow
def test_training_and_held_out_tokens_are_apart_and_all_used(tmp_path):
  inputs = numbered(tmp_path)
  rows = np.concatenate(
    [b[0] for b in itertools.islice(inputs.train_stream(1), 2000)]
  )
  assert (np.diff(rows) == 1).all()
  assert set(rows.ravel()) == set(range(900))
  assert len(set(rows[:89].ravel())) == 890  # No token twice in an epoch.
  held_out = [ids[weights > 0] for ids, _, weights in inputs.eval_stream(1)]
  assert np.concatenate(held_out).tolist() == list(range(900, 1000))
  assert inputs.tokens_per_byte == 1 / 3


def test_the_order_follows_the_seed_and_resumes_across_an_epoch(tmp_path):
  def take(stream, n):
    return [next(stream)[0].tolist() for _ in range(n)]

  first, second = (numbered(tmp_path).train_stream(1) for _ in range(2))
  start = take(first, 20)
  second.set_state(first.get_state())
  assert take(second, 10) == take(first, 10)
  assert take(numbered(tmp_path, seed=1).train_stream(1), 20) != start


@pytest.mark.parametrize(
  ('newline', 'encoding'), [('\r\n', 'utf-8'), ('\r', 'utf-8-sig')]
)
def test_line_ends_and_byte_order_marks_change_nothing(
  tmp_path, newline, encoding
):
  (tmp_path / 'text').write_text(TEXT, encoding, newline=newline)
  assert data.read_text(tmp_path / 'text') == TEXT


@pytest.mark.parametrize(
  ('contents', 'message'),
  [
    (None, 'no file'),
    (b'', 'is empty'),
    (b'\xef\xbb\xbf \r\n', 'is empty'),
    (b'brief', 'too short'),
    (TEXT.encode('utf-16'), 'not UTF-8'),
    ('plain words'.encode('utf-16-le'), 'NUL bytes'),
  ],
)
def test_bad_texts(tmp_path, contents, message):
  if contents is not None:
    (tmp_path / 'text').write_bytes(contents)
  with pytest.raises((ValueError, FileNotFoundError), match=message):
    data.text_inputs(tmp_path / 'text')


def test_a_batch_of_one_row():
  inputs = data.text_inputs(__file__, batch_size=1, length=16)
  assert next(inputs.train_stream(1))[0].shape == (1, 16)
