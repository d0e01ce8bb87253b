"""Sources of documents, and of batches."""

from jaxlm import aliases
from jaxlm.data.batching import batcher, data_streams, make_inputs
from jaxlm.data.buckets import Batch, BucketByLength
from jaxlm.data.byte_groups import byte_group_inputs
from jaxlm.data.control import record_inputs
from jaxlm.data.inputs import Inputs, Packed, TokenInputs
from jaxlm.data.pairs import pair_inputs
from jaxlm.data.prepared import PreparedInputs, prepared_inputs
from jaxlm.data.preparing import prepare, stats
from jaxlm.data.sources import Source
from jaxlm.data.steps import (
  TFDS,
  AddLossWeights,
  AppendValue,
  FilterByLength,
  Read,
  Serial,
  Shuffle,
  add_loss_weights,
)
from jaxlm.data.synthetic import (
  addition_inputs,
  sequence_copy_inputs,
  simple_sequence_copy_inputs,
)
from jaxlm.data.text import TextInputs, read_documents, read_text, text_inputs
from jaxlm.data.tokenizing import Tokenize, detokenize, tokenize, vocab_size

aliases.add(
  __name__,
  'inputs tf_inputs',
)
