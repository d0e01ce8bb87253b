"""What every worker shares: the workloads' sizes, timing, and the reply."""

import json
import os
import sys
import time

DECODE = dict(
  vocab_size=256, d_model=256, d_ff=1024, n_layers=4, n_heads=4, max_len=256
)
DECODE_TOKENS = 255
TRAIN = dict(
  vocab_size=256, d_model=384, d_ff=1536, n_layers=6, n_heads=6, max_len=256
)
TRAIN_BATCH = (8, 256)
TRAIN_STEPS = 3
TRAIN_TOKENS = TRAIN_STEPS * TRAIN_BATCH[0] * TRAIN_BATCH[1]
TARGET_LOSS = 1.88
SPARSE = dict(
  vocab_size=256, d_model=1024, d_ff=4096, n_layers=24, n_heads=16, max_len=128
)
SPARSE_TOKENS = 64
REFORMER = dict(vocab_size=256, d_model=256, d_ff=1024, n_layers=4, n_heads=4)
LSH = dict(chunk_len=64, n_hashes=2)
GPT2 = dict(
  vocab_size=50304,
  d_model=768,
  d_ff=3072,
  n_layers=12,
  n_heads=12,
  max_len=1024,
)
PRETRAINED = 'openai-community/gpt2', 'HuggingFaceTB/SmolLM2-135M-Instruct'
# Of five tokens each. They differ, or one prefill would serve them all.
PROMPTS = [
  f'The {thing} of {place} is'
  for thing in ('capital', 'weather', 'history', 'food')
  for place in ('France', 'Japan', 'Brazil', 'Egypt')
]
PROMPT = PROMPTS[0]
MANY_BATCH, MANY_TOKENS = 16, 96
PRETRAINED_TOKENS = 64
GPT2_BATCH = (32, 1024)
LLAMA = dict(
  vocab_size=128256,
  d_model=2048,
  d_ff=8192,
  n_layers=16,
  n_heads=32,
  n_kv_heads=8,
)
LLAMA_BATCH = (4, 4096)
LLAMA_TOKENS = 128
MODERN = dict(vocab_size=256, d_model=384, n_layers=4, n_heads=6, max_len=2048)
EXPERTS = dict(d_ff=256, n_experts=32, top_k=4)
HYBRID_D_FF = 1024
MODERN_BATCHES = {'experts': (8, 256), 'hybrid': (1, 2048)}
MODERN_TOKENS = 128
# For a rehearsal of the accelerator's workloads.
TINY = bool(os.environ.get('TINY'))
if TINY:
  GPT2 |= dict(d_model=96, d_ff=384, n_layers=1, max_len=64)
  LLAMA |= dict(vocab_size=512, d_model=128, d_ff=256, n_layers=1)
  REFORMER |= dict(n_layers=1)
  GPT2_BATCH = LLAMA_BATCH = (2, 64)


def rates(work, n_tokens, repeats=5):
  """Tokens per second of each of `repeats` calls, after one to warm up."""
  work()
  readings = []
  for _ in range(repeats):
    start = time.perf_counter()
    work()
    readings.append(n_tokens / (time.perf_counter() - start))
  return readings


def _device_megabytes():
  """The most that arrays took on an accelerator; None on a CPU."""
  if (torch := sys.modules.get('torch')) and torch.cuda.is_initialized():
    return torch.cuda.max_memory_allocated() / 1e6
  if jax := sys.modules.get('jax'):
    stats = jax.local_devices()[0].memory_stats()
    return stats and stats['peak_bytes_in_use'] / 1e6


def serve(*workloads):
  """Runs the workload that the command line names and prints its result."""
  name, *args = sys.argv[1:]
  workload = {f.__name__: f for f in workloads}[name]
  result = workload(*(int(arg) if arg.isdigit() else arg for arg in args))
  print(json.dumps([result, _device_megabytes()]))
