"""The files of a model-parallel checkpoint, and their tensors made whole."""

import pathlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm.checkpoints import Stored
from jaxlm.checkpoints.formats import torch_file
from jaxlm.core import binding
from jaxlm.importers.name_table import Tensors
from jaxlm.importers.pretrained import Arguments, matrix_shape
from jaxlm.shapes import ShapeDtype

# Later versions' names, and CPM's for them.
_RENAMED = {
  r'^language_model\.(embedding\.)?': '',
  r'^encoder\.': 'transformer.',
  r'\.self_attention\.': '.attention.',
}
_VOCABULARY = r'(word_embeddings|output_layer)\.weight'
# The axis on which the ranks split a tensor. Each has the whole of the others.
_SPLIT = {
  rf'{_VOCABULARY}|.*\.(query_key_value|dense_h_to_4h)\.\w+': 0,
  r'.*\.(attention\.dense|dense_4h_to_h)\.weight': 1,
}
# What one rank's fused rows run through, slowest first, by checkpoint_version:
# the three projections, its heads, and a head's features.
_FUSED = ('phf', 'hfp', 'hpf')


class Ranks(NamedTuple):
  """A checkpoint whose tensors are split over tensor-parallel ranks.

  Attributes:
    folder: Where the ranks' files are.
    tensors: Each rank's part of each tensor, by name.
    version: `checkpoint_version`, from 0 to 2: the layout of fused attention.
    arguments: Those of the training script, if it stored them.
  """

  folder: pathlib.Path
  tensors: list[Tensors]
  version: int
  arguments: dict[str, Any]

  def shape(self, name: str) -> tuple[int, ...]:
    """The shape of one rank's part of a matrix."""
    return matrix_shape(self.tensors[0], name, self.folder)

  def merged(self, model: Arguments) -> Tensors:
    """The whole tensors, for a DecoderLM with the arguments `model`."""
    fused = _FUSED[self.version]
    return {
      name: _merged(name, [rank[name] for rank in self.tensors], fused, model)
      for name in self.tensors[0]
    }


def read(path: pathlib.Path) -> Ranks | None:
  """The ranks, once they are known to be all there and of one model."""
  if not (found := _rank_files(folder := _iteration(path))):
    return None
  contents = [torch_file.read(file) for file in found.values()]
  tensors = list(map(_tensors, contents, found.values()))
  version, args = map(contents[0].get, ('checkpoint_version', 'args'))
  is_later = isinstance(version, int | float) and 2 <= version < 100
  if version not in (None, 0, 1) and not is_later:
    raise ValueError(f'{folder} has an unknown checkpoint_version, {version}.')
  args = getattr(args, 'state', args)
  args = args if isinstance(args, dict) else {}
  ranks = Ranks(folder, tensors, min(int(version or 0), 2), args)

  # Only a shape tells that the last rank is missing.
  d_model, share = ranks.shape('transformer.layers.0.attention.dense.weight')
  n_ranks = max(d_model // share, 1)
  if odd := set(range(n_ranks)) ^ set(found):
    raise ValueError(
      f'{folder} is split over {n_ranks} ranks, but mp_rank_{min(odd):02d} is '
      + ('there too.' if min(odd) in found else 'missing.')
    )
  for rank in range(1, n_ranks):
    _require_alike(tensors[rank], tensors[0], found[rank])
  return ranks


def _iteration(path: pathlib.Path) -> pathlib.Path:
  """The folder of rank files that the root of a checkpoint points to."""
  for tracker in (path / 'latest_checkpointed_iteration.txt', path / 'latest'):
    if tracker.is_file():
      name = pathlib.Path(tracker.read_text('utf-8-sig').strip()).name
      for folder in (path / name, path / f'iter_{name:0>7}'):
        if _rank_files(folder):
          return folder
      raise FileNotFoundError(
        f'{tracker} names {name!r}, but no such folder has mp_rank files.'
      )
  return path.parent if path.name.startswith('mp_rank_') else path


def _rank_files(folder: pathlib.Path) -> dict[int, pathlib.Path]:
  if stages := sorted(folder.glob('mp_rank_*_[0-9][0-9][0-9]')):
    raise ValueError(f'{stages[0]}: pipeline stages are not supported.')
  pattern = r'mp_rank_(\d+)(_model_states|/model_optim_rng)\.pt'
  paths = *folder.glob('mp_rank_*.pt'), *folder.glob('mp_rank_*/*.pt')
  found = {
    int(match[1]): path
    for path in paths
    if (match := re.fullmatch(pattern, path.relative_to(folder).as_posix()))
  }
  return dict(sorted(found.items()))


def _tensors(contents: Any, path: pathlib.Path) -> Tensors:
  if not isinstance(contents, dict) or not {'module', 'model'} & set(contents):
    raise ValueError(f"{path} has no 'module' or 'model' of tensors.")
  tensors = torch_file.tensors(
    contents.get('module') or contents.get('model'), path
  )
  for old, new in _RENAMED.items():
    tensors = {re.sub(old, new, name): x for name, x in tensors.items()}
  return tensors


def _require_alike(
  tensors: Tensors, first: Tensors, path: pathlib.Path
) -> None:
  binding.require_names(tensors, first, path)
  for name, tensor in tensors.items():
    own, like = (ShapeDtype(t.shape, t.dtype) for t in (tensor, first[name]))
    if own != like:
      raise ValueError(f'{name} is {own} in {path}, but {like} in rank 0.')
    # Copies can drift a little in training, but not as far as two models.
    is_copy = len(tensor.shape) == 1 and tensor.size and _axis(name) is None
    if is_copy and not np.allclose(
      tensor.read('f'), first[name].read('f'), rtol=0.05, atol=0.01
    ):
      raise ValueError(
        f'{name} differs between rank 0 and {path}; they are not of one model.'
      )


def _axis(name: str) -> int | None:
  return next((a for p, a in _SPLIT.items() if re.fullmatch(p, name)), None)


def _merged(
  name: str, parts: Sequence[Stored], fused: str, model: Arguments
) -> Stored:
  """The whole tensor, with queries, keys and values in that order."""
  axis = _axis(name)
  if axis is None or axis >= len(parts[0].shape):
    return parts[0]
  shape = list(parts[0].shape)
  shape[axis] *= len(parts)
  if re.fullmatch(_VOCABULARY, name):
    shape[0] = min(shape[0], model['vocab_size'])

  def rows(start: int, end: int) -> np.ndarray:
    if axis == 1:
      return np.concatenate([part.rows(start, end) for part in parts], axis)
    # Where each row is, if the ranks' rows are numbered one after another.
    numbers, n_rows = np.arange(start, end), parts[0].shape[0]
    if 'query_key_value' in name:
      n_heads, d_head = model['n_heads'], model['d_head']
      sizes = {'p': 3, 'h': n_heads // len(parts), 'f': d_head}
      grid = np.arange(shape[0]).reshape(-1, *(sizes[a] for a in fused))
      numbers = np.einsum(f'r{fused}->prhf', grid).ravel()[numbers]
    ranks, offsets = np.divmod(numbers, n_rows)
    result = np.empty((end - start, *shape[1:]), parts[0].dtype)
    for rank in np.unique(ranks):
      own = offsets[ranks == rank]
      first, last = int(own.min()), int(own.max())
      result[ranks == rank] = parts[rank].rows(first, last + 1)[own - first]
    return result

  return Stored(tuple(shape), parts[0].dtype, rows, by_rows=parts[0].by_rows)
