"""Records what PyTorch and transformers give, for tests that run without them.

Run it in this folder, in an environment that has both.
"""

import argparse
import json
import pathlib

import numpy as np
import torch
import transformers

LLAMA = {
  'vocab_size': 50,
  'hidden_size': 24,
  'intermediate_size': 20,
  'num_hidden_layers': 2,
  'num_attention_heads': 6,
  'num_key_value_heads': 2,
  'head_dim': 8,
  'max_position_embeddings': 64,
  'rms_norm_eps': 1e-3,
}
ORIGINAL = {'factor': 4.0, 'original_max_position_embeddings': 16}
PROMPTS = [
  'The quick brown fox',
  'def fibonacci(n):\n    """Return',
  'Café naïveté — 日本語 and 😀 emoji,  twice spaced\tand tabbed, then',
]


def llama(name, dtype, rope, **options):
  rope = {'rope_theta': 50.0, **rope}
  config = transformers.LlamaConfig(**LLAMA, rope_parameters=rope, **options)
  model = transformers.LlamaForCausalLM(config).eval()
  with torch.no_grad():
    for weight in model.parameters():
      weight.copy_((weight + 0.3 * torch.randn_like(weight)).to(dtype))
    tokens = torch.randint(50, (3, 40))
    logits = model(tokens).logits
  pathlib.Path(name).mkdir(exist_ok=True)
  np.savez(f'{name}/io.npz', tokens=tokens.int(), logits=logits)
  return model.to(dtype), f'{name}/checkpoint'


def llamas():
  rope = {'rope_type': 'llama3', 'low_freq_factor': 1, 'high_freq_factor': 2}
  model, folder = llama('llama3_sharded', torch.bfloat16, rope | ORIGINAL)
  model.save_pretrained(folder, max_shard_size='10KB')

  rope = {'rope_type': 'yarn', 'beta_fast': 2.0, 'beta_slow': 0.25}
  model, folder = llama(
    'llama_yarn_bin',
    torch.bfloat16,
    rope | ORIGINAL,
    tie_word_embeddings=True,
    attention_bias=True,
  )
  model.config.save_pretrained(folder)
  torch.save(model.state_dict(), f'{folder}/pytorch_model.bin')

  rope = {'rope_type': 'linear', 'factor': 3.0}
  model, folder = llama('llama_linear', torch.float16, rope, mlp_bias=True)
  model.save_pretrained(folder)


def torch_files():
  """Views of shared storages, among things that only training needs."""
  base = torch.arange(24.0).reshape(4, 6)
  contents = {
    'whole': base,
    'transposed': base.T,
    'strided': base[1:, 1::2],
    'parameter': torch.nn.Parameter(base.bfloat16()),
    'nested': {'half': base.half()[2], 'long': base.long()},
    'args': argparse.Namespace(heads=4),
    'others': [np.random.get_state(), {1, 2}, torch.tensor(3), base.dtype],
  }
  for name, is_zip in (('zip', True), ('legacy', False)):
    torch.save(contents, f'{name}.pt', _use_new_zipfile_serialization=is_zip)


def beams():
  model = transformers.AutoModelForCausalLM.from_pretrained(
    'hf_gpt2/checkpoint'
  )
  cases = []
  for prompt in ([5, 9, 1], [70], [3, 0, 44, 2, 8]):
    ids = torch.tensor([prompt])
    common = model(ids).logits[0, -1].topk(6).indices.tolist()
    for ends, penalty in (([], 1.0), (common[3:4], 1.0), (common[1::2], 0.5)):
      found = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        num_beams=3,
        num_return_sequences=3,
        max_new_tokens=12,
        length_penalty=penalty,
        eos_token_id=ends or -1,
        pad_token_id=95,
        return_dict_in_generate=True,
        output_scores=True,
      )
      lengths = (found.beam_indices >= 0).sum(1)
      rows = zip(found.sequences[:, len(prompt) :], lengths, strict=True)
      cases.append(
        {
          'prompt': prompt,
          'ends': ends,
          'length_penalty': penalty,
          'beams': [row[:n].tolist() for row, n in rows],
          'scores': found.sequences_scores.tolist(),
        }
      )
  pathlib.Path('beams.json').write_text(json.dumps(cases) + '\n')


def pretrained(name):
  tokenizer = transformers.AutoTokenizer.from_pretrained(name)
  model = transformers.AutoModelForCausalLM.from_pretrained(
    name, dtype='float32'
  )
  arrays = {'prompts': PROMPTS}
  for i, prompt in enumerate(PROMPTS):
    inputs = tokenizer(prompt, return_tensors='pt')
    new = model.generate(
      **inputs, max_new_tokens=50, do_sample=False, eos_token_id=-1
    )[0, inputs.input_ids.shape[1] :]
    arrays |= {
      f'ids_{i}': inputs.input_ids[0],
      f'logits_{i}': model(**inputs).logits[0, :, ::101].detach(),
      f'greedy_{i}': new,
      f'text_{i}': tokenizer.decode(new, clean_up_tokenization_spaces=False),
    }
  np.savez_compressed(f'{name.split("/")[1]}.npz', **arrays)


if __name__ == '__main__':
  torch.manual_seed(0)
  np.random.seed(0)
  llamas()
  torch_files()
  beams()
  pretrained('openai-community/gpt2')
  pretrained('distilbert/distilgpt2')
  pretrained('HuggingFaceTB/SmolLM2-135M-Instruct')
  pretrained('EleutherAI/pythia-70m')
