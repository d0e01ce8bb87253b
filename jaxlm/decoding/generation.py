"""Any number of prompts, continued to any length by sliding the window."""

import collections
import functools
import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from jaxlm import layers as tl
from jaxlm import sharding
from jaxlm.core import tree
from jaxlm.decoding import beams, checks, sampling, session
from jaxlm.decoding.batches import Batch
from jaxlm.decoding.checks import Prompt
from jaxlm.decoding.lengths import Lengths
from jaxlm.decoding.rows import Row, window_at
from jaxlm.decoding.sampling import Sampling
from jaxlm.decoding.slots import Pieces, Prefilled, Slots
from jaxlm.shapes import power_of_two
from jaxlm.tokenizers import Detokenizer, Tokenizer

_AHEAD = 1024  # The most new tokens that a cache is made for at first.
# For each device that the batch is split over:
_ROWS = 32  # The default batch.
_READ_AT_ONCE = 1024  # Tokens in a prefill, unless one prompt has more.
_BATCHES_AT_ONCE = 32  # These are finished first, so that results keep coming.
# In a batch of beam search, unless one prompt has more:
_BEAMS_AT_ONCE, _BEAM_PROMPT_TOKENS = 128, 2**14
_ROWS_AT_ONCE = 1024  # At least; later rows are not made until these are done.
MAX_GUESSES = 128  # Each has its logits.


class Generator:
  """Continues prompts with a model in predict mode.

  When a row's window is full, the model starts afresh from its newer half.
  A row that opens with one of `leads`, such as a control code, keeps that.

  Args:
    model: In predict mode, with its weights.
    tokenizer: Without one, prompts are ids.
    dtype: Of matrix products.
    leads: Ids that stay first in a row when its window slides.
    lengths: By default, all that the model's layers can read.
    end_tokens: The first stands for an empty prompt, if neither the model nor
      the tokenizer has a start token. By default, the tokenizer's.
    n_ids: If given, an id from this one up is refused before anything runs.
  """

  def __init__(
    self,
    model: tl.Layer,
    tokenizer: Tokenizer | None = None,
    dtype: Any = None,
    leads: Collection[int] = (),
    lengths: Lengths | None = None,
    end_tokens: Sequence[int] = (),
    n_ids: int = 2**31,
  ) -> None:
    checks.require_shift(model)
    self._model, self._tokenizer, self._dtype = model, tokenizer, dtype
    self._lengths, self._n_ids = lengths or Lengths.of(model), n_ids
    self._window, self._leads = self._lengths.window, leads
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
    ids = checks.encode(prompt, self._tokenizer)
    checks.require_known(ids, self._n_ids)
    remedy = 'Shorten it, or pass truncate=True (--truncate) to keep its {}.'
    if self._model.n_in > 1:
      ids = ids[: self._lengths.source] if truncate else ids
      self._lengths.require_source(len(ids), remedy.format('beginning'))
    elif not truncate:
      self._lengths.require_prompt(len(ids), remedy.format('end'))
    if not len(ids) and self._empty is None:
      raise ValueError('This model has no start token, so it needs a prompt.')
    return ids if len(ids) else np.array(self._empty, np.int32)

  def __call__(
    self,
    prompts: Sequence[Prompt],
    wanted: Sequence[int],
    settings: Sampling = Sampling(),
    stop: Collection[int | str] = (),
    ban: Collection[int] = (),
    seed: int = 0,
    latency: float = 0.5,
    n_top: int | None = None,
    batch_size: int | None = None,
    draft: "Generator | Literal['lookup'] | None" = None,
    n_guesses: int = 0,
    truncate: bool = False,
  ) -> Pieces:
    """Yields a prompt's row and more of its continuation, as text or ids.

    `wanted` is from `checks.limits`. Tokens are listed only with an `n_top`.
    """
    if min(seed, n_top or 0) < 0:
      raise ValueError('seed and logprobs cannot be negative.')
    seed = checks.as_count('seed', seed)
    n_top = n_top if n_top is None else checks.as_count('logprobs', n_top)
    settings = settings.checked()
    stop_texts = [s for s in stop if isinstance(s, str)]
    stop_ids = checks.id_set(
      [s for s in stop if not isinstance(s, str)], 'stop'
    )
    if '' in stop_texts:
      raise ValueError('A stop string cannot be empty.')
    if stop_texts:  # Only the host sees those, and till then a slot is wasted.
      latency = min(latency, 0.03)
    encoded = self.encode(prompts, truncate)
    size = min(self._batch_size(batch_size), len(prompts))
    readers = [self, draft] if isinstance(draft, Generator) else [self]
    if draft is None:
      n_guesses = 0
    else:
      n_guesses = checks.as_count('draft_length', n_guesses, 1, MAX_GUESSES)
      self._check_draft(readers[-1], encoded, wanted)

    def start(first: session.Session) -> Batch:
      banned = self._banned(ban, stop_ids, first.vocab_size)
      return Batch(first, settings, stop_ids, banned, latency, n_top)

    rows = self._rows(prompts, encoded, wanted, seed, bool(stop_texts))
    n_rows = _BATCHES_AT_ONCE * size
    while some := list(itertools.islice(rows, max(n_rows, _ROWS_AT_ONCE))):
      for part in self._parts(some, n_rows):
        # A row that has filled its window or cache goes on in the next round.
        while part := [row for row in part if row.wanted]:
          n_slots = min(size, power_of_two(len(part)))
          slots = Slots(n_slots, start, stop_ids, stop_texts, n_guesses)
          yield from slots.decode(self._prefill(part, n_slots, readers))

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
    ends = checks.id_set(stop, 'stop')
    n_beams, n_tokens = beams.checked(n_beams, max_new_tokens, length_penalty)
    encoded, wanted = self.encode(prompts, truncate), [n_tokens] * len(prompts)
    rows = list(self._rows(prompts, encoded, wanted, 0, False))
    # The window does not slide, so the cut leaves room for the new tokens.
    kept = max(self._window - n_tokens, self._window // 2)
    for row in rows:
      row.start = max(len(row.tokens) - kept, 0) if truncate else 0
    longest = max(map(len, encoded), default=0) + 1
    size = min(_BEAMS_AT_ONCE // n_beams, _BEAM_PROMPT_TOKENS // longest)
    size = self._batch_size(max(size, 1) * self._n_shards)
    results: dict[Row, list[beams.Beam]] = {}
    for alike in self._parts(rows, len(rows)):
      for first in range(0, len(alike), size):
        batch = alike[first : first + size]
        end = self._make_room(batch, checks.NO_LIMIT)
        started = self._read(self._windows(batch), batch, end)
        banned = self._banned(ban, ends, started.vocab_size)
        room = np.array([row.room for row in batch])
        found = beams.search(
          started,
          n_beams,
          n_tokens,
          room,
          self._lengths.max_len,
          ends,
          banned,
          length_penalty,
        )
        results |= dict(zip(batch, found, strict=True))
    return [
      [
        beams.Beam(self._output(row, [i for i in ids if i not in ends]), p)
        for ids, p in results[row]
      ]
      for row in rows
    ]

  def _output(self, row: Row, ids: list[int]) -> str | list[int]:
    if not row.as_text:
      return ids
    return Detokenizer(checks.required(self._tokenizer), row.tokens).push(
      ids, True
    )

  def _banned(
    self, ban: Collection[int], stop: Collection[int], vocab_size: int
  ) -> list[int]:
    ban = checks.id_set(ban, 'ban')
    if any(i >= vocab_size for i in (*ban, *stop)):
      raise ValueError(f'stop and ban take ids below {vocab_size}.')
    return [*ban, *checks.unknown_ids(self._tokenizer, vocab_size, stop)]

  def _rows(
    self,
    prompts: Sequence[Prompt],
    encoded: Sequence[np.ndarray],
    wanted: Sequence[int],
    seed: int,
    stops_on_text: bool,
  ) -> Iterator[Row]:
    repeats = checks.repeats(ids.tobytes() for ids in encoded)
    for i, (prompt, ids) in enumerate(zip(prompts, encoded, strict=True)):
      hashes = sampling.prompt_hashes(ids[None])
      [key] = sampling.row_keys(seed % 2**32, hashes, [next(repeats)])
      row: list[int] = ids.tolist()
      tokens, source = ([], row) if self._model.n_in > 1 else (row, [])
      as_text, detokenizer = isinstance(prompt, str), None
      if self._tokenizer is not None and not set(row[:1]) & set(self._leads):
        self._tokenizer.check_prompt(row)
      if as_text or stops_on_text:
        detokenizer = Detokenizer(checks.required(self._tokenizer), tokens)
      start = max(len(tokens) - self._window + 1, 0)
      yield Row(i, tokens, source, key, wanted[i], detokenizer, as_text, start)

  @functools.cached_property
  def _n_shards(self) -> int:
    mesh = sharding.mesh_of(self._model.weights)
    return 1 if mesh is None else sharding.n_batch_shards(mesh)

  def _batch_size(self, given: int | None) -> int:
    size = _ROWS * self._n_shards if given is None else given
    size = checks.as_count('batch_size', size, 1)
    return size if session.takes_padding(self._model) else 1

  def _check_draft(
    self,
    draft: 'Generator',
    prompts: Sequence[np.ndarray],
    wanted: Sequence[int],
  ) -> None:
    if not all(session.takes_padding(x._model) for x in (self, draft)):
      raise ValueError(
        "A wrong guess cannot be taken back from a layer's own `state`. Keep "
        'it in `cache`, or decode without a draft.'
      )
    if draft._model.n_in != self._model.n_in:
      raise ValueError('A draft takes a source if and only if the model does.')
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

  def _parts(self, rows: list[Row], size: int) -> Iterable[list[Row]]:
    """Each has `size` distinct prompts, whose sources can share an array."""
    pads = tree.unwrap(self._model).masks_source_padding
    ranks: dict[Hashable, int] = {}
    parts = collections.defaultdict(list)
    for row in rows:
      rank = ranks.setdefault((*row.source, *row.tokens), len(ranks))
      parts[rank // size, None if pads else len(row.source)].append(row)
    return parts.values()

  def _make_room(self, rows: list[Row], ahead: int) -> int:
    """Slides full windows, sets each row's room, and returns the last end.

    A room is at most `ahead`, or as long as the longest row if that is more.
    """
    for row in rows:
      if len(row.tokens) - row.start >= self._window:
        row.start = len(row.tokens) - self._window // 2
    lengths = [len(row.tokens) - row.start + 1 for row in rows]
    ahead = max(ahead, *lengths)
    for row, length in zip(rows, lengths, strict=True):
      row.room = min(row.wanted, ahead, self._window + 1 - length)
    return max(n + row.room for row, n in zip(rows, lengths, strict=True))

  def _windows(self, rows: list[Row]) -> list[tuple[int, ...]]:
    windows = (
      window_at(row.tokens, row.start, self._window, self._leads)
      for row in rows
    )
    return [(0, *window.tolist()) for window in windows]

  def _read(
    self, windows: Sequence[Any], rows: Sequence[Row], end: int, width: int = 0
  ) -> session.Session:
    source = None
    if self._model.n_in > 1:
      source = session.pad_sources(self._model, [r.source for r in rows], width)
    return session.Session(self._model, windows, source, self._dtype, end)

  def _prefill(
    self, rows: list[Row], size: int, readers: Sequence['Generator']
  ) -> Iterator[Prefilled]:
    """Reads each distinct prompt once, with others of about its length."""
    end = self._make_room(rows, _AHEAD)
    width = max(len(row.source) for row in rows)
    twins = collections.defaultdict(list)
    for row, window in zip(rows, self._windows(rows), strict=True):
      twins[window, tuple(row.source)].append(row)
    queue = [(window, same) for (window, _), same in twins.items()]
    queue.sort(key=lambda item: -len(item[0]))
    most = min(size, power_of_two(len(queue)))
    while queue:
      length = session.bucket(len(queue[0][0])) + width
      n = min(max(_READ_AT_ONCE // length, 1) * self._n_shards, most)
      group, queue = queue[:n], queue[n:]
      waiting = [(i, row) for i, (_, same) in enumerate(group) for row in same]
      group += group[-1:] * (n - len(group))  # One shape for each length.
      windows, firsts = zip(*((w, same[0]) for w, same in group), strict=True)
      yield Prefilled(
        _compatible([x._read(windows, firsts, end, width) for x in readers]),
        collections.deque(waiting),
      )


def _compatible(sessions: list[session.Session]) -> list[session.Session]:
  own, draft = sessions[0].vocab_size, sessions[-1].vocab_size
  if draft != own:
    raise ValueError(f'The draft has {draft} ids, and the model has {own}.')
  return sessions
