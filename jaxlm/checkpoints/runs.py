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

from jaxlm import hosts
from jaxlm.checkpoints import checksums
from jaxlm.checkpoints import saved as common
from jaxlm.checkpoints.formats import orbax_trees, safetensors_file
from jaxlm.checkpoints.saved import ByName, Saved
from jaxlm.shapes import Tree

MANIFEST = 'run.json'
TOKENIZER = 'tokenizer.json'
_TOKENIZER_CHECKSUM = 'tokenizer_xxh3'  # A field of the manifest.
CONVERTED = 'weights.safetensors'  # What `convert` writes, for checkpoints.
_NAME = r'\d+(_\d+)?'  # A step, and a count if it was saved more than once.
_DISPOSABLE = rf'{_NAME}(\.orbax-checkpoint-tmp[-\d]*)?(\.deleted)*'
_COMMITTED = 'commit_success.txt'  # The last file that Orbax writes.
# Until the first save. It tells a young run from one that lost its checkpoints.
_UNSAVED = 'checkpoints/.none-yet'
# A folder that has any of these but no manifest is somebody else's.
_RUN_FILES = (
  'checkpoints',
  'config.gin',
  'metrics.jsonl',
  'model.pkl.gz',
  TOKENIZER,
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
  """A run folder, local or in gs://, which need not exist yet.

  A checkpoint has a name, which is its step, such as '100'. It also has labels,
  such as 'model' for the latest, 'model_100' or 'lowest_loss'.
  """

  def __init__(self, path: str | os.PathLike[str]) -> None:
    place = common.location(path)
    self.is_local = '://' not in str(place)
    if self.is_local:
      # Orbax would cancel a '..' against a symbolic link before it.
      place = place.resolve() if '..' in place.parts else place.absolute()
    else:
      orbax_trees.require_usable(place)
    self.path = place
    self._checkpoints = self.path / 'checkpoints'
    self._saving: str | None = None
    self._writer: Any = None
    self._during_save = contextlib.ExitStack()

  def manifest(self) -> dict[str, Any]:
    """Returns the verified contents of run.json, or {} if the run is new."""
    file = self.path / MANIFEST
    if not file.exists():
      for name in _RUN_FILES:
        if (self.path / name).exists():
          raise ValueError(
            f'{self.path} holds a {name} that is not from a jaxlm run. Choose '
            'another output folder.'
          )
      return {}
    with _reading(file, 'Restore it from a copy.'):
      manifest = json.loads(file.read_bytes())
      version = manifest['format']
    common.require_known_format(version, self.path)
    with _reading(file, 'Restore it from a copy.'):
      return checksums.verified(manifest)

  def read_text(self, name: str) -> str | None:
    """Returns the text of a file in the folder, or None if it is missing."""
    file = self.path / name
    if not file.exists():
      return None
    return io.TextIOWrapper(io.BytesIO(file.read_bytes()), 'utf-8-sig').read()

  def write_text(self, name: str, text: str) -> None:
    """Replaces a file in the folder atomically."""
    file = self.path / name
    # An object store replaces a file in one step as it is.
    whole = common.replacing if self.is_local else contextlib.nullcontext
    with whole(file) as temporary:
      temporary.write_bytes(text.encode())

  def append_text(self, name: str, text: str) -> None:
    """Adds text to the end of a file in the folder."""
    if self.is_local:
      with (self.path / name).open('ab') as file:
        file.write(text.encode())
    else:
      self.write_text(name, (self.read_text(name) or '') + text)

  def write_manifest(self, **facts: Any) -> None:
    """Replaces run.json with `facts`, but keeps the tokenizer's checksum."""
    old = common.read_json(self.path / MANIFEST)
    kept = {key: old[key] for key in old.keys() & {_TOKENIZER_CHECKSUM}}
    manifest = checksums.added_to({'format': common.FORMAT, **kept, **facts})
    self.write_text(MANIFEST, json.dumps(manifest, indent=2) + '\n')

  def write_tokenizer(self, text: str) -> None:
    """Writes tokenizer.json, and adds its checksum to run.json."""
    self.write_text(TOKENIZER, text)
    checksum = {_TOKENIZER_CHECKSUM: self._tokenizer_checksum()}
    self.write_manifest(**self.manifest() | checksum)

  def verify_tokenizer(self) -> None:
    """Raises if tokenizer.json has a checksum and does not match it."""
    if stored := self.manifest().get(_TOKENIZER_CHECKSUM):
      with _reading(self.path / TOKENIZER, 'Restore it from a copy.'):
        if stored != self._tokenizer_checksum():
          raise ValueError(f'it does not match its checksum in {MANIFEST}')

  def _tokenizer_checksum(self) -> str:
    return checksums.of_bytes((self.path / TOKENIZER).read_bytes())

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

  def mark_unsaved(self) -> None:
    """Records that the run is yet to save. The first save undoes it."""
    self.write_text(_UNSAVED, 'This run has not saved a checkpoint yet.\n')

  def is_unsaved(self) -> bool:
    """Whether the run has started, and is yet to save its first checkpoint."""
    return (self.path / _UNSAVED).exists()

  def has_adapter(self) -> bool:
    """Whether its checkpoints leave out the weights of a frozen base."""
    return bool(self.manifest().get('adapter'))

  def latest(self) -> str | None:
    """The name of the newest committed checkpoint."""
    return next(self._committed(), None)

  def _committed(self) -> Iterator[str]:
    """The names of whole checkpoints, the newest first.

    In a bucket, and so in a copy of one, a half-written one has its final name.
    """
    names = (path.name for path in self._checkpoints.glob('*'))
    newest_first = sorted(
      (name for name in names if re.fullmatch(_NAME, name)),
      key=lambda name: [int(n) for n in name.split('_')],
      reverse=True,
    )

    def is_marked(name: str) -> bool:
      return (self._checkpoints / name / _COMMITTED).exists()

    def is_dated(name: str) -> bool:
      metadata = self._checkpoints / name / '_CHECKPOINT_METADATA'
      return bool(common.read_json(metadata).get('commit_timestamp_nsecs'))

    # Orbax 0.12.0 marked no local checkpoint, and only dated its commit.
    has_marks = not self.is_local or any(map(is_marked, newest_first))
    return filter(is_marked if has_marks else is_dated, newest_first)

  def progress(self, name: str) -> dict[str, Any]:
    """Returns a checkpoint's JSON: step, labels, data position and so on."""
    folder = self._checkpoints / name
    with _reading(folder):
      text = (folder / 'progress' / 'metadata').read_bytes()
      return checksums.verified(json.loads(text))

  def resolve(self, label: str = 'model') -> str:
    """Returns the name of a labelled checkpoint; 'model' is the latest."""
    self.manifest()
    labels: dict[str, str] = {}
    # One that was put back from an archive may be the only one to list itself.
    for name in self._committed():
      labels = self.progress(name)['labels'] | labels
      if label in labels:
        return labels[label]
    if not labels:
      raise FileNotFoundError(f'{self.path} has no checkpoint yet.')
    raise FileNotFoundError(
      f'{self.path} has no checkpoint {label!r}, only {", ".join(labels)}.'
    )

  def read(self, label: str = 'model') -> Saved:
    """Opens a labelled checkpoint's model, even while a run replaces it."""
    if self.has_adapter():
      raise ValueError(
        f'{self.path} holds an adapter, and not its base. Open it with '
        'jaxlm.load, or merge the two with `jaxlm convert`.'
      )
    if label == 'model' and (manifest := self.manifest()).get('converted'):
      return safetensors_file.read(
        self.path / CONVERTED, manifest['pretrained']
      )
    return self._newest(label, self.read_model)._replace(
      fetch=lambda like: self._newest(
        label, lambda name: self._fetch_model(name, like)
      )
    )

  def read_adapter(self, label: str) -> tuple[dict[str, Any], Saved]:
    """A labelled checkpoint's JSON on its adapter, and the arrays it has."""

    def read(name: str) -> tuple[dict[str, Any], Saved]:
      arrays = self.restore(name, 'model')
      saved = self.read_model(name)._replace(**arrays, fetch=None)
      return self.progress(name)['adapter'], saved

    return self._newest(label, read)

  def _newest(self, label: str, read: Callable[[str], Any]) -> Any:
    """Reads the checkpoint that has a label, again if that moves meanwhile."""
    while True:
      name = self.resolve(label)
      try:
        return read(name)
      except (ValueError, FileNotFoundError):
        if self.resolve(label) == name:
          raise

  def read_model(self, name: str) -> Saved:
    """Opens a named checkpoint's model. Its `fetch` reads the arrays."""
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
      self.manifest().get('trained_length'),
    )

  def _fetch_model(self, name: str, like: ByName) -> tuple[ByName, ByName]:
    wanted = self.shapes(name, 'model') | {'weights': like}
    model = self.restore(name, 'model', wanted)
    return model['weights'], model['state']

  def shapes(self, name: str, item: str) -> Tree:
    """Returns the shapes and dtypes of `item`, a tree given to `save`."""
    with self._opened(name) as folder:
      return orbax_trees.shapes(folder / item)

  def restore(self, name: str, item: str, like: Tree = None) -> Tree:
    """Reads the tree `item` to the shardings in `like`, or else to the host."""
    like = like or self.shapes(name, item)
    with self._opened(name) as folder:
      return orbax_trees.restore(folder / item, like)

  @contextlib.contextmanager
  def _opened(self, name: str) -> Iterator[pathlib.Path]:
    """The path by which Orbax is to read a checkpoint."""
    with (
      orbax_trees.plain_path(self._checkpoints) as parent,
      _reading(self._checkpoints / name),
    ):
      yield parent / name

  def save(
    self, trees: dict[str, Tree], progress: dict[str, Any], labels: list[str]
  ) -> str:
    """Starts to write a checkpoint in the background, and returns its name.

    On a CPU, a large one is finished first, to save memory.

    Args:
      trees: Trees of arrays, by the `item` under which `restore` finds them.
      progress: JSON to store with them. It must have the 'step'.
      labels: These, and 'model', move here from the checkpoints that had them.
    """
    self.wait()
    latest, name = self.latest(), str(progress['step'])
    kept = self.progress(latest)['labels'] if latest else {}
    if latest:
      step, _, count = latest.partition('_')
      if int(step) > progress['step']:
        raise ValueError(
          f'{self.path} has already saved step {step}, so it cannot save step '
          f'{name}. Choose another output folder.'
        )
      name += f'_{int(count or 0) + 1}' if step == name else ''
    kept |= dict.fromkeys(['model', *labels], name)
    self._saving = name
    if not hosts.agree(name):
      raise OSError(f'The hosts see different checkpoints in {self.path}.')
    budget = orbax_trees.write_budget(trees)
    with self._writing():
      self._writer = self._writer or orbax_trees.writer(budget)
      progress = checksums.added_to({**progress, 'labels': kept})
      args = orbax_trees.arguments(trees, progress)
      parent = self._during_save.enter_context(
        orbax_trees.plain_path(self._checkpoints)
      )
      # A bucket, or a copy of one, may have a half-written one of this name.
      self._writer.save(parent / name, args=args, force=True)
    if budget:
      self.wait()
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
        self._during_save.close()

  def _prune(self, latest: str) -> None:
    """Deletes the checkpoints that `latest` supersedes, and unfinished ones."""
    labels = self.progress(latest)['labels']
    (self.path / _UNSAVED).unlink(missing_ok=True)
    obsolete = [
      path
      for path in self._checkpoints.iterdir()
      if path.name not in labels.values()
      and re.fullmatch(_DISPOSABLE, path.name)
      and self._own_labels(path.name) <= labels.keys()
    ]
    if obsolete and self.is_local:
      _flush(self._checkpoints / latest)
    for path in obsolete:
      if self.is_local:  # Renamed, so that no reader meets half of it.
        shutil.rmtree(path.rename(f'{path}.deleted'))
      else:
        path.rmtree()

  def _own_labels(self, name: str) -> set[str]:
    """The labels that a checkpoint was saved under; none if unfinished."""
    if (self._checkpoints / name / _COMMITTED).exists():
      with contextlib.suppress(ValueError, FileNotFoundError):
        labels = self.progress(name)['labels']
        return {label for label in labels if labels[label] == name}
    return set()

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


def _flush(folder: pathlib.Path) -> None:
  """Forces a folder's files to the disk, where they outlast a power cut."""
  for path in filter(pathlib.Path.is_file, folder.rglob('*')):
    with path.open('ab') as file:
      os.fsync(file)


@contextlib.contextmanager
def _reading(
  path: pathlib.Path,
  remedy: str = 'Restore it from a copy, or move it out of the run to go back '
  'to an earlier checkpoint, if one was kept.',
) -> Iterator[None]:
  """Turns any failure to read `path` into an error that gives the remedy."""
  try:
    yield
  except (PermissionError, MemoryError):
    raise
  except Exception as error:  # Orbax raises bare Exceptions.
    cause = str(error.__cause__ or error).partition('\n')[0]
    if re.match('RESOURCE_EXHAUSTED|PERMISSION_DENIED', cause):
      raise OSError(f'Could not read {path}: {cause[:200]}') from error
    if not path.exists():
      raise FileNotFoundError(
        f'{path} was moved or deleted. Put it back to load it.'
      ) from error
    if 'match checksum' in cause:
      cause = 'an array does not match its checksum'
    raise ValueError(
      f'{path} is truncated or damaged: {cause[:200]}. {remedy}'
    ) from error
