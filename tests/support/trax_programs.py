"""Programs that run unchanged on Trax and on jaxlm.

testdata/trax/programs.npz holds what they give on Trax 1.4.1. To remake it, run
this file with a Python that has Trax.
"""

import pathlib

import jax
import numpy as np

RECORD = pathlib.Path(__file__).parents[2] / 'testdata/trax/programs.npz'


def _normal(*shape, seed=0):
  return np.random.RandomState(seed).normal(size=shape).astype(np.float32)


def _layers(tl):
  x, y = _normal(2, 5, 8), _normal(2, 5, 8, seed=1)
  targets = np.array([[7, 0, 3, 3, 1], [2, 2, 6, 0, 0]], np.int32)
  weights = np.float32([[1, 1, 0.5, 1, 1], [1, 2, 1, 0, 0]])
  mask = (weights > 0)[:, None, None, :]
  nearly = x.argmax(-1).astype(np.int32)
  nearly[:, 4] += 1 - 2 * (nearly[:, 4] > 0)
  scored, guessed = (x, targets, weights), (x, nearly, weights)
  plain = (
    'Relu LeakyRelu Elu Selu Gelu FastGelu Swish Sigmoid Tanh HardSigmoid Exp '
    'HardTanh Softplus LogSoftmax Softmax Mean Sum Max Min Flatten LayerNorm'
  )
  return {
    **{name: (getattr(tl, name)(), x) for name in plain.split()},
    'rms': (tl.LayerNorm(center=False), x),
    'batch_norm': (tl.BatchNorm(axis=(0, 1)), x),
    'batch_norm_eval': (tl.BatchNorm(axis=(0, 1), mode='eval'), x),
    'conv': (tl.Conv(3, (2, 3), (2, 1), 'SAME'), _normal(2, 5, 4, 3)),
    'conv_1d': (tl.Conv1d(3, 2, stride=2), x),
    'causal_conv': (tl.CausalConv(4, 3), x),
    'attention': (tl.Attention(8, 2), (x, mask)),
    'cross': (tl.AttentionQKV(8, 4), (x[:, :3], y, y, mask)),
    'dconv': (tl.CausalAttention(8, 2, use_dconv=True), x),
    'narrow_positions': (tl.PositionalEncoding(9, d_feature=4), x),
    'shift': (tl.ShiftRight(2), targets),
    'shortcut': (tl.Residual(tl.Dense(3), tl.Relu(), shortcut=tl.Dense(3)), x),
    'routing': (
      tl.Serial(
        tl.Branch(tl.Dense(8), [], tl.Multiply()),
        tl.Parallel(None, [tl.Swap(), tl.SubtractTop()]),
        tl.Select([1, 0, 0]),
        tl.Gate(),
      ),
      (x, y),
    ),
    'cross_entropy': (tl.WeightedCategoryCrossEntropy(), scored),
    'smoothed': (tl.WeightedCategoryCrossEntropy(0.1, cutoff=2.0), scored),
    'unweighted': (tl.CategoryCrossEntropy(0.2), scored[:2]),
    'log_probs': (tl.CrossEntropyLoss(), scored),
    'log_softmax_loss': (tl.CrossEntropyLossWithLogSoftmax(), scored),
    'binary': (tl.BinaryCrossEntropy(), (x, np.float32(y > 0))),
    'l2': (tl.L2Loss(), (x, y, abs(y))),
    'smooth_l1': (tl.SmoothL1Loss(), (x, y, abs(y))),
    'category_accuracy': (tl.CategoryAccuracy(), guessed[:2]),
    'weighted_accuracy': (tl.WeightedCategoryAccuracy(), guessed),
    'accuracy': (tl.Accuracy(), guessed),
    'masked_sequences': (tl.MaskedSequenceAccuracy(), guessed),
    'sequences': (tl.SequenceAccuracy(), guessed),
  }


def run_layers(lib):
  results = {}
  for name, (layer, inputs) in _layers(lib.layers).items():
    weights, _ = layer.init(lib.shapes.signature(inputs))
    leaves, layout = jax.tree_util.tree_flatten(weights)
    layer.weights = layout.unflatten(
      [0.3 * _normal(*w.shape, seed=i) for i, w in enumerate(leaves)]
    )
    results[name] = jax.tree_util.tree_leaves(layer(inputs))[0]
    if name == 'batch_norm':
      results['running_mean'], results['running_variance'], _ = layer.state
  return results


def run_optimizers(lib):
  o = lib.optimizers
  optimizers = {
    'sgd': o.SGD(0.1, clip_grad_norm=2.0),
    'nesterov': o.Momentum(0.1, weight_decay_rate=0.01),
    'momentum': o.Momentum(0.1, mass=0.5, nesterov=False),
    'rms_prop': o.RMSProp(0.1),
    'adam': o.Adam(0.1, 0.01, 0.8, 0.9, 1e-3, clip_grad_norm=1.0),
    'adafactor': o.Adafactor(
      0.1,
      do_momentum=True,
      beta1=0.5,
      weight_decay_rate=0.1,
      weight_decay_n_steps=3,
    ),
    'unfactored': o.Adafactor(0.1, False, False, False),
    'sm3_grafted': o.SM3(0.1, 0.5, 0.9, 0.1, momentum_type=3),
    'sm3_heavy_ball': o.SM3(0.1, momentum_type=2),
    'sm3_plain': o.SM3(0.1, momentum=0.0),
  }
  sizes = [(5,), (4, 3), (6, 2, 3)]
  results = {}
  for name, optimizer in optimizers.items():
    start = weights = tuple(jax.numpy.asarray(_normal(*s)) for s in sizes)
    slots, params = optimizer.tree_init(weights)
    for step in range(1, 5):
      grads = tuple(_normal(*s, seed=step) for s in sizes)
      weights, slots, _ = optimizer.tree_update(
        step, grads, weights, slots, params
      )
    results[name] = np.concatenate(
      [np.ravel(w - start[i]) for i, w in enumerate(weights)]
    )
  return results


if __name__ == '__main__':
  import trax

  np.savez(RECORD, **run_layers(trax), **run_optimizers(trax))
