"""The model families of Hugging Face's transformers, one in each file."""

from jaxlm.importers.hf import ctrl, gpt2, llama

# By the `model_type` of a config.json. An export tries them in this order.
FAMILIES = {'gpt2': gpt2.FAMILY, 'llama': llama.FAMILY, 'ctrl': ctrl.FAMILY}
