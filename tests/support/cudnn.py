"""JAX's cuDNN front end, on a machine that need not have a GPU."""

import types

import jax
from jax._src.cudnn import fused_attention_stablehlo as front_end

from jaxlm.kernels import hardware


def has_gpu():
  return 'NVIDIA' in jax.devices()[0].device_kind


def pretend_h100(monkeypatch):
  """Answers the probes of the card. All of JAX's checks of shapes still run."""
  if has_gpu():
    return
  monkeypatch.setattr(front_end, 'check_cudnn_version', lambda: 91900)
  monkeypatch.setattr(
    front_end, 'check_compute_capability', lambda x: float(x) <= 9
  )
  monkeypatch.setattr(
    front_end, 'is_cuda_compute_capability_equal', lambda x: x == '9.0'
  )
  gpu = types.SimpleNamespace(device_kind='NVIDIA H100', platform='gpu')
  monkeypatch.setattr(hardware, '_device', lambda arrays: gpu)
  monkeypatch.setattr(hardware, 'has_bfloat16', lambda: True)
  monkeypatch.setattr(jax, 'default_backend', lambda: 'gpu')


def has_gradient_of_cudnn(traced):
  return 'dot_product_attention_bwd' in str(traced.jaxpr)
