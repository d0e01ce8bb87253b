"""The PyTorch peer: a plain GPT with fused attention and fused Adam."""

import math
import pathlib

import measure
import torch
from torch import nn
from torch.nn import functional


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


def train(dtype):
  model = GPT(**measure.TRAIN, activation=nn.ReLU, bias=True)
  optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
  tokens = torch.randint(256, measure.TRAIN_BATCH)

  def work():
    for _ in range(measure.TRAIN_STEPS):
      with torch.autocast('cpu', torch.bfloat16, enabled=dtype == 'bfloat16'):
        loss = model(tokens, tokens)
      optimizer.zero_grad()
      loss.backward()
      optimizer.step()

  return measure.rates(work, measure.TRAIN_TOKENS)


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
  measure.serve(train, shakespeare)
