"""What makes a run folder belong to one experiment and not to another."""

import dataclasses
from typing import Any

import gin

from jaxlm import config, tokenizers
from jaxlm.checkpoints.runs import Run

# When to stop, log or save, and where to run: a resume may change these.
_FREE_ARGUMENTS = {
  'train': {
    'steps',
    'eval_steps',
    'eval_frequency',
    'checkpoints_at',
    'permanent_checkpoints_at',
    'permanent_checkpoint_frequency',
    'sample_prompt',
    'mesh',
    'n_microbatches',
  },
  'text_inputs': {'path'},  # The text itself is compared.
  'weight_sharding': {'rules'},
}


def _is_free(key: str) -> bool:
  *_, name, argument = ['', *key.split('/')[-1].split('.')]
  return argument in _FREE_ARGUMENTS.get(name, ())


@dataclasses.dataclass
class Experiment:
  """The gin bindings in force, and what gin cannot say.

  Attributes:
    tokenizer: Is stored with the run.
    text: A fingerprint of the data.
    model_from_gin: Whether the config alone rebuilds the model.
  """

  tokenizer: tokenizers.Tokenizer | None = None
  text: str | None = None
  model_from_gin: bool = False

  def _manifest(self) -> dict[str, Any]:
    return {
      'text': self.text,
      'model_from_gin': self.model_from_gin,
      'bound': sorted(config.bindings(gin.config_str())),
    }

  def write(self, run: Run) -> None:
    # The manifest goes first: it is what marks the other files as ours.
    run.write_manifest(**self._manifest())
    run.write_text('config.gin', config.snapshot())
    if self.tokenizer is None:
      (run.path / tokenizers.FILE).unlink(missing_ok=True)
    else:
      run.write_text(tokenizers.FILE, self.tokenizer.to_json())

  def require_same(self, run: Run) -> None:
    """Raises if the run was begun with other settings or another text."""
    stored, current = run.manifest(), self._manifest()
    old = config.bindings(run.read_text('config.gin') or '')
    new = config.bindings(config.snapshot())
    # A default that only one side lists is for code that only it has called.
    keys = {*stored['bound'], *current['bound'], *(old.keys() & new.keys())}
    changes = [
      f'{key} was {old.get(key, "unset")!r} '
      f'and is now {new.get(key, "unset")!r}'
      for key in sorted(keys)
      if not _is_free(key) and old.get(key, ...) != new.get(key, ...)
    ]
    if stored['text'] != self.text:
      changes.insert(0, 'the text is another')
    elif self.tokenizer and not same_tokenizer(self.tokenizer, run):
      changes.insert(0, 'the tokenizer is another')
    if changes:
      raise ValueError(
        f'{run.path} holds a different experiment: {"; ".join(changes[:5])}. '
        'Choose another output folder, or undo the change to resume.'
      )


def same_tokenizer(tokenizer: tokenizers.Tokenizer, run: Run) -> bool:
  return tokenizers.load(run.path).to_json() == tokenizer.to_json()
