"""Code that runs around training steps."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import jax

from jaxlm import decoding
from jaxlm import layers as tl
from jaxlm.core import binding
from jaxlm.decoding.lengths import Lengths
from jaxlm.shapes import one_token
from jaxlm.tokenizers import Tokenizer

if TYPE_CHECKING:
  from jaxlm.training.loop import Loop


class TrainingStepCallback:
  """The base class for code that a `Loop` runs before and after training steps.

  Pass a subclass, not an instance, in the Loop's `callbacks`. The Loop builds
  it with itself as the argument.
  """

  def __init__(self, loop: 'Loop') -> None:
    self._loop = loop

  def call_at(self, step: int) -> bool:
    """Whether to call `on_step_begin` and `on_step_end` at this step."""
    return True

  def on_step_begin(self, step: int) -> None:
    """Runs before a training step. Steps count from 1."""

  def on_step_end(self, step: int) -> None:
    """Runs after a training step, before its evaluation and checkpoint."""

  def close(self) -> None:
    """Runs when `Loop.run` ends, for whatever reason."""


class Samples(TrainingStepCallback):
  """Logs a continuation of `prompt` every `period` steps."""

  def __init__(
    self,
    loop: 'Loop',
    model_fn: Callable[..., tl.Layer],
    tokenizer: Tokenizer,
    prompt: str,
    period: int,
    n_tokens: int = 64,
    leads: Collection[int] = (),
  ) -> None:
    super().__init__(loop)
    self._model = model_fn(mode='predict')
    self._generator = decoding.Generator(
      self._model, tokenizer, control_ids=leads
    )
    self._prompt, self._period, self._n_tokens = prompt, period, n_tokens
    try:  # Fail now, and not at the first sample.
      [ids] = self._generator.encode([prompt], truncate=True)
      Lengths.of(self._model).require_prompt(len(ids), 'Shorten it.')
    except ValueError as error:
      raise ValueError(f'sample_prompt: {error}') from None

  def call_at(self, step: int) -> bool:
    return step % self._period == 0

  def on_step_end(self, step: int) -> None:
    binding.load(self._model, self._loop.model, input_signature=one_token())
    pieces = self._generator(
      [self._prompt], [self._n_tokens], decoding.Sampling(temperature=0.8)
    )
    self._loop.log_sample(self._prompt + ''.join(p.output for _, p in pieces))
    binding.unbind(self._model, self._loop.model)


class Histograms(TrainingStepCallback):
  """Logs each weight's distribution to TensorBoard, every `period` steps."""

  def __init__(self, loop: 'Loop', period: int) -> None:
    super().__init__(loop)
    self._period = period

  def call_at(self, step: int) -> bool:
    return step % self._period == 0

  def on_step_end(self, step: int) -> None:
    self._loop.log_histograms(tl.named(self._loop.model))


class Profile(TrainingStepCallback):
  """Traces the steps from `first` to `last`, for TensorBoard's profiler."""

  def __init__(self, loop: 'Loop', first: int, last: int) -> None:
    if not loop.output_dir or not 1 <= first <= last:
      raise ValueError(
        'A profile needs a run folder, and steps from 1 upwards.'
      )
    super().__init__(loop)
    self._steps, self._is_tracing = (first, last), False

  def call_at(self, step: int) -> bool:
    return step in self._steps

  def on_step_begin(self, step: int) -> None:
    if step == self._steps[0]:
      jax.profiler.start_trace(f'{self._loop.output_dir}/train')
      self._is_tracing = True

  def on_step_end(self, step: int) -> None:
    if step == self._steps[1]:
      self.close()

  def close(self) -> None:
    if self._is_tracing:
      self._is_tracing = False
      jax.profiler.stop_trace()
