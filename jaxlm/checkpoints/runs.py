"""Run folders: a few text files, and Orbax checkpoints by step.

Each checkpoint lists the labelled ones, such as 'lowest_loss', as of its step.
So one atomic rename publishes both, and the rest can then be deleted.
"""

import contextlib
import functools
import json
import os
import pathlib
import re
import shutil
from collections.abc import Iterator
from typing import Any

import filelock
import jax
import numpy as np

from jaxlm.checkpoints import safetensors_file
from jaxlm.checkpoints import saved as common
from jaxlm.checkpoints.saved import Saved
from jaxlm.shapes import Tree

MANIFEST = 'run.json'
CONVERTED = 'weights.safetensors'  # What `convert` writes, for checkpoints.
_NAME = r'\d+(_\d+)?'  # A step, and a count if it was saved more than once.
_DISPOSABLE = rf'{_NAME}(\.orbax-checkpoint-tmp[-\d]*)?(\.deleted)*'
# A folder that has any of these but no manifest is somebody else's.
_OURS = (
  'checkpoints',
  'config.gin',
  'metrics.jsonl',
  'model.pkl.gz',
  'tokenizer.json',
)


def find(path: pathlib.Path) -> tuple['Run', str] | None:
  """Reads `RUN` or `RUN/LABEL[.pkl.gz]` as a run and a checkpoint's label."""
  if (path / MANIFEST).exists():
    return Run(path), 'model'
  if not (path.parent / MANIFEST).exists():
    return None
  run, label = Run(path.parent), path.name.removesuffix('.pkl.gz')
  if not path.exists():
    return run, label
  # Trax's Loop would have overwritten a `model.pkl.gz` that was saved earlier.
  if label == 'model' and (latest := run.latest()):
    saved = (path.parent / 'checkpoints' / latest).stat().st_mtime
    return (run, label) if saved > path.stat().st_mtime else None
  return None


class Run:
  """A run folder, which need not exist yet."""

  def __init__(self, path: str | os.PathLike[str]) -> None:
    self.path = pathlib.Path(path).expanduser().absolute()
    self._checkpoints = self.path / 'checkpoints'
    self._saving: str | None = None

  def manifest(self) -> dict[str, Any]:
    """What the run says of itself; nothing, if it has not begun."""
    file = self.path / MANIFEST
    if not file.exists():
      for name in _OURS:
        if (self.path / name).exists():
          raise ValueError(
            f'{self.path} holds a {name} that is not from a jaxlm run. Choose '
            'another output folder.'
          )
      return {}
    with _reading(file):
      manifest = json.loads(file.read_bytes())
    common.require_known_format(manifest.get('format'), self.path)
    return manifest

  def read_text(self, name: str) -> str | None:
    file = self.path / name
    return file.read_text('utf-8-sig') if file.exists() else None

  def write_text(self, name: str, text: str) -> None:
    with common.replacing(self.path / name) as draft:
      draft.write_text(text, 'utf-8')

  def write_manifest(self, **facts: Any) -> None:
    manifest = {'format': common.FORMAT, **facts}
    self.write_text(MANIFEST, json.dumps(manifest, indent=2) + '\n')

  @contextlib.contextmanager
  def locked(self) -> Iterator[None]:
    """Keeps other runs out. The system frees the lock if the process dies."""
    if (self.path / MANIFEST).exists() and self.manifest().get('converted'):
      raise ValueError(
        f'{self.path} holds a converted model. Give it as --init-from, and '
        'choose another output folder.'
      )
    self.path.mkdir(parents=True, exist_ok=True)
    try:
      lock = filelock.FileLock(self.path / '.lock').acquire(blocking=False)
    except filelock.Timeout:
      raise ValueError(
        f'{self.path} is in use by another run. Wait for it, or choose '
        'another output folder.'
      ) from None
    with lock:
      yield

  def latest(self) -> str | None:
    """The name of the newest whole checkpoint."""
    names = (path.name for path in self._checkpoints.glob('*'))
    return max(
      (name for name in names if re.fullmatch(_NAME, name)),
      key=lambda name: [int(n) for n in name.split('_')],
      default=None,
    )

  def progress(self, name: str) -> dict[str, Any]:
    """What was saved beside a checkpoint's arrays."""
    folder = self._checkpoints / name
    with _reading(folder):
      return json.loads((folder / 'progress' / 'metadata').read_bytes())

  def resolve(self, label: str = 'model') -> str:
    """The name of the latest checkpoint, or of a label such as 'model_100'."""
    self.manifest()
    if not (latest := self.latest()):
      raise FileNotFoundError(f'{self.path} has no checkpoint yet.')
    labels = self.progress(latest)['labels']
    if label not in labels:
      raise FileNotFoundError(
        f'{self.path} has no checkpoint {label!r}, only {", ".join(labels)}.'
      )
    return labels[label]

  def read(self, label: str = 'model') -> Saved:
    """A labelled model, even while a live run replaces its checkpoints."""
    if label == 'model' and (manifest := self.manifest()).get('converted'):
      return safetensors_file.read(
        self.path / CONVERTED, manifest['pretrained']
      )
    while True:
      name = self.resolve(label)
      try:
        return self.read_model(name)
      except ValueError:
        if self.resolve(label) == name:
          raise

  def read_model(self, name: str) -> Saved:
    signature = common.signature_from_json(self.progress(name)['signature'])
    model = self.restore(name, 'model')
    return Saved(model['weights'], model['state'], signature)

  def restore(self, name: str, item: str) -> Tree:
    """Reads one of the trees given to `save` into host memory."""
    import orbax.checkpoint as ocp
    from etils import epath

    folder = self._checkpoints / name
    with _reading(folder), ocp.PyTreeCheckpointer() as reader:
      tree = reader.handler.metadata(epath.Path(folder / item)).tree
      on_host = jax.tree.map(
        lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree
      )
      return reader.restore(folder / item, restore_args=on_host)

  @functools.cached_property
  def _writer(self) -> Any:
    import orbax.checkpoint as ocp

    return ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())

  def save(
    self, trees: dict[str, Tree], progress: dict[str, Any], labels: list[str]
  ) -> str:
    """Starts to write a checkpoint of `progress['step']`, and gives its name.

    It takes `labels` and 'model' from the checkpoints that had them.
    """
    import orbax.checkpoint as ocp

    self.wait()
    latest, name = self.latest(), str(progress['step'])
    kept = self.progress(latest)['labels'] if latest else {}
    if latest and latest.split('_')[0] == name:
      name += f'_{int(latest.partition("_")[2] or 0) + 1}'
    kept |= dict.fromkeys(['model', *labels], name)
    args = ocp.args.Composite(
      progress=ocp.args.JsonSave({**progress, 'labels': kept}),
      **{item: ocp.args.PyTreeSave(tree) for item, tree in trees.items()},
    )
    self._saving = name
    with self._writing():
      self._writer.save(self._checkpoints / name, args=args)
    return name

  def wait(self) -> None:
    """Returns once the last save is whole, or raises its failure."""
    if self._saving is not None:
      try:
        with self._writing():
          self._writer.wait_until_finished()
        self._prune(self._saving)
      finally:
        self._saving = None

  def _prune(self, latest: str) -> None:
    kept = self.progress(latest)['labels'].values()
    for path in list(self._checkpoints.iterdir()):
      if path.name not in kept and re.fullmatch(_DISPOSABLE, path.name):
        # Renamed first, so that no reader meets half a checkpoint.
        shutil.rmtree(path.rename(f'{path}.deleted'))

  @contextlib.contextmanager
  def _writing(self) -> Iterator[None]:
    try:
      yield
    except Exception as error:
      raise OSError(
        f'Could not save step {self._saving} in {self.path}; earlier '
        f'checkpoints are untouched. {error}'
      ) from error


@contextlib.contextmanager
def _reading(path: pathlib.Path) -> Iterator[None]:
  try:
    yield
  except Exception as error:  # Orbax raises bare Exceptions.
    cause = str(error.__cause__ or error).splitlines()[0][:200]
    raise ValueError(f'{path} is truncated or damaged: {cause}') from error
