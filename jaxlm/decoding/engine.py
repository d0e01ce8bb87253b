"""Continuous batching: requests join and leave a batch between its steps."""

import collections
import itertools
from collections.abc import Collection, Hashable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxlm import layers as tl
from jaxlm import sharding
from jaxlm.core import cache, tree
from jaxlm.decoding import checks, session, speculation, steps
from jaxlm.decoding.batches import Batch
from jaxlm.decoding.requests import Completion, Request
from jaxlm.decoding.session import Session
from jaxlm.shapes import power_of_two

_AHEAD = 1024  # The most new tokens that a cache is made for at first.
_PREFILL_TOKENS = 1024  # On each device at once, unless one prompt has more.
_BATCHES_AT_ONCE = 32  # These are finished first, so that results keep coming.
# Only the host sees a stop string, and till then its row runs on in vain.
_STOP_TEXT_LATENCY = 0.03

Updates = list[tuple[Request, Completion]]


class Decoder(NamedTuple):
  """A model in predict mode with its weights, and the dtype of its products."""

  model: tl.Layer
  dtype: Any = None


class _Group(NamedTuple):
  """Distinct prompts of about one length, to prefill together."""

  requests: list[list[Request]]  # Those that have each prompt.
  n_rows: int  # At least as many, so that few shapes are compiled.
  length: int | None  # The most tokens that a cache will get, if that is known.
  width: int  # Of a source.


class Engine:
  """Decodes any number of requests, each with its own settings and key.

  `submit` and `cancel` may be called between any two calls of `step`. A request
  takes a row of the batch as soon as one is free, and its tokens do not depend
  on the other rows. One thread at a time may use an engine.

  Args:
    decoder: The model. The engine keeps the weights that it has now.
    batch_size: The most rows that run at once.
    window: The tokens that the model reads. A request that has more goes on
      from the newer half. With None, all requests run as one batch, in order
      and from the model's present state, and end where its positions do.
    control_ids: Ids that stay first in a row when its window slides.
    latency: Roughly the seconds that a step may take.
    n_top: If given, tokens have log-probabilities and so many alternatives.
    draft: For speculative decoding: another model, or 'lookup'.
    draft_length: How many tokens it guesses at a time.
    prefix_cache: Serves and keeps the prompts that are prefilled alone.
  """

  def __init__(
    self,
    decoder: Decoder,
    batch_size: int,
    window: int | None,
    control_ids: Collection[int] = (),
    latency: float = 0.5,
    n_top: int | None = None,
    draft: Decoder | Literal['lookup'] | None = None,
    draft_length: int = 0,
    prefix_cache: session.PrefixCache | None = None,
  ) -> None:
    self._decoders = [x for x in (decoder, draft) if isinstance(x, Decoder)]
    # Every prefill must have the weights that the running batch has.
    self._values = [(x.model.weights, x.model.state) for x in self._decoders]
    self._model, self._batch_size = decoder.model, batch_size
    self._window, self._control_ids = window, control_ids
    self._latency, self._n_top = latency, n_top
    self._prefix_cache = prefix_cache
    self._draft_length = 0 if draft is None else draft_length
    mesh = sharding.mesh_of(self._values[0][0])
    self._n_shards = 1 if mesh is None else sharding.n_batch_shards(mesh)
    # A request moves through these in turn.
    self._waiting: list[Request] = []
    self._planned = collections.deque[_Group]()
    self._prefilled = collections.deque[tuple[int, Request]]()
    self._running: dict[int, Request] = {}  # By their rows.
    self._prefills: list[Session] = []  # Of each decoder, for `_prefilled`.
    self._batch: Batch | None = None
    # The least max_len among the model's layers, once a prefill has shown it.
    self.max_len: int | None = None

  def submit(self, request: Request) -> None:
    """Queues a request. Its tokens come from later steps."""
    if request.wanted:
      self._waiting.append(request)

  def cancel(self, request: Request) -> None:
    """Ends a request at once, whether it is waiting or running."""
    request.wanted = request.budget = 0
    self._waiting = [x for x in self._waiting if x is not request]
    self._running = {i: x for i, x in self._running.items() if x.budget}

  @property
  def is_idle(self) -> bool:
    """Whether every request has ended."""
    return not (self._running or self._is_pending)

  @property
  def _is_pending(self) -> bool:
    return bool(self._waiting or self._planned or self._prefilled)

  def step(self) -> Updates:
    """Admits requests if there is room, and else decodes the running ones.

    Returns what is new for each request that has had tokens. One whose `wanted`
    is then 0 has ended. If a prefill raises, the requests in it are cancelled.
    """
    has_room = len(self._running) < self._batch_size
    if has_room and not self._prefilled:
      self._prefill_next()
    if has_room and self._prefilled and self._make_rows():
      return self._admit()
    if not self._running:
      self._batch = None
      return []
    # The loop ends when a row is free, if another request could take it.
    is_full = self._is_pending and not has_room
    return self._decode(len(self._running) if is_full else 1)

  # Prefill.

  def _plan(self) -> None:
    """Sorts the next waiting requests into groups, longest prompts first."""
    if self._window is None:
      requests, self._waiting = self._waiting, []
      longest = max(len(x.tokens) + 1 + x.wanted for x in requests)
      length = longest if longest < checks.NO_LIMIT else None
      rows = [[request] for request in requests]
      self._planned.append(_Group(rows, len(rows), length, 0))
      return
    requests = self._take_waiting()
    length = max(plan_budgets(requests, self._window, _AHEAD), self._length())
    width = max(len(request.source) for request in requests)
    pads = tree.unwrap(self._model).masks_source_padding
    if pads and self._running and self._batch:
      width = max(width, self._batch.sessions[0].source_width)
    twins = collections.defaultdict(list)
    for request in requests:
      twins[self._prompt(request), tuple(request.source)].append(request)
    queue = sorted(twins.items(), key=lambda item: -len(item[0][0]))
    most = min(self._batch_size, power_of_two(len(queue)))
    while queue:
      size = session.bucket(len(queue[0][0][0])) + width
      n = min(max(_PREFILL_TOKENS // size, 1) * self._n_shards, most)
      group, queue = [same for _, same in queue[:n]], queue[n:]
      self._planned.append(_Group(group, n, length, width))

  def _length(self) -> int:
    """What the running batch's caches were made for, which new ones match."""
    batch = self._batch if self._running else None
    return (batch and batch.sessions[0].length) or 0

  def _take_waiting(self) -> list[Request]:
    """The first few batches' worth of prompts whose sources fit one array."""
    pads = tree.unwrap(self._model).masks_source_padding
    width, most = (
      len(self._waiting[0].source),
      _BATCHES_AT_ONCE * self._batch_size,
    )
    ranks: dict[Hashable, int] = {}
    taken: list[Request] = []
    left: list[Request] = []
    for request in self._waiting:
      fits = pads or len(request.source) == width
      prompt = *request.source, *request.tokens
      is_next = fits and ranks.setdefault(prompt, len(ranks)) < most
      (taken if is_next else left).append(request)
    self._waiting = left
    return taken

  def _prompt(self, request: Request) -> tuple[int, ...]:
    return request.prompt(self._window or checks.NO_LIMIT, self._control_ids)

  def _prefill_next(self) -> None:
    """Reads each distinct prompt of the next group once."""
    self._prefills = []  # Before the next takes as much memory.
    if self._waiting and not self._planned:
      self._plan()
    if not self._planned:
      return
    group = self._planned.popleft()
    try:
      self._prefill(group)
    except Exception:
      for request in itertools.chain(*group.requests):
        self.cancel(request)
      raise

  def _prefill(self, group: _Group) -> None:
    twins, n_rows, length, width = group
    firsts = [same[0] for same in twins]
    firsts += firsts[-1:] * (n_rows - len(firsts))
    prompts = [self._prompt(request) for request in firsts]
    sources = [request.source for request in firsts]
    self._prefills = [
      Session(
        model,
        prompts,
        session.pad_sources(model, sources, width),
        dtype,
        length,
        values,
        self._prefix_cache if model is self._model else None,
      )
      for (model, dtype), values in zip(
        self._decoders, self._values, strict=True
      )
    ]
    own, draft = self._prefills[0], self._prefills[-1]
    if draft.vocab_size != own.vocab_size:
      raise ValueError(
        f'The draft has {draft.vocab_size} ids, and the model has '
        f'{own.vocab_size}.'
      )
    if self._window is None:
      left, self.max_len = self._positions_left(own, len(prompts[0]))
      for request in firsts:
        most = request.wanted if left is None else left + 1
        request.budget = min(request.wanted, most)
    self._prefilled.extend(
      (i, request) for i, same in enumerate(twins) for request in same
    )

  def _positions_left(self, prefill: Session, n_fed: int) -> tuple[Any, Any]:
    """As `cache.positions_left`, also for layers that count for themselves."""
    decoding = (x for x in tree.layers(self._model) if x.mode == 'predict')
    limit = min(filter(None, (x.max_len for x in decoding)), default=None)
    counted = cache.positions_left(prefill.state)
    return counted or (limit and limit - n_fed, limit)

  # Admission.

  def _n_rows(self) -> int:
    """The size of batch for all the requests that there are."""
    planned = sum(len(same) for x in self._planned for same in x.requests)
    n = len(self._running) + len(self._prefilled) + planned
    n += len(self._waiting) if self._running else 0
    return min(self._batch_size, power_of_two(n))

  def _make_rows(self) -> bool:
    """Resizes the batch for the prefilled requests; False if it cannot."""
    if not self._running or self._batch is None:
      self._batch = None
      return True
    if not self._batch.fit(self._prefills):
      return False
    # Another size compiles again, so the batch shrinks only if it gains much.
    if not self._batch.size // 4 < (size := self._n_rows()) <= self._batch.size:
      self._require_memory(size)
      self._batch.keep(list(self._running), size)
      self._running = dict(enumerate(self._running.values()))
    return True

  def _require_memory(self, n_rows: int) -> None:
    self._prefills[0].require_memory(n_rows, f'batch_size={n_rows}')

  def _admit(self) -> Updates:
    size = self._batch.size if self._batch else self._n_rows()
    free = [row for row in range(size) if row not in self._running]
    places, new = np.full(size, -1, np.int32), dict[int, Request]()
    while self._prefilled and len(new) < len(free):
      place, request = self._prefilled.popleft()
      if request.budget:  # Or else it was cancelled.
        row = free[len(new)]
        places[row], new[row] = place, request
    if not new:
      return []
    if self._batch is None:
      self._require_memory(size)
      keeps = bool(self._prefilled)
      sessions = [each.select(places, keeps) for each in self._prefills]
      self._batch = Batch(sessions, self._n_top)
    else:
      self._batch.replace(self._prefills, places)
    self._running |= new
    return self._hand_out(self._batch.begin(new), (places >= 0).astype(int))

  # Decoding.

  def _decode(self, n_busy: int) -> Updates:
    batch, n = self._batch, self._draft_length
    assert batch is not None
    if len(batch.sessions) > 1:
      return self._hand_out(*batch.verify(batch.guess(self._running, n)))
    latency = self._latency
    if any(request.stop_texts for request in self._running.values()):
      latency = min(latency, _STOP_TEXT_LATENCY)
    if not n:
      return self._hand_out(batch.run(latency, n_busy))
    guesses = np.full((batch.size, n), -1, np.int32)
    for row, request in self._running.items():
      guesses[row] = speculation.look_up(request.tokens, n)
    # Every row pays for a check, so most should stand to gain.
    if 2 * (guesses[:, 0] >= 0).sum() > len(self._running):
      return self._hand_out(*batch.verify(guesses))
    return self._hand_out(batch.run(latency=0))

  def _hand_out(
    self, sampled: steps.Sampled, counts: np.ndarray | None = None
  ) -> Updates:
    """Gives each request its row's tokens: `counts[row]`, or its budget."""
    updates = []
    for row, request in list(self._running.items()):
      n = request.budget if counts is None else counts[row]
      if n:
        own = (x if x is None else x[row, :n].tolist() for x in sampled)
        updates.append((request, request.take(steps.Sampled(*own))))
      if not request.budget:
        del self._running[row]
        if request.wanted and self._window is not None:
          # It has filled its window or its cache, and goes before newer ones.
          self._waiting.insert(0, request)
    return updates


def plan_budgets(requests: Sequence[Request], window: int, ahead: int) -> int:
  """Slides full windows and sets budgets. Returns the longest row to come.

  A budget is at most `ahead`, or as long as the longest row if that is more.
  """
  for request in requests:
    if len(request.tokens) - request.start >= window:
      request.start = len(request.tokens) - window // 2
  lengths = [len(x.tokens) - x.start + 1 for x in requests]
  ahead = max(ahead, *lengths)
  for request, length in zip(requests, lengths, strict=True):
    request.budget = min(request.wanted, ahead, window + 1 - length)
  return max(n + x.budget for x, n in zip(requests, lengths, strict=True))
