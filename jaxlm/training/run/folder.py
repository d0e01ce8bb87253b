"""A Loop's hold on its run folder, which other hosts and other runs may see."""

import contextlib
import os
from collections.abc import Iterator

from jaxlm import hosts
from jaxlm.checkpoints.runs import Run
from jaxlm.training.run import reporter
from jaxlm.training.run.experiment import Experiment

_UNSHARED = (
  'The hosts do not share {}. Put the run on a file system that all of them '
  'mount, or in a bucket.'
)


class Folder:
  """`run` is None for a Loop that writes nothing."""

  def __init__(
    self, path: str | os.PathLike[str] | None, experiment: Experiment
  ) -> None:
    self.run = None if path is None else Run(path)
    self.latest: str | None = None  # The checkpoint that the Loop follows.
    self._experiment, self._has_written = experiment, False

  def find(
    self, directory: str | os.PathLike[str] | None, filename: str
  ) -> tuple[Run, str, bool] | None:
    """A checkpoint's run and name, and whether loading it resumes this run."""
    own = self.run
    if own and not hosts.agree(own.latest()):
      raise ValueError(_UNSHARED.format(own.path))
    is_new = not (own and own.manifest() and own.latest())
    if directory is None and filename == 'model' and is_new:
      if own and not self._has_written and own.read_text(reporter.FILE):
        self._require_restart(own)
      return None
    run = own if directory is None else Run(directory)
    if run is None:
      raise ValueError('This Loop has no output_dir, so give a directory.')
    name = run.resolve(filename.removesuffix('.pkl.gz'))
    resumes = own is not None and own.path == run.path and name == own.latest()
    if resumes:
      self._experiment.require_same(run)
    elif own and own.latest():
      raise ValueError(
        f'{own.path} has checkpoints of its own. To branch from another, give '
        'the Loop a new output_dir.'
      )
    return run, name, resumes

  def _require_restart(self, run: Run) -> None:
    """Only a run that stopped before its first save may overwrite its log."""
    if not run.is_unsaved():
      raise ValueError(
        f'{run.path} holds the {reporter.FILE} of a run, but none of its '
        'checkpoints. Put them back to resume, or choose another output folder.'
      )
    self._experiment.require_same(run)

  @contextlib.contextmanager
  def held(self) -> Iterator[None]:
    """Nothing is written outside this, and saves end with it."""
    with contextlib.ExitStack() as stack:
      if run := self.run:
        self._claim(run, stack)
        stack.callback(lambda: setattr(self, 'latest', run.latest()))
        stack.callback(run.wait)
      yield

  def _claim(self, run: Run, stack: contextlib.ExitStack) -> None:
    hosts.gather()  # The others may still be reading it.
    with hosts.together():
      if hosts.is_chief():
        stack.enter_context(run.locked())
        if run.latest() != self.latest:
          raise ValueError(
            f'Another run has saved to {run.path} since this Loop read it. '
            'Build a new Loop to resume from there.'
          )
        if not self._has_written:
          self._experiment.write(run)
          if self.latest is None:
            run.mark_unsaved()
          self._has_written = True
    if not all(hosts.gather(bool(run.manifest()))):
      raise ValueError(_UNSHARED.format(run.path))
