"""Batches that the engine samples from the weights that are being trained."""

import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxlm import data, hosts, tokenizers
from jaxlm import layers as tl
from jaxlm.config import configurable
from jaxlm.data import limits
from jaxlm.data.corpora import chats, prompts
from jaxlm.data.corpora.prompts import Question
from jaxlm.data.inputs import with_extras
from jaxlm.data.sources import data_source
from jaxlm.decoding import checks
from jaxlm.shapes import Tree
from jaxlm.training import rewards
from jaxlm.training.live_sampler import Sample, Sampler
from jaxlm.training.rewards import Reward
from jaxlm.training.tasks import OnPolicy

if TYPE_CHECKING:
  from jaxlm.training.loop import Loop

Records = Sequence[Mapping[str, Any] | Question]


@configurable
@dataclasses.dataclass(eq=False)
class Rollouts(OnPolicy):
  """A TrainTask's data for `GRPO`: groups of completions, with their rewards.

  The Loop gives it the weights. A batch is (ids, ids, weights, extras), with a
  row for each prompt and completion, and weight 1 on the completion and the
  token that ends it. docs/post-training.md lists the extras.

  Attributes:
    model_fn: Builds the Loop's model, with any adapter, given `mode`.
    tokenizer: Anything that `tokenizers.load` takes.
    records: Each has a 'prompt', as a text or a list of messages, and any other
      fields that the reward needs.
    reward: A function, or a list of them to add up. It gets the lists that its
      arguments name, and returns a list of numbers, in which None counts as 0.
    n_prompts: In a batch.
    group_size: The completions of each.
    max_new_tokens: At which a completion is cut off.
    temperature: Of the sampler, and so of the trainer's log-probabilities.
    stop: Ids or strings that end a completion, besides the tokenizer's end
      token and the chat template's.
    scale_rewards: Whose standard deviation divides an advantage: that of the
      'group' or the 'batch', or None.
    n_updates: The training steps on each batch.
    seed: For the order of the prompts, and for the samples.
  """

  model_fn: Callable[..., tl.Layer]
  tokenizer: Any
  records: Records
  reward: Reward | Sequence[Reward] = rewards.exact_match
  n_prompts: int = 8
  group_size: int = 8
  max_new_tokens: int = 64
  temperature: float = 1.0
  stop: Collection[int | str] = ()
  scale_rewards: str | None = 'group'
  n_updates: int = 1
  seed: int = 0

  def __post_init__(self) -> None:
    least = {'n_prompts': 1, 'group_size': 2, 'max_new_tokens': 1, 'seed': 0}
    for name, n in (least | {'n_updates': 1}).items():
      checks.as_count(name, getattr(self, name), n)
    if self.scale_rewards not in rewards.SCALINGS:
      raise ValueError(
        "scale_rewards is 'group', 'batch' or None, not "
        f'{self.scale_rewards!r}.'
      )
    self.tokenizer = tokenizers.load(self.tokenizer)
    self._questions = prompts.questions(self.tokenizer, self.records)
    self._columns = dict.fromkeys(k for x in self._questions for k in x.fields)
    self.rewards = [self.reward] if callable(self.reward) else self.reward
    self._n_rows = self.n_prompts * self.group_size
    self._sampler = Sampler(
      self.model_fn,
      self.tokenizer,
      self.max_new_tokens,
      self.temperature,
      self.stop,
    )
    self._length = self._row_length(self._questions)
    self.sample_batch = self._blank(self._length)
    self._n_served, self._batch = 0, self.sample_batch

  def _row_length(self, questions: Sequence[Question]) -> int:
    """One for all batches, so that a step compiles once."""
    length = max(len(each.ids) for each in questions) + self.max_new_tokens
    limits.require_batch(self._n_rows, length)
    self._sampler.require_room(length)
    return length

  def follow(self, loop: 'Loop') -> None:
    self._sampler.follow(loop)

  def __iter__(self) -> 'Rollouts':
    return self

  def __next__(self) -> Tree:
    index, update = divmod(self._n_served, self.n_updates)
    if update:
      is_fresh = np.zeros(self._n_rows, bool)
      self._batch = with_extras(self._batch, is_fresh=is_fresh)
    else:
      self._batch = self._roll_out(index)
    self._n_served += 1
    return self._batch

  def _roll_out(self, index: int) -> Tree:
    """The batch of that number, which depends only on it and the weights."""
    # An epoch has whole batches, so that none has a prompt twice.
    n = len(self._questions)
    epoch, place = divmod(index, max(n // self.n_prompts, 1))
    order = _order(self.seed, epoch, n)[place * self.n_prompts :]
    chosen = np.resize(order[: self.n_prompts], self.n_prompts)
    questions = [self._questions[i] for i in np.repeat(chosen, self.group_size)]
    seed = np.random.default_rng([self.seed, index, 1]).integers(2**32)
    samples = self._sampler([x.prompt for x in questions], int(seed))
    self.latest_text = questions[0].prompt + samples[0].text
    scores = self._score(questions, samples)
    batch = self._filled(self._length, questions, samples, scores)
    by_group = scores.astype(float).reshape(-1, self.group_size)
    batch[3]['advantages'][:] = rewards.advantages(
      by_group, self.scale_rewards
    ).ravel()
    return batch

  def _score(
    self, questions: Sequence[Question], samples: Sequence[Sample]
  ) -> np.ndarray:
    columns: dict[str, Any] = {
      name: [each.fields.get(name) for each in questions]
      for name in self._columns
    }
    asked = columns.pop('prompt')
    completions = [
      x.text if isinstance(prompt, str) else chats.as_reply(x.text)
      for prompt, x in zip(asked, samples, strict=True)
    ]
    columns |= {
      'prompts': asked,
      'completions': completions,
      'texts': [x.text for x in samples],
      'completion_ids': [x.ids for x in samples],
      'finished': [x.finished for x in samples],
    }
    scores = np.zeros(len(samples), np.float32)
    with hosts.together():  # On one host, as a judge need not repeat itself.
      if hosts.is_chief():
        scores[:] = rewards.total(self.rewards, columns)
    return hosts.from_chief(scores)

  def _blank(self, length: int) -> Tree:
    n, shape = self._n_rows, (self._n_rows, length)
    ids = np.zeros(shape, np.int32)
    extras = {
      'sampled_log_probs': np.zeros(shape, np.float32),
      'rewards': np.zeros(n, np.float32),
      'advantages': np.zeros(n, np.float32),
      'finished': np.zeros(n, bool),
      'is_fresh': np.ones(n, bool),
      'temperature': np.full(n, self.temperature, np.float32),
      'max_new_tokens': np.full(n, self.max_new_tokens, np.int32),
    }
    return ids, ids, np.zeros(shape, np.float32), extras

  def _filled(
    self,
    length: int,
    questions: Sequence[Question],
    samples: Sequence[Sample],
    scores: np.ndarray,
  ) -> Tree:
    batch = ids, _, weights, extras = self._blank(length)
    for row, score in enumerate(scores):
      prompt, sample = questions[row].ids, samples[row]
      new = row, slice(len(prompt), len(prompt) + len(sample.ids))
      ids[row, : len(prompt)], ids[new], weights[new] = prompt, sample.ids, 1
      extras['sampled_log_probs'][new] = sample.log_probs
      extras['rewards'][row], extras['finished'][row] = score, sample.finished
    return batch

  def get_state(self) -> dict[str, Any]:
    """Where the stream stands, as JSON, with any batch that will repeat."""
    state: dict[str, Any] = {'served': self._n_served}
    if self._n_served % self.n_updates:  # Its weights are gone.
      state['batch'] = [x.tolist() for x in jax.tree.leaves(self._batch)]
    return state

  def set_state(self, state: Mapping[str, Any]) -> None:
    """Goes on from where `get_state` was called."""
    self._n_served = state['served']
    if 'batch' in state:
      like, layout = jax.tree.flatten(self.sample_batch)
      pairs = zip(state['batch'], like, strict=True)
      self._batch = jax.tree.unflatten(
        layout, [np.array(x, y.dtype) for x, y in pairs]
      )

  def held_out(self, records: Records) -> OnPolicy:
    """An EvalTask's data for `MeanReward`: each record's greedy completion."""
    return _HeldOut(self, prompts.questions(self.tokenizer, records))


class _HeldOut(OnPolicy):
  def __init__(self, rollouts: Rollouts, questions: Sequence[Question]) -> None:
    self._rollouts, self._questions = rollouts, questions
    self._length = rollouts._row_length(questions)
    self.sample_batch = rollouts._blank(self._length)

  def follow(self, loop: 'Loop') -> None:
    self._rollouts.follow(loop)

  def __iter__(self) -> Iterator[Tree]:
    own = self._rollouts
    for start in range(0, len(self._questions), own._n_rows):
      questions = self._questions[start : start + own._n_rows]
      samples = own._sampler([x.prompt for x in questions], seed=None)
      scores = own._score(questions, samples)
      yield own._filled(self._length, questions, samples, scores)


@functools.lru_cache(1)
def _order(seed: int, epoch: int, n: int) -> np.ndarray:
  return np.random.default_rng([seed, epoch]).permutation(n)


class RolloutInputs(data.TokenInputs):
  """`Inputs` whose streams are `Rollouts`, once `train` has given the model."""

  def __init__(self, records: Records, held_out: Records) -> None:
    super().__init__(
      lambda _: self.rollouts, lambda _: self.rollouts.held_out(held_out)
    )
    self._records = records
    self._rollouts: Rollouts | None = None

  @property
  def rollouts(self) -> Rollouts:
    """The training stream."""
    if self._rollouts is None:
      raise ValueError(
        'rollout_inputs has batches only in a run, so it cannot be planned.'
      )
    return self._rollouts

  def connect(
    self, model_fn: Callable[..., tl.Layer], end_tokens: Sequence[int]
  ) -> None:
    """Makes the streams, with gin's settings for `Rollouts`."""
    self._rollouts = Rollouts(model_fn, self.tokenizer, self._records)
    self.rollouts._sampler.stop |= set(end_tokens)


@configurable
def rollout_inputs(
  data: data_source.Names = (),
  split: str = 'train[:95%]',
  eval_split: str = 'train[95%:]',
  tokenizer: tokenizers.Source = 'byte',
  template: str | os.PathLike[str] | None = None,
  max_prompt_tokens: int = 256,
) -> RolloutInputs:
  """Reads prompts into memory, and returns `Inputs` for `GRPO`.

  Gin's bindings of `Rollouts` say how they are sampled and rewarded.

  Args:
    data: A name or names, as `Source` takes them. Each record has a 'prompt'.
    split: The split to train on.
    eval_split: The split to evaluate on. It must share no record with `split`.
    tokenizer: With `--init-from`, it is the model's.
    template: A Jinja file, in place of the tokenizer's chat template.
    max_prompt_tokens: Longer prompts are left out and counted in the log. If
      that is over half of a split, it is refused.
  """
  loaded = chats.tokenizer_with(tokenizer, template)
  training, held_out = chats.read_splits(
    data,
    (split, eval_split),
    lambda record: [prompts.question(loaded, record)],
    max_prompt_tokens,
    ('rollout_inputs', 'max_prompt_tokens', 'prompt'),
  )
  questions = [[x for [x] in part] for part in (training, held_out)]
  inputs = RolloutInputs(*questions)
  inputs.tokenizer, inputs.end_token = loaded, chats.end_of_turn(loaded)
  inputs.identity = {'prompts': prompts.digest(questions[0] + questions[1])}
  return inputs
