"""The PyTorch peer: a plain GPT with fused attention and fused Adam.

The Reformer, the Llama and the pretrained models are those of transformers.
"""

import functools
import json
import math
import pathlib
import time

import measure
import torch
from torch import nn
from torch.nn import functional

DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'


class Block(nn.Module):
  def __init__(self, d, d_ff, n_heads, activation, bias):
    super().__init__()
    self.n_heads = n_heads
    self.qkv = nn.Sequential(
      nn.LayerNorm(d, bias=bias), nn.Linear(d, 3 * d, bias)
    )
    self.out = nn.Linear(d, d, bias)
    self.mlp = nn.Sequential(
      nn.LayerNorm(d, bias=bias),
      nn.Linear(d, d_ff, bias),
      activation(),
      nn.Linear(d_ff, d, bias),
    )

  def forward(self, x):
    heads = self.qkv(x).unflatten(-1, (3, self.n_heads, -1))
    mixed = functional.scaled_dot_product_attention(
      *heads.permute(2, 0, 3, 1, 4), is_causal=True
    )
    x = x + self.out(mixed.transpose(1, 2).flatten(2))
    return x + self.mlp(x)


class GPT(nn.Module):
  def __init__(
    self,
    vocab_size,
    d_model,
    d_ff,
    n_layers,
    n_heads,
    max_len,
    activation,
    bias,
  ):
    super().__init__()
    self.tokens = nn.Embedding(vocab_size, d_model)
    self.positions = nn.Embedding(max_len, d_model)
    self.blocks = nn.Sequential(
      *(
        Block(d_model, d_ff, n_heads, activation, bias) for _ in range(n_layers)
      )
    )
    self.norm = nn.LayerNorm(d_model, bias=bias)
    self.head = nn.Linear(d_model, vocab_size, bias)

  def forward(self, inputs, targets):
    x = self.blocks(self.tokens(inputs) + self.positions.weight)
    logits = self.head(self.norm(x)).float()
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _training_rates(model, loss_of, dtype, shape, n_steps, repeats=5):
  optimizer = torch.optim.Adam(model.to(DEVICE).parameters(), 1e-4, fused=True)
  tokens = torch.randint(256, shape, device=DEVICE)

  def work():
    for _ in range(n_steps):
      with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == 'bfloat16'):
        loss = loss_of(tokens)
      optimizer.zero_grad()
      loss.backward()
      optimizer.step()
    loss.item()

  return measure.rates(work, n_steps * tokens.numel(), repeats)


def train(dtype):
  model = GPT(**measure.TRAIN, activation=nn.ReLU, bias=True)
  shape, n_steps = measure.TRAIN_BATCH, measure.TRAIN_STEPS
  return _training_rates(model, lambda x: model(x, x), dtype, shape, n_steps)


def gpt2():
  gelu = functools.partial(nn.GELU, approximate='tanh')
  model = GPT(**measure.GPT2, activation=gelu, bias=True)
  model.head.weight = model.tokens.weight
  nn.init.normal_(model.head.weight, std=0.02)
  loss_of = torch.compile(lambda x: model(x, x))
  return _training_rates(model, loss_of, 'bfloat16', measure.GPT2_BATCH, 5)


def reformer(dtype, length, n_buckets=None):
  import transformers

  torch.set_float32_matmul_precision('high')  # TensorFloat-32 on a GPU.
  size = measure.REFORMER
  config = transformers.ReformerConfig(
    vocab_size=size['vocab_size'],
    hidden_size=size['d_model'],
    feed_forward_size=size['d_ff'],
    num_attention_heads=size['n_heads'],
    attn_layers=['lsh'] * size['n_layers'],
    lsh_attn_chunk_length=measure.LSH['chunk_len'],
    num_hashes=measure.LSH['n_hashes'],
    num_buckets=n_buckets,
    max_position_embeddings=length,
    axial_pos_embds=n_buckets is None,
    axial_pos_shape=(length // 256, 256),
    is_decoder=True,
  )
  model = transformers.ReformerModelWithLMHead(config).train()
  return _training_rates(
    model, lambda x: model(x, labels=x).loss, dtype, (1, length), 1, 2
  )


def llama_decode():
  import transformers

  size, n = measure.LLAMA, measure.LLAMA_TOKENS
  config = transformers.LlamaConfig(
    vocab_size=size['vocab_size'],
    hidden_size=size['d_model'],
    intermediate_size=size['d_ff'],
    num_hidden_layers=size['n_layers'],
    num_attention_heads=size['n_heads'],
    num_key_value_heads=size['n_kv_heads'],
    tie_word_embeddings=True,
  )
  with torch.device(DEVICE):
    model = transformers.LlamaForCausalLM(config).bfloat16().eval()
    prompt = torch.ones((1, 1), dtype=torch.long)
  options = dict(min_new_tokens=n, max_new_tokens=n, do_sample=False)
  return measure.rates(lambda: model.generate(prompt, **options).cpu(), n, 3)


def _modern(kind):
  import transformers

  size, experts = measure.MODERN, measure.EXPERTS
  common = dict(
    vocab_size=size['vocab_size'],
    hidden_size=size['d_model'],
    num_hidden_layers=size['n_layers'],
    num_attention_heads=size['n_heads'],
    num_key_value_heads=size['n_heads'],
    head_dim=64,
  )
  if kind == 'experts':
    config = transformers.Qwen3MoeConfig(
      **common,
      moe_intermediate_size=experts['d_ff'],
      num_experts=experts['n_experts'],
      num_experts_per_tok=experts['top_k'],
    )
  else:
    config = transformers.Qwen3_5TextConfig(
      **common,
      intermediate_size=measure.HYBRID_D_FF,
      linear_num_key_heads=size['n_heads'],
      linear_num_value_heads=size['n_heads'],
      linear_key_head_dim=64,
      linear_value_head_dim=64,
    )
  return transformers.AutoModelForCausalLM.from_config(config)


def modern_train(kind, dtype):
  model, shape = _modern(kind).train(), measure.MODERN_BATCHES[kind]
  return _training_rates(
    model, lambda x: model(x, labels=x).loss, dtype, shape, 1, 3
  )


def modern_decode(kind, dtype):
  model, n = _modern(kind).to(getattr(torch, dtype)), measure.MODERN_TOKENS
  prompt = torch.ones((1, 1), dtype=torch.long)
  options = dict(min_new_tokens=n, max_new_tokens=n, do_sample=False)
  return measure.rates(lambda: model.eval().generate(prompt, **options), n, 3)


def _load(name, dtype='float32'):
  import transformers

  tokenizer = transformers.AutoTokenizer.from_pretrained(name)
  load = transformers.AutoModelForCausalLM.from_pretrained
  return tokenizer, load(name, dtype=getattr(torch, dtype))


def many(name, path):
  """Prompts of like lengths go together, and a batch ends with its last row."""
  tokenizer, model = _load(name)
  tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, 'left'
  prompts = sorted(json.loads(pathlib.Path(path).read_text()), key=len)
  start, stop = time.perf_counter(), tokenizer.encode('.')
  options = dict(max_new_tokens=measure.MANY_TOKENS, eos_token_id=stop)
  for i in range(0, len(prompts), measure.MANY_BATCH):
    batch = prompts[i : i + measure.MANY_BATCH]
    inputs = tokenizer(batch, padding=True, return_tensors='pt')
    tokenizer.batch_decode(model.generate(**inputs, **options, do_sample=False))
  return [60 * len(prompts) / (time.perf_counter() - start)]


def _continuation(name, n, dtype='float32', n_rows=1, **options):
  tokenizer, model = _load(name, dtype)
  inputs = tokenizer(measure.PROMPTS[:n_rows], return_tensors='pt')
  options |= dict(min_new_tokens=n, max_new_tokens=n, do_sample=False)
  return lambda: tokenizer.decode(model.generate(**inputs, **options)[0])


def pretrained(name, n_beams=1):
  n = measure.PRETRAINED_TOKENS
  return measure.rates(_continuation(name, n, num_beams=n_beams), n, 3)


def narrow(name, dtype, n_rows):
  n = measure.PRETRAINED_TOKENS
  return measure.rates(_continuation(name, n, dtype, n_rows), n * n_rows, 3)


def sample(name, n):
  return _continuation(name, n)()


def shakespeare(path, steps=2000, warmup=100, context=64):
  """The sizes and settings of nanoGPT's CPU recipe; gives the held-out loss."""
  torch.manual_seed(0)
  text = pathlib.Path(path).read_text(encoding='utf-8')
  ids = {c: i for i, c in enumerate(sorted(set(text)))}
  tokens = torch.tensor([ids[c] for c in text])
  training, held_out = tokens.tensor_split([int(0.9 * len(tokens))])

  model = GPT(len(ids), 128, 512, 4, 4, context, nn.GELU, bias=False)
  model.head.weight = model.tokens.weight
  for name, weight in model.named_parameters():
    if weight.ndim == 2:
      into_residual = name.endswith(('out.weight', 'mlp.3.weight'))
      nn.init.normal_(weight, std=0.02 / (math.sqrt(8) if into_residual else 1))
  groups = [
    dict(params=[w for w in model.parameters() if w.ndim == n], weight_decay=d)
    for n, d in ((2, 0.1), (1, 0.0))
  ]
  optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

  windows = training.unfold(0, context + 1, 1)
  for step in range(steps):
    cosine = math.cos(math.pi * max(step - warmup, 0) / (steps - warmup))
    for group in groups:
      group['lr'] = min(1, (step + 1) / warmup) * (5.5e-4 + 4.5e-4 * cosine)
    batch = windows[torch.randint(len(windows), (12,))]
    optimizer.zero_grad()
    model(batch[:, :-1], batch[:, 1:]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()

  windows = held_out.unfold(0, context + 1, context)
  with torch.no_grad():
    total = sum(model(b[:, :-1], b[:, 1:]) * len(b) for b in windows.split(64))
  return float(total / len(windows))


if __name__ == '__main__':
  measure.serve(
    train,
    gpt2,
    reformer,
    llama_decode,
    pretrained,
    narrow,
    many,
    sample,
    shakespeare,
    modern_train,
    modern_decode,
  )
