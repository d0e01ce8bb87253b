"""What a loaded model does: logits, scores, generation and chat."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Union

import numpy as np
from jax import Array

from jaxlm import (
  config,
)
from jaxlm.data.corpora.preparing import token_id
from jaxlm.decoding import (
  Beam,
  Completion,
  PrefixCache,
  Sampling,
  checks,
  session,
)
from jaxlm.decoding.checks import Prompt
from jaxlm.inference.loaded_model import LoadedModel
from jaxlm.tokenizers.conversations import (
  ChatPrompt,
  Conversation,
  Message,
  Tools,
)

Stop = Collection[int | str] | int | str | None
Draft = Union['LanguageModel', Literal['lookup'], None]
_DRAFT_LENGTH = 7


class Attribution(NamedTuple):
  code: Any
  perplexity: float  # Of the text after the code.
  probability: float  # Of the code, given the text and a uniform prior.


class LanguageModel(LoadedModel):
  """Any model that maps ids to logits, ready to use.

  For a two-input model, a prompt is the source. Any number of threads may use
  it at once. It keeps the gin bindings that were in force when it was made, and
  of its attributes only `end_tokens` can be set.

  Args:
    model_fn: Builds the layers, given `mode`.
    weights: A layer that has them, or anything that `init_from_file` reads.
    tokenizer: Anything that `tokenizers.load` takes. Without one, use ids.
    dtype: Of matrix products: 'float32', 'tensorfloat32', 'bfloat16' or 'auto'.
      With bfloat16, the matrices are also held in it.
    mesh: Sizes such as 'data=2,model=4'; by default, one device.
    end_tokens: The ids that end a text; by default the tokenizer's, if any.
    control_codes: Ids that open a text, besides the tokenizer's.
    quantize: 'int8' holds the large matrices in 8 bits.
    max_len: How many positions it reads. By default, as many as it was trained
      on, or else all that its layers can.
    trained_length: The tokens in the longest row of training. Weights that a
      Loop trained give their own.
    hf_config: An imported model's config files by name, for `export` to repeat.
  """

  def logits(self, tokens: Any, source: Any = None) -> Array:
    """[batch, length] ids -> logits, in which row t predicts token t + 1."""
    tokens = session.as_ids(tokens, 'tokens')
    if tokens.ndim != 2 or not tokens.size:
      raise ValueError(f'Expected [batch, length] ids, not {tokens.shape}.')
    self._lengths.require_prompt(tokens.shape[1], 'Shorten it.')
    checks.require_known(tokens, self._n_outputs)
    sources = self._sources(source, len(tokens))
    with config.using(self._config):
      return self._scorer.logits(tokens, sources)

  def score(
    self, texts: Sequence[Prompt], source: Sequence[Prompt] | None = None
  ) -> list[np.ndarray]:
    """The log-probability of each token of each text or list of ids.

    Without a start token, the first has none. Past max_len, a token gets the
    context that `generate` would give it.
    """
    rows = [checks.encode(t, self.tokenizer) for t in checks.listed(texts)]
    for row in rows:
      checks.require_known(row, self._n_outputs)
    sources = self._sources(source, len(rows))
    with config.using(self._config):
      return self._scorer.log_probs(rows, sources)

  def attribute(
    self, text: Prompt, codes: Sequence[int | str] | None = None
  ) -> list[Attribution]:
    """Ranks control codes, by default the model's, by their fit to a text."""
    ids = checks.encode(text, self.tokenizer)
    codes = self.control_codes if codes is None else checks.listed(codes)
    if self.tokenizer is not None:
      if isinstance(text, str):  # The code takes the place of any <s>.
        ids = ids[len(self.tokenizer.encode('')) :]
      codes = [token_id(self.tokenizer, code) for code in codes]
    if not len(ids) or not codes:
      raise ValueError(
        'Attribution needs a text, and a model or a call with control codes.'
      )
    scores = self.score([np.append(code, ids) for code in codes])
    totals = np.array([row[-len(ids) :].sum(dtype=float) for row in scores])
    shares = np.exp(totals - np.logaddexp.reduce(totals))
    return [
      Attribution(
        self.tokenizer.decode([int(codes[i])]) if self.tokenizer else codes[i],
        float(np.exp(-totals[i] / len(ids))),
        float(shares[i]),
      )
      for i in np.argsort(-totals, kind='stable')
    ]

  def generate(
    self,
    prompts: Sequence[Prompt],
    max_new_tokens: int | Sequence[int] = 100,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    stop: Stop = None,
    ban: Collection[int] = (),
    draft: Draft = None,
    *,
    seed: int = 0,
    logprobs: int | None = None,
    draft_length: int = _DRAFT_LENGTH,
    batch_size: int | None = None,
    truncate: bool = False,
    on_result: Callable[[int, Any], object] = lambda index, result: None,
  ) -> list[Any]:
    """Continues each string with a string, and each list of ids with ids.

    Args:
      prompts: Of any lengths that fit. A result does not depend on the others,
        except that repeats of one prompt get different samples.
      max_new_tokens: The most that a row gets, or a list with each row's. It
        may exceed max_len.
      temperature: 0 is greedy.
      top_k: Samples from this many of the likeliest tokens; 0 for all.
      top_p: Samples from the fewest tokens that have this probability.
      repetition_penalty: Above 1, makes the row's earlier tokens less likely.
      stop: Ids or strings that end a row, besides the model's end tokens. They
        are left out of the result. With `()`, not even the end tokens do.
      ban: Ids that are never sampled.
      draft: Guesses tokens, so that one pass may give several: a cheaper model,
        or 'lookup' for repeats in the text so far. It changes a result only
        as rounding may.
      seed: The same one gives the same samples.
      logprobs: If given, each result is a Completion, which lists its tokens
        with their log-probabilities and this many of the likeliest ids.
      draft_length: How many tokens are guessed at a time, up to 128.
      batch_size: How many rows run at once; by default 32 for each device that
        the batch is split over. A row that ends hands its place to the next.
      truncate: Whether a prompt that does not fit loses its beginning, or a
        source its end. Otherwise it is refused.
      on_result: Gets each prompt's index and result, in order, when it is done.
    """
    prompts = checks.listed(prompts)
    wanted = checks.limits(max_new_tokens, len(prompts))
    found = [Completion('' if isinstance(p, str) else [], []) for p in prompts]
    results: list[Any] = []

    def report() -> None:
      while (i := len(results)) < len(prompts) and not wanted[i]:
        results.append(found[i].output if logprobs is None else found[i])
        on_result(i, results[i])

    for row, new in self._pieces(
      prompts,
      tuple(wanted),
      Sampling(repetition_penalty, temperature, top_k, top_p),
      self._stops(stop, prompts),
      ban,
      seed,
      n_top=logprobs,
      batch_size=batch_size,
      draft=self._guesser(draft),
      draft_length=draft_length,
      truncate=truncate,
    ):
      found[row.index] = Completion(*map(operator.iadd, found[row.index], new))
      wanted[row.index] = row.wanted
      report()
    report()
    return results

  def stream(
    self,
    prompt: Prompt,
    max_new_tokens: int | None = 100,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    stop: Stop = None,
    ban: Collection[int] = (),
    draft: Draft = None,
    *,
    seed: int = 0,
    logprobs: int | None = None,
    draft_length: int = _DRAFT_LENGTH,
    truncate: bool = False,
    prefix_cache: PrefixCache | None = None,
  ) -> Iterator[Any]:
    """Yields what `generate` would give for one prompt, a piece at a time.

    No piece splits a character. With `max_new_tokens=None` there is no end.
    A `decoding.PrefixCache` spares it the part that an earlier prompt had too.
    """
    settings = Sampling(repetition_penalty, temperature, top_k, top_p)
    for _, new in self._pieces(
      [prompt],
      checks.limits(max_new_tokens, 1),
      settings,
      self._stops(stop, [prompt]),
      ban,
      seed,
      prefix_cache=prefix_cache,
      latency=0.03,
      n_top=logprobs,
      draft=self._guesser(draft),
      draft_length=draft_length,
      truncate=truncate,
    ):
      if any(new):
        yield new.output if logprobs is None else new

  def chat(
    self,
    conversations: Sequence[Sequence[Message]],
    tools: Tools = None,
    template_arguments: Mapping[str, Any] | None = None,
    **options: Any,
  ) -> list[Any]:
    """The assistant's next reply in each conversation, as text.

    Args:
      conversations: Lists of messages, as in {'role': 'user', 'content': ''}.
      tools: JSON schemas of functions that the model may call.
      template_arguments: Further variables for the model's chat template, such
        as {'enable_thinking': False}.
      **options: Those of `generate`.
    """
    conversations, prompts = checks.listed(conversations), []
    for i, messages in enumerate(conversations):
      with checks.blaming(i, len(conversations)):
        prompts.append(self.chat_prompt(messages, tools, template_arguments))
    return self.generate(prompts, **options)

  def chat_prompt(
    self,
    messages: Sequence[Message],
    tools: Tools = None,
    template_arguments: Mapping[str, Any] | None = None,
  ) -> ChatPrompt:
    """The string with which `generate` or `stream` gives the next reply."""
    tokenizer = checks.required(self.tokenizer)
    return ChatPrompt.of(
      Conversation(tokenizer, messages, True, tools, template_arguments)
    )

  def chat_tokens(
    self,
    messages: Sequence[Message],
    add_generation_prompt: bool = False,
    tools: Tools = None,
    template_arguments: Mapping[str, Any] | None = None,
  ) -> tuple[np.ndarray, np.ndarray]:
    """A conversation's ids, and whether each is the assistant's: [n_tokens]."""
    tokenizer = checks.required(self.tokenizer)
    conversation = Conversation(
      tokenizer, messages, add_generation_prompt, tools, template_arguments
    )
    return conversation.encode(conversation.replies())

  def beam_search(
    self,
    prompts: Sequence[Prompt],
    n_beams: int = 4,
    max_new_tokens: int = 100,
    length_penalty: float = 1.0,
    stop: Collection[int] | int | None = None,
    ban: Collection[int] = (),
    *,
    truncate: bool = False,
  ) -> list[list[Beam]]:
    """For each prompt, its best (continuation, log-probability) pairs.

    They rank by log-probability over length ** `length_penalty`, best first.
    Both count the end token, which the continuation leaves out. The other
    arguments are those of `generate`, except that `stop` takes only ids, and
    that `truncate` also makes room for the new tokens, up to half of max_len.
    """
    prompts = checks.listed(prompts)
    with config.using(self._config):
      return self.generator.beam_search(
        prompts,
        n_beams,
        max_new_tokens,
        length_penalty,
        self._stops(stop, prompts),
        ban,
        truncate,
      )

  def encode_prompts(
    self, prompts: Sequence[Prompt], truncate: bool = False
  ) -> list[np.ndarray]:
    """The ids that `generate` starts from. It refuses what `generate` would."""
    return self.generator.encode(checks.listed(prompts), truncate)

  def _pieces(self, *arguments: Any, **options: Any) -> Iterator[Any]:
    pieces = self.generator(*arguments, **options)
    return config.iterating(self._config, pieces)

  def _guesser(self, draft: Draft) -> Any:
    if isinstance(draft, LanguageModel):
      if draft._mesh != self._mesh:
        raise ValueError("Load the draft with the model's own mesh.")
      return draft.generator
    if draft not in (None, 'lookup'):
      raise ValueError(
        f"draft is 'lookup' or a model from jaxlm.load, not {draft!r}."
      )
    return draft

  def _stops(
    self, stop: Stop, prompts: Sequence[Prompt] = ()
  ) -> Collection[int | str]:
    chats = (prompt for prompt in prompts if isinstance(prompt, ChatPrompt))
    ends = [*self.end_tokens, *{end for chat in chats for end in chat.stops}]
    if stop is None:
      return ends
    own = [stop] if isinstance(stop, int | np.integer | str) else list(stop)
    return own and [*own, *ends]

  def _sources(self, source: Any, n_rows: int) -> list[np.ndarray]:
    rows = [] if source is None else checks.listed(source)
    if len(rows) != n_rows * self.takes_source:
      raise ValueError(
        'A two-input model takes `source=` with a row for each target, and '
        'other models take none.'
      )
    sources = [checks.encode(row, self.tokenizer, True) for row in rows]
    self._lengths.require_source(
      max(map(len, sources), default=0), 'Shorten it.'
    )
    return sources
