"""What every worker shares: the workloads' sizes, timing, and the reply."""

import json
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


def rates(work, n_tokens, repeats=5):
  """Tokens per second of each of `repeats` calls, after one to warm up."""
  work()
  readings = []
  for _ in range(repeats):
    start = time.perf_counter()
    work()
    readings.append(n_tokens / (time.perf_counter() - start))
  return readings


def serve(*workloads):
  """Runs the workload that the command line names and prints its result."""
  name, *args = sys.argv[1:]
  workload = {f.__name__: f for f in workloads}[name]
  print(json.dumps(workload(*args)))
