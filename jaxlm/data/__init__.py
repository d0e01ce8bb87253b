"""Sources of batches."""

from jaxlm.data.inputs import Inputs
from jaxlm.data.synthetic import (
  addition_inputs,
  sequence_copy_inputs,
  simple_sequence_copy_inputs,
)
from jaxlm.data.text import TextInputs, read_text, text_inputs
