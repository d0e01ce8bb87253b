"""What this machine can do at best: bytes read, and operations, a second."""

import concurrent.futures
import os

import measure
import numpy as np


def read(megabytes):
  n_threads, n_passes = os.cpu_count(), 2000 // megabytes
  parts = np.ones((n_threads, megabytes * 250_000 // n_threads), np.float32)

  def scan(part):
    return [part.max() for _ in range(n_passes)]

  with concurrent.futures.ThreadPoolExecutor(n_threads) as pool:
    return measure.rates(
      lambda: list(pool.map(scan, parts)), parts.nbytes * n_passes, 20
    )


def multiply(dtype, n=2048):
  import jax

  x, sums = jax.numpy.ones((n, n), dtype), 'i' if dtype == 'int8' else 'f'
  product = jax.jit(lambda x: jax.numpy.dot(x, x, preferred_element_type=sums))
  return measure.rates(lambda: product(x).block_until_ready(), 2 * n**3, 20)


if __name__ == '__main__':
  measure.serve(read, multiply)
