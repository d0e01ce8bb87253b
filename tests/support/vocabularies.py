"""Small tokenizers in Hugging Face's files, and how its libraries read them."""

import functools
import io
import json
import subprocess

import numpy as np
import safetensors.numpy
import sentencepiece
import tokenizers as library
from support.corpora import TEXT
from support.paths import TORCH

TEMPLATE = (
  "{{ bos_token }}{% for m in messages %}[{{ m['content'] }}]{% endfor %}"
)
LLAMA_CONFIG = {
  'tokenizer_class': 'LlamaTokenizer',
  'bos_token': '<s>',
  'eos_token': '</s>',
  'unk_token': '<unk>',
  'pad_token': '<unk>',
  'add_bos_token': True,
  'legacy': False,
  'chat_template': TEMPLATE,
}
VOCAB_SIZE = 400
_PARTS = [
  *('the', 'work', 'Row', "'s", 'naïve', '日本', '😀', '7', '2048', '½', '.'),
  *(' ', ' ', ' ', '  ', '\n', '\n\n', '\t', '[INST]', '▁'),
  *('<s>', '</s>', '<unk>', '<user>', '<|endoftext|>', '<|im_end|>'),
]


def random_texts(n, longest=12, seed=0):
  rng = np.random.default_rng(seed)
  return [''.join(rng.choice(_PARTS, rng.integers(longest))) for _ in range(n)]


@functools.cache
def llama_model():
  """A tokenizer.model with Llama 2's settings."""
  file = io.BytesIO()
  sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=iter(TEXT.splitlines()),
    model_writer=file,
    vocab_size=VOCAB_SIZE,
    model_type='bpe',
    byte_fallback=True,
    normalization_rule_name='identity',
    remove_extra_whitespaces=False,
    num_threads=1,
    minloglevel=2,
  )
  return file.getvalue()


def llama_definition():
  """That model as Llama 2's tokenizer.json has it: a space opens each part."""
  pieces = sentencepiece.SentencePieceProcessor(model_proto=llama_model())
  vocab = {pieces.id_to_piece(i): i for i in range(VOCAB_SIZE)}
  pairs = ((t[:i], t[i:]) for t in vocab for i in range(1, len(t)))
  merges = [pair for pair in pairs if vocab.keys() >= set(pair)]
  tokenizer = library.Tokenizer(
    library.models.BPE(
      vocab, merges, unk_token='<unk>', fuse_unk=True, byte_fallback=True
    )
  )
  before, after = library.normalizers, library.decoders
  tokenizer.normalizer = before.Sequence(
    [before.Prepend('▁'), before.Replace(' ', '▁')]
  )
  tokenizer.decoder = after.Sequence(
    [
      after.Replace('▁', ' '),
      after.ByteFallback(),
      after.Fuse(),
      after.Strip(' ', 1),
    ]
  )
  tokenizer.add_special_tokens(['<unk>', '<s>', '</s>'])
  tokenizer.post_processor = library.processors.TemplateProcessing(
    single='<s> $A', special_tokens=[('<s>', 1)]
  )
  return tokenizer


def write_json(path, fields):
  path.write_text(json.dumps(fields), 'utf-8')


def llama_folder(folder, files=('tokenizer.json',), **config):
  """A Llama's files, less its weights."""
  folder.mkdir(exist_ok=True)
  if 'tokenizer.json' in files:
    llama_definition().save(str(folder / 'tokenizer.json'))
  if 'tokenizer.model' in files:
    (folder / 'tokenizer.model').write_bytes(llama_model())
  write_json(folder / 'tokenizer_config.json', LLAMA_CONFIG | config)
  ids = {'bos_token_id': 1, 'eos_token_id': 2}
  write_json(folder / 'config.json', {'model_type': 'llama', **ids})
  return folder


def llama_with_weights(folder, **config):
  """A whole Llama of one block, with both forms of its tokenizer."""
  llama_folder(folder, ('tokenizer.json', 'tokenizer.model'))
  shapes = {'model.embed_tokens': (VOCAB_SIZE, 8), 'model.norm': (8,)}
  for name in ('input_layernorm', 'post_attention_layernorm'):
    shapes[f'model.layers.0.{name}'] = (8,)
  for name in 'qkvo':
    shapes[f'model.layers.0.self_attn.{name}_proj'] = 8, 8
  for name in ('gate', 'up', 'down'):
    shapes[f'model.layers.0.mlp.{name}_proj'] = 8, 8
  rng = np.random.default_rng(0)
  safetensors.numpy.save_file(
    {
      f'{name}.weight': rng.normal(0, 0.5, shape).astype('f')
      for name, shape in shapes.items()
    },
    folder / 'model.safetensors',
  )
  ids = {'bos_token_id': 1, 'eos_token_id': 2, 'pad_token_id': 0}
  own = {
    'architectures': ['LlamaForCausalLM'],
    'model_type': 'llama',
    'vocab_size': VOCAB_SIZE,
    'hidden_size': 8,
    'intermediate_size': 8,
    'num_hidden_layers': 1,
    'num_attention_heads': 2,
    'max_position_embeddings': 32,
    'tie_word_embeddings': True,
    'attention_dropout': 0.25,
    'dtype': 'float32',
  }
  write_json(folder / 'config.json', own | ids | config)
  sampling = {'do_sample': True, 'temperature': 0.6}
  write_json(folder / 'generation_config.json', ids | sampling)
  return folder


def seen_by_peers(folders, texts):
  """What transformers and llama.cpp's converter find in each folder."""
  script = """
import json, pathlib, sys, gguf, transformers
folders, texts = json.load(sys.stdin)
found = []
for folder in folders:
  tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
  special = gguf.SpecialVocab(pathlib.Path(folder), load_merges=True)
  ids = [tokenizer(text).input_ids for text in texts]
  plain = [tokenizer(t, add_special_tokens=False).input_ids for t in texts]
  found.append({
    'ids': ids,
    'plain': plain,
    'decoded': [tokenizer.decode(row) for row in plain],
    'size': len(tokenizer),
    'tokens': tokenizer.special_tokens_map,
    'end': tokenizer.eos_token_id,
    'template': tokenizer.chat_template,
    'gguf': [
      special.special_token_ids, special.add_special_token,
      special.chat_template, special.merges,
    ],
  })
print(json.dumps(found))
"""
  request = json.dumps([list(map(str, folders)), texts]).encode()
  return json.loads(
    subprocess.check_output([TORCH, '-c', script], input=request)
  )
