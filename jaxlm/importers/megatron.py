"""Megatron's and DeepSpeed's model-parallel checkpoints, such as CPM's."""

import pathlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlm import tokenizers
from jaxlm.checkpoints import Stored, torch_file
from jaxlm.importers import decoder
from jaxlm.importers.decoder import Decoder, Layout, Tensors
from jaxlm.importers.source import Source
from jaxlm.layers import files
from jaxlm.shapes import ShapeDtype

_BLOCK = 'transformer.layers.{}'
_LAYOUT = Layout.of_pytorch(
  transposed=decoder.KERNELS,
  embedding='word_embeddings',
  positions='position_embeddings',
  first_norm=f'{_BLOCK}.input_layernorm',
  q=f'{_BLOCK}.attention.query_key_value',
  k=f'{_BLOCK}.attention.query_key_value',
  v=f'{_BLOCK}.attention.query_key_value',
  output=f'{_BLOCK}.attention.dense',
  second_norm=f'{_BLOCK}.post_attention_layernorm',
  up=f'{_BLOCK}.mlp.dense_h_to_4h',
  down=f'{_BLOCK}.mlp.dense_4h_to_h',
  final_norm='transformer.final_layernorm',
  head='output_layer',
)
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
# Arguments that change the maths and no tensor.
_UNIMPLEMENTED = (
  'apply_layernorm_1p',
  'apply_residual_connection_post_layernorm',
  'squared_relu',
  'swiglu',
  'use_rotary_position_embeddings',
  'window_size',
)


def find(
  path: pathlib.Path,
  n_heads: int | None,
  tokenizer: tokenizers.Tokenizer | None,
) -> Source | None:
  if not (found := _rank_files(folder := _iteration(path))):
    return None
  contents = [torch_file.read(file) for file in found.values()]
  ranks = list(map(_tensors, contents, found.values()))
  arguments: Any = getattr(contents[0].get('args'), 'state', None)
  arguments = arguments if isinstance(arguments, dict) else {}
  for name in filter(arguments.get, _UNIMPLEMENTED):
    raise ValueError(f'{folder}: jaxlm does not implement {name}.')

  def shape(name: str) -> tuple[int, ...]:
    name = f'{name.format(0)}.weight'
    return decoder.matrix_shape(ranks[0], name, next(iter(found.values())))

  # Only a shape tells that the last rank is missing.
  d_model, share = shape(f'{_BLOCK}.attention.dense')
  n_ranks = max(d_model // share, 1)
  for rank in sorted(set(range(n_ranks)) ^ set(found)):
    raise ValueError(
      f'{folder} is split over {n_ranks} ranks, but mp_rank_{rank:02d} is '
      + ('there too.' if rank in found else 'missing.')
    )
  for tensors, file in zip(ranks, found.values(), strict=True):
    _require_alike(tensors, ranks[0], file)

  n_heads = arguments.get('num_attention_heads', n_heads)
  d_head = decoder.head_width(d_model, n_heads, folder)
  if share % d_head:
    raise ValueError(f'{n_ranks} ranks cannot share n_heads={n_heads}.')
  version = contents[0].get('checkpoint_version') or 0
  if type(version) not in (int, float) or (
    version < 2 and version not in (0, 1)
  ):
    raise ValueError(f'{folder} has an unknown checkpoint_version, {version}.')
  # Rows past the tokenizer's last id are padding.
  tokenizer = tokenizer or tokenizers.find(path if path.is_dir() else folder)
  vocab_size = n_ranks * shape('word_embeddings')[0]
  vocab_size = min(
    tokenizer.vocab_size if tokenizer else vocab_size, vocab_size
  )

  blocks = {name.split('.')[2] for name in ranks[0] if '.layers.' in name}
  uses_tanh = arguments.get('openai_gelu') or arguments.get(
    'bias_gelu_fusion', 1
  )
  epsilon = arguments.get(
    'layernorm_epsilon', arguments.get('norm_epsilon', 1e-5)
  )
  model = Decoder(
    vocab_size=vocab_size,
    d_model=d_model,
    d_ff=n_ranks * shape(f'{_BLOCK}.mlp.dense_h_to_4h')[0],
    n_layers=len(blocks),
    n_heads=d_model // d_head,
    n_kv_heads=d_model // d_head,
    d_head=d_head,
    max_len=shape('position_embeddings')[0],
    ff_activation='FastGelu' if uses_tanh else 'Gelu',
    tie_embeddings='output_layer.weight' not in ranks[0],
    epsilon=float(epsilon),
  )
  fused = _FUSED[int(min(version, 2))]
  merged = {
    name: _merged(name, [rank[name] for rank in ranks], fused, model)
    for name in ranks[0]
  }
  return model.source(merged, _LAYOUT, folder, tokenizer=tokenizer)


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
  files.require_names(tensors, first, path)
  for name, tensor in tensors.items():
    own, like = (ShapeDtype(t.shape, t.dtype) for t in (tensor, first[name]))
    if own != like:
      raise ValueError(f'{name} is {own} in {path}, but {like} in rank 0.')


def _merged(
  name: str, parts: Sequence[Stored], fused: str, model: Decoder
) -> Stored:
  """The whole tensor, with queries, keys and values in that order."""
  axis = next((a for p, a in _SPLIT.items() if re.fullmatch(p, name)), None)
  if axis is None or axis >= len(parts[0].shape):
    return parts[0]
  shape = list(parts[0].shape)
  shape[axis] *= len(parts)
  if re.fullmatch(_VOCABULARY, name):
    shape[0] = min(shape[0], model.vocab_size)

  def rows(start: int, end: int) -> np.ndarray:
    if axis == 1:
      return np.concatenate([part.rows(start, end) for part in parts], axis)
    # Where each row is, if the ranks' rows are numbered one after another.
    numbers, n_rows = np.arange(start, end), parts[0].shape[0]
    if 'query_key_value' in name:
      sizes = {'p': 3, 'h': model.n_heads // len(parts), 'f': model.d_head}
      grid = np.arange(shape[0]).reshape(-1, *(sizes[a] for a in fused))
      numbers = np.einsum(f'r{fused}->prhf', grid).ravel()[numbers]
    ranks, places = np.divmod(numbers, n_rows)
    result = np.empty((end - start, *shape[1:]), parts[0].dtype)
    for rank in np.unique(ranks):
      own = places[ranks == rank]
      first, last = int(own.min()), int(own.max())
      result[ranks == rank] = parts[rank].rows(first, last + 1)[own - first]
    return result

  return Stored(tuple(shape), parts[0].dtype, rows, by_rows=parts[0].by_rows)
