"""Prompts as text or ids, turned into the engine's requests and its results."""

import collections
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from jaxlm import layers as tl
from jaxlm import sharding
from jaxlm.core import tree
from jaxlm.decoding import beams, checks, sampling, session
from jaxlm.decoding.checks import Prompt
from jaxlm.decoding.engine import Decoder, Engine, plan_budgets
from jaxlm.decoding.lengths import Lengths
from jaxlm.decoding.requests import Completion, Request
from jaxlm.decoding.sampling import Sampling
from jaxlm.layers.combinators import as_stack
from jaxlm.shapes import one_token
from jaxlm.tokenizers import ChatPrompt, Detokenizer, Tokenizer

# For each device that the batch is split over:
_ROWS = 32  # The default batch.
# In a batch of beam search, unless one prompt has more:
_BEAMS_AT_ONCE, _BEAM_PROMPT_TOKENS = 128, 2**14
# Later requests are not made until so many are done, or 32 batches of them.
_REQUESTS_AT_ONCE = 1024
MAX_GUESSES = 128  # Each has its logits.


class Generator:
  """Continues prompts with a model in predict mode.

  When a row's window is full, the model starts afresh from its newer half.
  A row that opens with one of `control_ids`, such as a control code, keeps
  that.

  Args:
    model: In predict mode, with its weights.
    tokenizer: Without one, prompts are ids.
    dtype: Of matrix products.
    control_ids: Ids that stay first in a row when its window slides.
    lengths: By default, all that the model's layers can read.
    end_tokens: The first stands for an empty prompt, if neither the model nor
      the tokenizer has a start token. By default, the tokenizer's.
    n_outputs: The size of the model's logits, which bounds `stop` and `ban`.
  """

  def __init__(
    self,
    model: tl.Layer,
    tokenizer: Tokenizer | None = None,
    dtype: Any = None,
    control_ids: Collection[int] = (),
    lengths: Lengths | None = None,
    end_tokens: Sequence[int] = (),
    n_outputs: int | None = None,
  ) -> None:
    checks.require_shift(model)
    self._model, self._tokenizer, self._dtype = model, tokenizer, dtype
    self._lengths = lengths or Lengths.of(model)
    self._window, self._control_ids = self._lengths.window, control_ids
    if n_outputs is None:
      outputs = model.output_signature(one_token(model.n_in))
      n_outputs = as_stack(outputs)[0].shape[-1]
    tables = tree.find(model, tl.Embedding)
    self._n_outputs = n_outputs
    self._n_ids = max([n_outputs, *(table.vocab_size for table in tables)])
    self._empty: list[int] | None = []  # What an empty prompt becomes.
    if not checks.has_start_token(model):
      own = tokenizer
      ids = (own.start_token, *end_tokens, own.end_token) if own else ()
      self._empty = next(([i] for i in ids if i is not None), None)

  def encode(
    self, prompts: Sequence[Prompt], truncate: bool = False
  ) -> list[np.ndarray]:
    """Each prompt's ids, or a PromptError for one that the model cannot read.

    With `truncate`, a long source loses its end. A long prompt stays whole,
    since its window will begin later.
    """
    known: dict[int, np.ndarray] = {}  # Repeats of an object share an array.
    for i, prompt in enumerate(prompts):
      if id(prompt) not in known:
        with checks.blaming(i, len(prompts)):
          known[id(prompt)] = self._encode(prompt, truncate)
    return [known[id(prompt)] for prompt in prompts]

  def _encode(self, prompt: Prompt, truncate: bool) -> np.ndarray:
    ids = checks.encode(prompt, self._tokenizer, self._model.n_in > 1)
    checks.require_known(ids, self._n_ids)
    remedy = 'Shorten it, or pass truncate=True (--truncate) to keep its {}.'
    if self._model.n_in > 1:
      ids = self._cut_source(ids) if truncate else ids
      self._lengths.require_source(len(ids), remedy.format('beginning'))
    elif not truncate:
      self._lengths.require_prompt(len(ids), remedy.format('end'))
    if not len(ids) and self._empty is None:
      raise ValueError('This model has no start token, so it needs a prompt.')
    return ids if len(ids) else np.array(self._empty, np.int32)

  def _cut_source(self, ids: np.ndarray) -> np.ndarray:
    """The beginning that fits, with the ids that close it, if it has those."""
    suffix = self._tokenizer.conventions.suffix if self._tokenizer else ()
    is_closed = tuple(ids[len(ids) - len(suffix) :]) == suffix
    end = len(ids) - len(suffix) * is_closed
    n_extra = max(len(ids) - self._lengths.source, 0)
    return np.r_[ids[: max(end - n_extra, 0)], ids[end:]]

  def requests(
    self,
    prompts: Sequence[Prompt],
    wanted: Sequence[int],
    settings: Sampling = Sampling(),
    stop: Collection[int | str] = (),
    ban: Collection[int] = (),
    seed: int = 0,
    encoded: Sequence[np.ndarray] | None = None,
  ) -> Iterator[Request]:
    """Checks the arguments, and yields a request for each prompt when asked.

    Args:
      prompts: Strings or lists of ids.
      wanted: The most new tokens for each, or one number for all.
      settings: For all of them, as are the next three.
      stop: Ids and strings that end a request.
      ban: Ids that are never sampled.
      seed: Gives each request a key, with its prompt.
      encoded: What `encode` gave for the prompts, if it has been called.
    """
    if seed < 0:
      raise ValueError('seed and logprobs cannot be negative.')
    seed, settings = checks.as_count('seed', seed), settings.checked()
    wanted = checks.limits(wanted, len(prompts))
    texts = [s for s in stop if isinstance(s, str)]
    if '' in texts:
      raise ValueError('A stop string cannot be empty.')
    ends = checks.id_set([s for s in stop if not isinstance(s, str)], 'stop')
    rules = settings, frozenset(ends), texts, self._banned(ban, ends)
    encoded = self.encode(prompts) if encoded is None else encoded
    repeats = checks.repeats(ids.tobytes() for ids in encoded)

    def make(i: int, prompt: Prompt, ids: np.ndarray) -> Request:
      hashes = sampling.prompt_hashes(ids[None])
      [key] = sampling.row_keys(seed % 2**32, hashes, [next(repeats)])
      row: list[int] = ids.tolist()
      tokens, source = ([], row) if self._model.n_in > 1 else (row, [])
      request = Request(tokens, wanted[i], key, *rules, source, index=i)
      request.start = max(len(tokens) - self._window + 1, 0)
      request.as_text = isinstance(prompt, str)
      if self._tokenizer and not set(row[:1]) & set(self._control_ids):
        self._tokenizer.check_prompt(row)
      if request.as_text or texts:
        tokenizer = checks.required(self._tokenizer)
        # A reply is a text of its own, so it does not begin with a space.
        before = () if isinstance(prompt, ChatPrompt) else tokens
        request.detokenizer = Detokenizer(tokenizer, before)
      return request

    return map(make, itertools.count(), prompts, encoded)

  def engine(
    self,
    batch_size: int | None = None,
    latency: float = 0.5,
    n_top: int | None = None,
    draft: "Generator | Literal['lookup'] | None" = None,
    draft_length: int = 0,
    prefix_cache: session.PrefixCache | None = None,
  ) -> Engine:
    """An idle Engine for this model, which takes what `requests` makes."""
    if (n_top or 0) < 0:
      raise ValueError('seed and logprobs cannot be negative.')
    n_top = n_top if n_top is None else checks.as_count('logprobs', n_top)
    if draft is not None:
      self._require_can_guess(self if draft == 'lookup' else draft)
      draft_length = checks.as_count(
        'draft_length', draft_length, 1, MAX_GUESSES
      )
    return Engine(
      Decoder(self._model, self._dtype),
      self._batch_size(batch_size),
      self._window,
      self._control_ids,
      latency,
      n_top,
      Decoder(draft._model, draft._dtype)
      if isinstance(draft, Generator)
      else draft,
      draft_length,
      prefix_cache,
    )

  def __call__(
    self,
    prompts: Sequence[Prompt],
    wanted: Sequence[int],
    settings: Sampling = Sampling(),
    stop: Collection[int | str] = (),
    ban: Collection[int] = (),
    seed: int = 0,
    truncate: bool = False,
    batch_size: int | None = None,
    **options: Any,
  ) -> Iterator[tuple[Request, Completion]]:
    """Yields a prompt's request and more of its continuation, as text or ids.

    The arguments are those of `requests`, `encode` and `engine`.
    """
    encoded = self.encode(prompts, truncate)
    requests = self.requests(
      prompts, wanted, settings, stop, ban, seed, encoded
    )
    size = max(min(self._batch_size(batch_size), len(prompts)), 1)
    engine = self.engine(size, **options)
    if (draft := options.get('draft')) is not None:
      self._require_draft_fits(
        self if draft == 'lookup' else draft, encoded, wanted
      )
    n_at_once = max(32 * size, _REQUESTS_AT_ONCE)
    while some := list(itertools.islice(requests, n_at_once)):
      for request in some:
        engine.submit(request)
      while not engine.is_idle:
        yield from engine.step()

  def beam_search(
    self,
    prompts: Sequence[Prompt],
    n_beams: int,
    max_new_tokens: int,
    length_penalty: float,
    stop: Collection[Any],
    ban: Collection[int],
    truncate: bool = False,
  ) -> list[list[beams.Beam]]:
    """Each prompt's beams, as text or ids and without end tokens."""
    if any(isinstance(each, str) for each in stop):
      raise ValueError('Beam search stops at ids, and not at strings.')
    n_beams, n_tokens = beams.checked(n_beams, max_new_tokens, length_penalty)
    encoded, wanted = self.encode(prompts, truncate), [n_tokens] * len(prompts)
    rows = list(
      self.requests(prompts, wanted, stop=stop, ban=ban, encoded=encoded)
    )
    # The window does not slide, so the cut leaves room for the new tokens.
    kept = max(self._window - n_tokens, self._window // 2)
    pads = tree.unwrap(self._model).masks_source_padding
    by_width = collections.defaultdict(list)
    for row in rows:
      row.start = max(len(row.tokens) - kept, 0) if truncate else 0
      by_width[None if pads else len(row.source)].append(row)
    longest = max(map(len, encoded), default=0) + 1
    size = min(_BEAMS_AT_ONCE // n_beams, _BEAM_PROMPT_TOKENS // longest)
    size = self._batch_size(max(size, 1) * self._n_shards)
    results: dict[Request, list[beams.Beam]] = {}
    for alike in by_width.values():
      for first in range(0, len(alike), size):
        batch = alike[first : first + size]
        found = self._search(batch, n_beams, n_tokens, length_penalty)
        results |= dict(zip(batch, found, strict=True))
    return [
      [beams.Beam(self._output(row, ids), p) for ids, p in results[row]]
      for row in rows
    ]

  def _search(
    self,
    rows: list[Request],
    n_beams: int,
    n_tokens: int,
    length_penalty: float,
  ) -> list[list[beams.Beam]]:
    length = plan_budgets(rows, self._window, checks.NO_LIMIT)
    started = session.Session(
      self._model,
      [row.prompt(self._window, self._control_ids) for row in rows],
      session.pad_sources(self._model, [row.source for row in rows]),
      self._dtype,
      length,
    )
    return beams.search(
      started,
      n_beams,
      n_tokens,
      np.array([row.budget for row in rows]),
      self._lengths.max_len,
      rows[0].stop_ids,
      rows[0].ban,
      length_penalty,
    )

  def _output(self, row: Request, ids: list[int]) -> str | list[int]:
    ids = [i for i in ids if i not in row.stop_ids]
    if not row.as_text:
      return ids
    detokenizer = Detokenizer(checks.required(self._tokenizer), row.tokens)
    return detokenizer.push(ids, True)

  def _banned(
    self, ban: Collection[int], stop: Collection[int]
  ) -> frozenset[int]:
    """`ban`, and the outputs that the tokenizer has no token for."""
    ban, size = checks.id_set(ban, 'ban'), self._n_outputs
    if any(i >= size for i in (*ban, *stop)):
      raise ValueError(f'stop and ban take ids below {size}.')
    banned = frozenset([*ban, *checks.unknown_ids(self._tokenizer, size, stop)])
    if len(banned) == size:
      raise ValueError('Every id is banned.')
    return banned

  @functools.cached_property
  def _n_shards(self) -> int:
    mesh = sharding.mesh_of(self._model.weights)
    return 1 if mesh is None else sharding.n_batch_shards(mesh)

  def _batch_size(self, given: int | None) -> int:
    size = _ROWS * self._n_shards if given is None else given
    size = checks.as_count('batch_size', size, 1)
    return 1 if tree.state_advances(self._model) else size

  def _require_can_guess(self, draft: 'Generator') -> None:
    if any(tree.state_advances(x._model) for x in (self, draft)):
      raise ValueError(
        "A wrong guess cannot be taken back from a layer's own `state`. Keep "
        'it in `cache`, or decode without a draft.'
      )
    if draft._model.n_in != self._model.n_in:
      raise ValueError('A draft takes a source if and only if the model does.')

  def _require_draft_fits(
    self,
    draft: 'Generator',
    prompts: Sequence[np.ndarray],
    wanted: Sequence[int],
  ) -> None:
    own = [len(ids) * (self._model.n_in == 1) for ids in prompts]
    longest = max(map(sum, zip(own, wanted, strict=True)), default=0)
    # At positions that it never trained on, a draft only guesses worse.
    lengths = Lengths.of(draft._model)
    if self._model.n_in > 1:
      remedy = 'Take a draft with a longer max_len.'
      lengths.require_source(max(map(len, prompts), default=0), remedy)
    if lengths.window < (needed := min(longest, self._window)):
      raise ValueError(
        f'The draft reads {lengths.window} tokens, and this request needs '
        f'{needed}. Ask for fewer, or take a draft with a longer max_len.'
      )
