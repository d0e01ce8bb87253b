"""Training data: from files and data sets to batches.

sources/    reads records from files and data sets: `Source`.
pipelines/  has Trax's steps, which tokenize, shuffle, filter and batch.
corpora/    has ready-made `Inputs` for a text, prepared tokens, pairs of
            texts, conversations, preferences and synthetic tasks, and
            `prepare`.
"""

from jaxlm import aliases
from jaxlm.data.byte_groups import byte_group_inputs
from jaxlm.data.corpora.chats import chat_inputs
from jaxlm.data.corpora.ctrl_records import record_inputs
from jaxlm.data.corpora.pairs import pair_inputs
from jaxlm.data.corpora.preferences import preference_inputs
from jaxlm.data.corpora.prepared import PreparedInputs, prepared_inputs
from jaxlm.data.corpora.preparing import prepare, stats
from jaxlm.data.corpora.synthetic import (
  addition_inputs,
  sequence_copy_inputs,
  simple_sequence_copy_inputs,
)
from jaxlm.data.corpora.text import (
  TextInputs,
  read_documents,
  read_text,
  text_inputs,
)
from jaxlm.data.inputs import Inputs, Packed, TokenInputs
from jaxlm.data.pipelines.buckets import Batch, BucketByLength
from jaxlm.data.pipelines.example_steps import (
  TFDS,
  AddLossWeights,
  AppendValue,
  FilterByLength,
  Read,
  Serial,
  Shuffle,
  add_loss_weights,
)
from jaxlm.data.pipelines.stream_inputs import (
  batcher,
  data_streams,
  make_inputs,
)
from jaxlm.data.pipelines.tokenizing import (
  Tokenize,
  detokenize,
  tokenize,
  vocab_size,
)
from jaxlm.data.sources.data_source import Source

aliases.add(
  __name__,
  'inputs tf_inputs',
)
