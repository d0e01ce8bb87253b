"""What a compiled program holds and does: memory, collectives and kernels.

Each function takes a `jax.stages.Compiled`, and describes one device's part.
"""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jax.stages import Compiled

COLLECTIVES = (
  *('all-gather', 'reduce-scatter', 'all-reduce', 'all-to-all'),
  *('ragged-all-to-all', 'collective-permute', 'collective-broadcast'),
)
# These name a buffer or steer the program, and launch nothing themselves.
_NOT_KERNELS = {
  *('parameter', 'constant', 'tuple', 'get-tuple-element', 'bitcast'),
  *('while', 'conditional', 'call', 'after-all', 'opt-barrier'),
  *('add-dependency', 'AllocateBuffer'),
}
_COMPUTATION = re.compile(r'^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}', re.M | re.S)
_INSTRUCTION = re.compile(r'%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)')
_CALLEES = re.compile(
  r'(?:body|condition|calls|to_apply|_computations?)=(\{.*?\}|%[\w.-]+)'
)
_NAME = re.compile(r'%([\w.-]+)')


class Buffer(NamedTuple):
  """An array in a compiled program, with XLA's name for its dtype: 'bf16'."""

  dtype: str
  shape: tuple[int, ...]

  @property
  def n_bytes(self) -> int:
    """Its size, without any padding."""
    bits = re.search(r'\d+', self.dtype)  # 'pred' takes a byte.
    return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


class Instruction(NamedTuple):
  """One instruction of a compiled program.

  Attributes:
    opcode: Such as 'fusion' or 'all-gather', or the target of a custom call.
      An asynchronous start and its end are one instruction.
    operands: The arrays that it reads.
    results: The arrays that it makes.
    trips: The trip count of each loop around it, outermost first; None where
      it depends on data, as in the decode loop.
    is_fused: Whether it is inside a fusion, which is one kernel in all.
    attributes: The rest of its text, with the `op_name` that traced it.
  """

  opcode: str
  operands: tuple[Buffer, ...]
  results: tuple[Buffer, ...]
  trips: tuple[int | None, ...]
  is_fused: bool
  attributes: str

  @property
  def n_runs(self) -> int:
    """How often it runs, if each loop of unknown length takes one turn."""
    return math.prod(1 if n is None else n for n in self.trips)

  @property
  def is_kernel(self) -> bool:
    """Whether it is launched on the device, as a kernel or a copy."""
    return not self.is_fused and self.opcode not in _NOT_KERNELS

  @property
  def n_bytes(self) -> int:
    """The larger of what it reads and what it makes."""
    sides = self.operands, self.results
    return max(sum(x.n_bytes for x in side) for side in sides)


def _buffers(shape: str) -> tuple[Buffer, ...]:
  """Parses the text of a shape, such as '(f32[2,3]{1,0}, s32[])'."""
  return tuple(
    Buffer(dtype, tuple(map(int, re.findall(r'\d+', sizes))))
    for dtype, sizes in re.findall(r'(\w+)\[(.*?)\]', shape)
  )


def instructions(compiled: Compiled) -> list[Instruction]:
  """A program's instructions, with those of each loop, branch and fusion."""
  found = _COMPUTATION.findall(compiled.as_text() or '')
  bodies = {name: _INSTRUCTION.findall(body) for _, name, body in found}

  def walk(
    computation: str, trips: tuple[int | None, ...], is_fused: bool
  ) -> Iterator[Instruction]:
    rows = bodies[computation]
    made = {name: _buffers(shape) for name, shape, *_ in rows}
    for name, _, opcode, operands, _ in rows:
      if opcode.endswith('-done'):  # Its start's shape has scratch in it too.
        made[_NAME.findall(operands)[0]] = made[name]
    for name, _, opcode, operands, rest in rows:
      if opcode.endswith('-done'):
        continue
      target = re.search(r'custom_call_target="(.*?)"', rest)
      opcode = target[1] if target else opcode.removesuffix('-start')
      reads = (x for each in _NAME.findall(operands) for x in made[each])
      yield Instruction(opcode, (*reads,), made[name], trips, is_fused, rest)
      count = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
      turns = (int(count[1]) if count else None,) if opcode == 'while' else ()
      if opcode in ('while', 'conditional', 'call', 'fusion'):
        for callee in _NAME.findall(' '.join(_CALLEES.findall(rest))):
          yield from walk(callee, trips + turns, is_fused or opcode == 'fusion')

  [entry] = (name for is_entry, name, _ in found if is_entry)
  return list(walk(entry, (), False))


def compiled_bytes(compiled: Compiled) -> int:
  """The memory that a program needs: its inputs, outputs and temporaries."""
  sizes = compiled.memory_analysis()
  assert sizes is not None
  return (
    sizes.argument_size_in_bytes
    + sizes.output_size_in_bytes
    - sizes.alias_size_in_bytes  # Outputs that take a donated input's buffer.
    + sizes.temp_size_in_bytes
  )


def collective_bytes(compiled: Compiled) -> dict[str, int]:
  """The bytes that each kind of collective moves in one run of a program.

  A collective counts its whole array, which is what an all-gather makes and
  what a reduce-scatter reads, once for each turn of the loops around it.
  """
  totals: dict[str, int] = collections.Counter()
  for each in instructions(compiled):
    if each.opcode in COLLECTIVES:
      totals[each.opcode] += each.n_runs * each.n_bytes
  return {kind: totals[kind] for kind in COLLECTIVES if kind in totals}


def kernel_counts(compiled: Compiled) -> collections.Counter[str]:
  """The launches in one run of a program, by opcode; `.total()` sums them.

  A loop of unknown length counts one turn, and a conditional every branch.
  """
  counts = collections.Counter[str]()
  for each in instructions(compiled):
    if each.is_kernel:
      counts[each.opcode] += each.n_runs
  return counts
