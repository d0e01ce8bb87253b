"""What makes a run folder belong to one experiment and not to another."""

import dataclasses
import pathlib
from collections.abc import Collection, Sequence
from typing import Any

import gin

from jaxlm import config, hosts, importers, tokenizers
from jaxlm.checkpoints.runs import Run
from jaxlm.importers import run_folder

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
    'deterministic',
    'command_line',
    'init_tokenizer',  # The tokenizer itself is compared.
  },
  # What these name is compared itself.
  'text_inputs': {'path'},
  'prepared_inputs': {'data'},
  'pair_inputs': {'data', 'tokenizer'},
  'record_inputs': {'data', 'tokenizer'},
  'chat_inputs': {'data'},
  'preference_inputs': {'data'},
  'rollout_inputs': {'data'},
  'byte_group_inputs': {'data'},
  'weight_sharding': {'rules'},
}


def _is_free(key: str) -> bool:
  *_, name, argument = ['', *key.split('/')[-1].split('.')]
  return argument in _FREE_ARGUMENTS.get(name, ())


def _comparable(text: str, data: dict[str, Any]) -> dict[str, Any]:
  settings = config.settings(text)
  for key, value in settings.items():
    # Its folder may have moved; `fine_tuning` compares the weights in it.
    if key.endswith('.init_checkpoint') and value:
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
    first_weights: The path of `source`, and its fingerprint; or its checksum,
      if the run goes on needing those weights.
    adapter: If the frozen weights are those, and so need no saving: the
      adapter's 'scale', and how they are 'held'.
    trained_length: The tokens in the longest row that the weights have been
      trained on; None if they came with no such record.
    overridden: The arguments whose bindings have no effect, such as
      'Adam.learning_rate' under a schedule.
    training_imports: Modules of the config that only give a loss or a reward,
      so that loading the model need not trust them.
  """

  tokenizer: tokenizers.Tokenizer | None = None
  data: dict[str, Any] = dataclasses.field(default_factory=dict)
  model_from_gin: bool = False
  overlay: str = ''
  vocab_size: int | None = None
  source: importers.Source | None = None
  end_token: int | None = None
  control_codes: Sequence[int] = ()
  first_weights: dict[str, Any] | None = None
  adapter: dict[str, Any] | None = None
  trained_length: int | None = None
  overridden: Collection[str] = ()
  training_imports: Sequence[str] = ()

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
      'first_weights': self.first_weights,
      **({'adapter': True} if self.adapter else {}),
      'training_imports': self.training_imports,
      'hf_config': self.source.hf_config if self.source else {},
      'trained_length': self.trained_length,
    }

  def write(self, run: Run) -> None:
    # The manifest goes first: it is what marks the other files as ours.
    run.write_manifest(**self._manifest())
    run.write_text('config.gin', config.snapshot(self.overlay))
    is_kept = run.latest() and (run.path / tokenizers.FILE).exists()
    if self.tokenizer is not None and not is_kept:
      run.write_tokenizer(self.tokenizer.to_json())

  def note_length(self, length: int, run: Run | None) -> None:
    """Records that the weights are training on rows of `length` tokens."""
    if self.trained_length is not None and length > self.trained_length:
      self.trained_length = length
      if run is not None and hosts.is_chief():
        run.write_manifest(**self._manifest())

  def require_same_start(self, run: Run) -> None:
    """Raises if a run needs its first weights, and they are not these."""
    if (own := self.first_weights) and 'checksum' in own:
      run_folder.require_first_weights(run, own['path'], own['checksum'])

  def require_same(self, run: Run) -> None:
    """Raises if the run was begun with other settings or another text."""
    stored, current = run.manifest(), self._manifest()
    old = _comparable(run.read_text('config.gin') or '', stored['data'])
    new = _comparable(config.snapshot(self.overlay), self.data)
    # A default that only one side lists is for code that only it has called.
    keys = {*stored['bound'], *current['bound'], *(old.keys() & new.keys())}
    keys |= {f"the data's {name}" for name in stored['data']}
    keys -= {key for key in keys if key.endswith(tuple(self.overridden))}
    changes = [
      f'{key} was {old.get(key, "unset")!r} '
      f'and is now {new.get(key, "unset")!r}'
      for key in sorted(keys)
      if not _is_free(key) and old.get(key, ...) != new.get(key, ...)
    ]
    own = not changes and self.tokenizer
    if own and not own.same_as(tokenizers.load(run.path)):
      changes.append('the tokenizer is another')
    if changes:
      raise ValueError(
        f'{run.path} holds a different experiment: {"; ".join(changes[:5])}. '
        'Choose another output folder, or undo the change to resume.'
      )
