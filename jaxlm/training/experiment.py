"""What makes a run folder belong to one experiment and not to another."""

import dataclasses
import pathlib
from collections.abc import Sequence
from typing import Any

import gin

from jaxlm import config, importers, tokenizers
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
    'checkpoint_lowest',
    'checkpoint_highest',
    'sample_prompt',
    'histogram_frequency',
    'profile_steps',
    'mesh',
    'n_microbatches',
    'loss_chunk_size',
    'use_memory_efficient_trainer',
    'scan',
    'remat',
    'attention_kernel',
    'peak_flops',
  },
  # What these name is compared itself.
  'text_inputs': {'path'},
  'prepared_inputs': {'data'},
  'pair_inputs': {'data', 'tokenizer'},
  'record_inputs': {'data', 'tokenizer'},
  'byte_group_inputs': {'data'},
  'weight_sharding': {'rules'},
}


def _is_free(key: str) -> bool:
  *_, name, argument = ['', *key.split('/')[-1].split('.')]
  return argument in _FREE_ARGUMENTS.get(name, ())


def _comparable(text: str, data: dict[str, Any]) -> dict[str, Any]:
  settings = config.settings(text)
  for key, value in settings.items():
    # Their folders may have moved.
    if key.endswith(('.init_checkpoint', '.init_tokenizer')) and value:
      settings[key] = pathlib.PurePath(value).name
  return settings | {
    f"the data's {name}": value for name, value in data.items()
  }


@dataclasses.dataclass
class Experiment:
  """The gin bindings in force, and what gin cannot say.

  Attributes:
    tokenizer: Is stored with the run.
    data: What identifies the batches.
    model_from_gin: Whether the config alone rebuilds the model.
    overlay: Bindings that the model is built under, besides gin's own.
    vocab_size: The value of `@tokenizer_vocab_size()`.
    source: What the first weights came from.
    end_token: What follows each document of the data.
    control_codes: What opens its rows.
  """

  tokenizer: tokenizers.Tokenizer | None = None
  data: dict[str, Any] = dataclasses.field(default_factory=dict)
  model_from_gin: bool = False
  overlay: str = ''
  vocab_size: int | None = None
  source: importers.Source | None = None
  end_token: int | None = None
  control_codes: Sequence[int] = ()

  def _manifest(self) -> dict[str, Any]:
    inherited = self.source.control_codes if self.source else ()
    ends: Any = self.source.end_tokens if self.source else None
    if self.end_token not in (None, *(ends or ())):
      ends = [*(ends or ()), self.end_token]
    return {
      'data': self.data,
      'vocab_size': self.vocab_size,
      'model_from_gin': self.model_from_gin,
      'bound': sorted(config.settings(gin.config_str())),
      'end_tokens': ends,
      'control_codes': sorted({*self.control_codes, *inherited}),
      'pretrained': bool(self.source and self.source.pretrained),
    }

  def write(self, run: Run) -> None:
    # The manifest goes first: it is what marks the other files as ours.
    run.write_manifest(**self._manifest())
    run.write_text('config.gin', config.snapshot(self.overlay))
    if self.tokenizer is not None:
      run.write_text(tokenizers.FILE, self.tokenizer.to_json())

  def require_same(self, run: Run) -> None:
    """Raises if the run was begun with other settings or another text."""
    stored, current = run.manifest(), self._manifest()
    old = _comparable(run.read_text('config.gin') or '', stored['data'])
    new = _comparable(config.snapshot(self.overlay), self.data)
    # A default that only one side lists is for code that only it has called.
    keys = {*stored['bound'], *current['bound'], *(old.keys() & new.keys())}
    keys |= {f"the data's {name}" for name in stored['data'] | self.data}
    changes = [
      f'{key} was {old.get(key, "unset")!r} '
      f'and is now {new.get(key, "unset")!r}'
      for key in sorted(keys)
      if not _is_free(key) and old.get(key, ...) != new.get(key, ...)
    ]
    own = not changes and self.tokenizer
    if own and own.to_json() != tokenizers.load(run.path).to_json():
      changes.append('the tokenizer is another')
    if changes:
      raise ValueError(
        f'{run.path} holds a different experiment: {"; ".join(changes[:5])}. '
        'Choose another output folder, or undo the change to resume.'
      )
