"""Sources of batches."""

from jaxlm.data.inputs import Inputs
from jaxlm.data.text import TextInputs, read_text, text_inputs
