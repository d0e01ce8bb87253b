"""What a training step moves between GPUs, by the GPU compiler."""

import pytest
from support import compiled as gpu

from jaxlm import costs
from jaxlm import layers as tl
from jaxlm.kernels import hardware
from jaxlm.transforms import fused_loss

pytestmark = gpu.MARKS


def tied(mode):
  """A tied table, and blocks without attention, which compiles slowly."""
  table = tl.Embedding(1024, 256)
  blocks = [
    tl.Block(tl.FeedForward(256, 768, mode=mode), name=f'block_{i}')
    for i in range(2)
  ]
  return tl.Serial(table, blocks, tl.Unembedding(table))


@pytest.fixture(autouse=True)
def loss_in_chunks(monkeypatch):
  monkeypatch.setitem(fused_loss.MAX_LOGITS, 'gpu', 2**16)


def collectives(mesh):
  trainer, batch = gpu.trainer_of_shapes(
    tied, mesh, length=64, scan=True, n_microbatches=2
  )
  program = gpu.compile_quickly(trainer.trace(batch))
  found = costs.instructions(program)
  return trainer, [x for x in found if x.opcode in costs.COLLECTIVES]


def test_a_gradient_is_reduced_once_after_the_microbatches():
  trainer, found = collectives(gpu.h100s('data=8'))
  assert 'loop of 2' in trainer.describe()
  assert not [x for x in found if x.trips]
  weights = 4 * tl.n_weights(trainer.model_with_loss)
  assert weights <= sum(x.n_bytes for x in found) < 1.01 * weights


@pytest.mark.parametrize('mesh', ['fsdp=8', 'data=2,fsdp=2,model=2'])
def test_matrices_are_gathered_in_bfloat16(mesh):
  _, found = collectives(gpu.h100s(mesh))
  gathers = [x for x in found if x.opcode == 'all-gather']
  large = [y for x in gathers for y in x.results if gpu.size(y) >= 128 * 256]
  assert {y.dtype for y in large} == {'bf16'}


def test_collectives_overlap_where_xla_would_not_overlap_them(monkeypatch):
  def n_overlapped():
    _, found = collectives(costs.compile_only_mesh('a100', 'fsdp=8'))
    return sum('"is_sync":false' in x.attributes for x in found)

  with_options = n_overlapped()
  monkeypatch.setitem(hardware.OPTIONS, 'several gpus', {})
  assert with_options > n_overlapped()
