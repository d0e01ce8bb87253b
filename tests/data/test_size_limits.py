"""Absurd sizes are refused before any batch is made."""

import pytest
from support.corpora import write

from jaxlm import data

HUGE = 10**9


@pytest.mark.parametrize(
  ('build', 'message'),
  [
    (lambda f: data.text_inputs(f, length=2, batch_size=HUGE), 'batch_size'),
    (lambda f: data.text_inputs(f, length=2, batch_size=2.5), 'whole number'),
    (lambda f: data.prepared_inputs(f, None, 2**15, 2**15), 'has more than'),
    (lambda f: data.byte_group_inputs(f, length=HUGE), 'length'),
    (lambda f: data.byte_group_inputs(f, queue_size=HUGE), 'queue_size'),
    (lambda f: data.pair_inputs(f, end_token=1, batch_tokens=HUGE), 'batch_to'),
    (lambda f: data.pair_inputs(f, end_token=1, boundaries=[0]), 'boundary'),
    (lambda f: data.record_inputs(f, 'train', 'train', 'byte', HUGE), 'batch_'),
    (lambda f: data.Read(data.Source(f), host_id=2, n_hosts=2), 'host_id'),
    (lambda f: data.Shuffle(HUGE), 'queue_size'),
    (lambda f: data.Batch(HUGE), 'batch_size'),
    (lambda f: data.BucketByLength([HUGE], [1], None, 0, True), 'length'),
    (lambda f: data.addition_inputs(13, HUGE, 8, 3, 8), 'batch_size'),
    (lambda f: data.sequence_copy_inputs(13, 1, HUGE, 3, 8), 'length'),
  ],
)
def test_absurd_sizes(build, message, tmp_path):
  with pytest.raises(ValueError, match=message):
    build(write(tmp_path / 'a.jsonl', ['some text'] * 20))
