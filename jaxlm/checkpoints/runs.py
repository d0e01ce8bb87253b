"""Run folders: a few text files, and Orbax checkpoints by step.

Each checkpoint lists the labelled ones, such as 'lowest_loss', as of its step.
So one atomic step publishes both, and the rest can then be deleted. Each host
writes its own parts of the arrays, and host 0 everything else.
"""

import contextlib
import functools
import io
import json
import os
import pathlib
import re
import shutil
from collections.abc import Callable, Iterator
from typing import Any

import filelock
import jax
import numpy as np

from jaxlm import hosts
from jaxlm.checkpoints import safetensors_file
from jaxlm.checkpoints import saved as common
from jaxlm.checkpoints.saved import Saved
from jaxlm.shapes import Tree, abstract

MANIFEST = 'run.json'
CONVERTED = 'weights.safetensors'  # What `convert` writes, for checkpoints.
_NAME = r'\d+(_\d+)?'  # A step, and a count if it was saved more than once.
_DISPOSABLE = rf'{_NAME}(\.orbax-checkpoint-tmp[-\d]*)?(\.deleted)*'
_COMMITTED = 'commit_success.txt'  # Orbax's mark, where it cannot rename.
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
  if label == 'model' and run.is_local and (latest := run.latest()):
    saved = (path.parent / 'checkpoints' / latest).stat().st_mtime
    return (run, label) if saved > path.stat().st_mtime else None
  return None


class Run:
  """A run folder, which need not exist yet."""

  def __init__(self, path: str | os.PathLike[str]) -> None:
    place = common.location(path)
    self.is_local = '://' not in str(place)
    self.path = place.absolute() if self.is_local else place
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
    if not file.exists():
      return None
    return io.TextIOWrapper(io.BytesIO(file.read_bytes()), 'utf-8-sig').read()

  def write_text(self, name: str, text: str) -> None:
    file = self.path / name
    # An object store replaces a file in one step as it is.
    whole = common.replacing if self.is_local else contextlib.nullcontext
    with whole(file) as draft:
      draft.write_bytes(text.encode())

  def append_text(self, name: str, text: str) -> None:
    if self.is_local:
      with (self.path / name).open('ab') as file:
        file.write(text.encode())
    else:
      self.write_text(name, (self.read_text(name) or '') + text)

  def write_manifest(self, **facts: Any) -> None:
    manifest = {'format': common.FORMAT, **facts}
    self.write_text(MANIFEST, json.dumps(manifest, indent=2) + '\n')

  @contextlib.contextmanager
  def locked(self) -> Iterator[None]:
    """Keeps other runs out. The system frees the lock if the process dies.

    An object store has no locks.
    """
    if (self.path / MANIFEST).exists() and self.manifest().get('converted'):
      raise ValueError(
        f'{self.path} holds a converted model. Give it as --init-from, and '
        'choose another output folder.'
      )
    self.path.mkdir(parents=True, exist_ok=True)
    lock: Any = contextlib.nullcontext()
    try:
      if self.is_local:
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
    newest_first = sorted(
      (name for name in names if re.fullmatch(_NAME, name)),
      key=lambda name: [int(n) for n in name.split('_')],
      reverse=True,
    )
    return next(filter(self._is_whole, newest_first), None)

  def _is_whole(self, name: str) -> bool:
    is_in_place = str(self.path).startswith('gs://')
    return not is_in_place or (self._checkpoints / name / _COMMITTED).exists()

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

    def newest(read: Callable[[str], Any]) -> Any:
      while True:
        name = self.resolve(label)
        try:
          return read(name)
        except ValueError:
          if self.resolve(label) == name:
            raise

    return newest(self.read_model)._replace(
      fetch=lambda like: newest(lambda name: self._fetch_model(name, like))
    )

  def read_model(self, name: str) -> Saved:
    progress = self.progress(name)
    signature = common.signature_from_json(progress['signature'])
    model = self.shapes(name, 'model')
    fetch = functools.partial(self._fetch_model, name)
    return Saved(
      model['weights'],
      model['state'],
      signature,
      fetch,
      progress.get('settings'),
    )

  def _fetch_model(self, name: str, like: Tree) -> tuple[Tree, Tree]:
    wanted = self.shapes(name, 'model') | {'weights': like}
    model = self.restore(name, 'model', wanted)
    return model['weights'], model['state']

  def shapes(self, name: str, item: str) -> Tree:
    """Those of one of the trees given to `save`."""
    import orbax.checkpoint as ocp
    from etils import epath

    folder = self._checkpoints / name
    with _reading(folder), ocp.PyTreeCheckpointer() as reader:
      return abstract(reader.handler.metadata(epath.Path(folder / item)).tree)

  def restore(self, name: str, item: str, like: Tree = None) -> Tree:
    """Reads such a tree to the shardings in `like`, or else to the host."""
    import orbax.checkpoint as ocp

    def how(x: Any) -> Any:
      if x.sharding is None:
        return ocp.RestoreArgs(restore_type=np.ndarray)
      return ocp.ArrayRestoreArgs(jax.Array, x.dtype, sharding=x.sharding)

    folder = self._checkpoints / name
    args = jax.tree.map(how, like or self.shapes(name, item))
    with _reading(folder), ocp.PyTreeCheckpointer() as reader:
      return reader.restore(folder / item, restore_args=args)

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
    if not hosts.agree(name):
      raise OSError(f'The hosts see different checkpoints in {self.path}.')
    with self._writing():
      # An object store may have the half of it that was written before a kill.
      self._writer.save(self._checkpoints / name, args=args, force=True)
    return name

  def poll(self) -> None:
    """Raises if the save under way has failed."""
    if self._saving is not None:
      with self._writing():
        self._writer.check_for_errors()

  def wait(self) -> None:
    """Returns once the last save is whole, or raises its failure."""
    if self._saving is not None:
      try:
        with self._writing():
          self._writer.wait_until_finished()
        if hosts.is_chief():
          self._prune(self._saving)
      finally:
        self._saving = None

  def _prune(self, latest: str) -> None:
    kept = self.progress(latest)['labels'].values()
    for path in list(self._checkpoints.iterdir()):
      if path.name not in kept and re.fullmatch(_DISPOSABLE, path.name):
        if self.is_local:  # Renamed, so that no reader meets half of it.
          shutil.rmtree(path.rename(f'{path}.deleted'))
        else:
          path.rmtree()

  @contextlib.contextmanager
  def _writing(self) -> Iterator[None]:
    try:
      yield
    except Exception as error:
      name, self._saving = self._saving, None
      cause = str(error).split(' [source locations')[0]
      if hosts.are_several():
        cause += ' If another host has stopped, its log says why.'
      raise OSError(
        f'Could not save step {name} in {self.path}; earlier '
        f'checkpoints are untouched. {cause}'
      ) from error


@contextlib.contextmanager
def _reading(path: pathlib.Path) -> Iterator[None]:
  try:
    yield
  except Exception as error:  # Orbax raises bare Exceptions.
    cause = str(error.__cause__ or error).partition('\n')[0][:200]
    raise ValueError(f'{path} is truncated or damaged: {cause}') from error
