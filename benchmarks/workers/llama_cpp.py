"""The llama.cpp peer, whose own benchmark feeds tokens and samples none."""

import json
import subprocess

import measure

NAMES = {
  'wte': 'token_embd',
  'wpe': 'position_embd',
  'ln_f': 'output_norm',
  'ln_1': 'attn_norm',
  'ln_2': 'ffn_norm',
  'attn.c_attn': 'attn_qkv',
  'attn.c_proj': 'attn_output',
  'mlp.c_fc': 'ffn_up',
  'mlp.c_proj': 'ffn_down',
}


def convert(name, programs, folder):
  """Writes GPT-2's weights as F32 and Q8_0."""
  import gguf
  import transformers

  model = transformers.GPT2Model.from_pretrained(name)
  config, file = model.config, gguf.GGUFWriter(f'{folder}/F32', 'gpt2')
  file.add_block_count(config.n_layer)
  file.add_context_length(config.n_positions)
  file.add_embedding_length(config.n_embd)
  file.add_feed_forward_length(4 * config.n_embd)
  file.add_head_count(config.n_head)
  file.add_layer_norm_eps(config.layer_norm_epsilon)
  file.add_vocab_size(config.vocab_size)
  file.add_tokenizer_model('none')
  for key, weight in model.named_parameters():
    for old, new in NAMES.items():
      key = key.replace(old, new)
    if key.startswith('h.'):
      key, weight = f'blk{key[1:]}', weight.t()
    file.add_tensor(key, weight.detach().contiguous().numpy())
  file.write_header_to_file()
  file.write_kv_data_to_file()
  file.write_tensors_to_file()
  file.close()
  paths = f'{folder}/F32', f'{folder}/Q8_0'
  subprocess.run([f'{programs}/llama-quantize', *paths, 'Q8_0'], check=True)


def decode(programs, file, n_rows):
  n = measure.PRETRAINED_TOKENS
  line = (
    f'--model {file} --ctx-size {256 * n_rows} -npp 5 -ntg {n} '
    f'-npl {",".join([str(n_rows)] * 4)} --output-format jsonl'
  )
  command = [f'{programs}/llama-batched-bench', *line.split()]
  lines = subprocess.check_output(command, text=True).splitlines()
  runs = [json.loads(line) for line in lines if line.startswith('{')]
  return [n * n_rows / run['t'] for run in runs[1:]]


if __name__ == '__main__':
  measure.serve(convert, decode)
