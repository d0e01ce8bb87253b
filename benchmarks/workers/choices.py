"""Runs another worker with one of the library's choices made otherwise.

Usage: choices.py CHOICE WORKER ARGUMENT...
"""

import os
import pathlib
import runpy
import sys

import jax

from jaxlm.decoding import batches
from jaxlm.kernels.attention import banded_attention
from jaxlm.layers import weighted
from jaxlm.transforms import fused_loss

GRAPHS = 'FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,WHILE,CONDITIONAL'
FLAGS = {
  'cublas': '--xla_gpu_enable_triton_gemm=false',
  'loops-in-graphs': f'--xla_gpu_enable_command_buffer={GRAPHS}',
}


def choose(name, value=None):
  if name in FLAGS:  # XLA reads them when the first device is asked for.
    os.environ['XLA_FLAGS'] = f'{os.environ.get("XLA_FLAGS", "")} {FLAGS[name]}'
    return
  platform = jax.default_backend()
  if name == 'separate-products':
    weighted.JOINS_ON = ()
  elif name == 'log2-logits':
    fused_loss.MAX_LOGITS[platform] = 2 ** int(value)
  elif name == 'stride':
    batches.STRIDES[platform] = int(value)
  else:
    sizes = banded_attention.SIZES
    new = {
      'block': {'block': int(value)},
      'log2-scores': {'scores': 2 ** int(value)},
    }[name]
    sizes[platform] = sizes[platform]._replace(**new)


if __name__ == '__main__':
  _, choice, *sys.argv = sys.argv
  choose(*choice.split('='))
  worker = pathlib.Path(__file__).with_name(sys.argv[0])
  runpy.run_path(str(worker), run_name='__main__')
