"""Writes what `torch.save` would, so that tests can make any checkpoint."""

import collections
import io
import pickle
import struct
import sys
import types
import zipfile
from unittest import mock

import numpy as np

KINDS = {'float32': 'Float', 'float16': 'Half', 'bfloat16': 'BFloat16'}
Storage = collections.namedtuple('Storage', ['key', 'data'])


class View(collections.namedtuple('View', 'data offset shape strides')):
  """A tensor on the flat array `data`, whether or not it fits."""


def _module(name, *members):
  module = types.ModuleType(name)
  for member in members:
    setattr(module, member, type(member, (), {'__module__': name}))
  return module


def save(contents, path, legacy=False):
  torch = _module('torch', *(f'{kind}Storage' for kind in KINDS.values()))
  utils, storages = _module('torch._utils', '_rebuild_tensor_v2'), []

  class Pickler(pickle.Pickler):
    def reducer_override(self, x):
      if isinstance(x, np.ndarray):
        steps = np.array(x.copy().strides) // x.itemsize
        x = View(x.ravel(), 0, x.shape, tuple(steps.tolist()))
      if not isinstance(x, View):
        return NotImplemented
      storages.append(Storage(str(len(storages)), x.data))
      arguments = storages[-1], *x[1:], False, collections.OrderedDict()
      return utils._rebuild_tensor_v2, arguments

    def persistent_id(self, x):
      if isinstance(x, Storage):
        kind = getattr(torch, f'{KINDS[x.data.dtype.name]}Storage')
        return 'storage', kind, x.key, 'cpu', x.data.size, *[None] * legacy
      return None

  body = io.BytesIO()
  with mock.patch.dict(sys.modules, {'torch': torch, 'torch._utils': utils}):
    Pickler(body, 2).dump(contents)
  path.parent.mkdir(parents=True, exist_ok=True)
  if legacy:
    head = 0x1950A86A20F9469CFC6C, 1001, {'little_endian': True}
    parts = [*(pickle.dumps(x, 2) for x in head), body.getvalue()]
    parts.append(pickle.dumps([key for key, _ in storages], 2))
    parts += [struct.pack('<q', x.size) + x.tobytes() for _, x in storages]
    path.write_bytes(b''.join(parts))
    return
  with zipfile.ZipFile(path, 'w') as archive:
    archive.writestr('any name/data.pkl', body.getvalue())
    for key, data in storages:
      archive.writestr(f'any name/data/{key}', data.tobytes())


def save_ranks(folder, ranks, version=0):
  for rank, tensors in enumerate(ranks):
    contents = {'module': tensors, 'checkpoint_version': float(version)}
    file = folder / f'mp_rank_{rank:02d}_model_states.pt'
    save(contents, file, legacy=version == 1)
  return folder
