"""Records what transformers gives for T5, for tests that run without it.

Run it in this folder, in an environment that has PyTorch and transformers.
"""

import string

import numpy as np
import torch
import transformers
from transformers.models.t5.modeling_t5 import T5Attention

TINY = {
  'vocab_size': 37,
  'd_model': 12,
  'd_kv': 5,
  'd_ff': 14,
  'num_layers': 2,
  'num_decoder_layers': 3,
  'num_heads': 4,
  'relative_attention_num_buckets': 10,
  'relative_attention_max_distance': 13,
  'layer_norm_epsilon': 1e-2,
  'decoder_start_token_id': 0,
}
TEXTS = ['one two', '  spaced \n out ', 'a <extra_id_0> b</s>', 'Ä?', '']
PROMPTS = [
  'translate English to German: The house is wonderful.',
  'summarize: The tower is 324 metres tall, about the same height as an '
  '81-storey building, and the tallest structure in Paris. ' * 5,
  'Café naïveté — 日本語 and 😀 emoji,  twice spaced\tand <extra_id_0> then \n',
]


def tiny(name, **options):
  """Every weight is redrawn, and the rows are longer than max_distance."""
  config = transformers.T5Config(**TINY, **options)
  model = transformers.T5ForConditionalGeneration(config).eval()
  if not config.scale_decoder_outputs:
    model.lm_head.weight = torch.nn.Parameter(model.shared.weight.clone())
  for weight in model.parameters():
    weight += 0.2 * torch.randn_like(weight)
  real = torch.arange(23) < torch.tensor([[23], [17], [1]])
  source, target = torch.randint(1, 37, (3, 23)), torch.randint(37, (3, 19))
  logits = model(source * real, real, labels=target).logits

  pieces = '<pad>', '</s>', '<unk>', '▁', '▁one', *string.ascii_lowercase
  vocab = [(piece, -1.0) for piece in (*pieces, '<extra_id_0>')]
  tokenizer = transformers.T5Tokenizer(vocab, extra_ids=1)
  model.save_pretrained(f'{name}/checkpoint')
  tokenizer.save_pretrained(f'{name}/checkpoint')
  np.savez_compressed(
    f'{name}/io.npz',
    source=(source * real).int(),
    target=target.int(),
    logits=logits,
    texts=TEXTS,
    ids=tokenizer(TEXTS, padding=True).input_ids,
  )


def buckets():
  """Those of the released models, for keys from 200 before to 200 after."""
  offsets = torch.arange(-200, 201)
  np.savez_compressed(
    'buckets.npz',
    one_way=T5Attention._relative_position_bucket(offsets, False),
    two_way=T5Attention._relative_position_bucket(offsets, True),
  )


def pretrained(name):
  tokenizer = transformers.AutoTokenizer.from_pretrained(name)
  model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
  arrays = {'prompts': PROMPTS}
  for i, prompt in enumerate(PROMPTS):
    inputs = tokenizer(prompt, return_tensors='pt')
    new = model.generate(**inputs, max_new_tokens=40, do_sample=False)[:, 1:]
    ids = [i for i in new[0].tolist() if i != tokenizer.eos_token_id]
    arrays |= {
      f'ids_{i}': inputs.input_ids[0],
      f'logits_{i}': model(**inputs, labels=new).logits[0, :, ::1009],
      f'greedy_{i}': new[0],
      f'text_{i}': tokenizer.decode(ids, clean_up_tokenization_spaces=False),
    }
  np.savez_compressed(f'{name.split("/")[1]}.npz', **arrays)


if __name__ == '__main__':
  torch.manual_seed(0)
  torch.set_grad_enabled(False)
  tiny('relu')
  tiny('gated', feed_forward_proj='gated-gelu', tie_word_embeddings=False)
  buckets()
  pretrained('google-t5/t5-small')
  pretrained('google/flan-t5-small')
