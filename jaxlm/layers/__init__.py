"""Layers, under Trax's names: `from jaxlm import layers as tl`."""

from jaxlm import aliases
from jaxlm.core.cache import LayerCache
from jaxlm.core.context import Context
from jaxlm.core.errors import LayerError
from jaxlm.core.layer import (
  EMPTY_STATE,
  EMPTY_WEIGHTS,
  GET_STATE_FROM_CACHE,
  GET_WEIGHTS_FROM_CACHE,
  Layer,
)
from jaxlm.core.placement import on_accelerator, on_cpu, place
from jaxlm.core.replacing import replace
from jaxlm.core.tree import max_len, n_weights, named
from jaxlm.layers.activations import (
  Elu,
  Exp,
  FastGelu,
  Gelu,
  Glu,
  HardSigmoid,
  HardTanh,
  LeakyRelu,
  Log,
  Relu,
  Selu,
  Sigmoid,
  Softplus,
  SquaredRelu,
  Swish,
  Tanh,
)
from jaxlm.layers.attention.dot_product import (
  DotProductCausalAttention,
  PureAttention,
  alibi,
)
from jaxlm.layers.attention.efficient import (
  EncDecAttention,
  LSHSelfAttention,
  SelfAttention,
)
from jaxlm.layers.attention.latent import LatentAttention
from jaxlm.layers.attention.multi_head import (
  Attention,
  AttentionQKV,
  CausalAttention,
  EncoderDecoderMask,
  PaddingMask,
)
from jaxlm.layers.attention.pure_lsh import (
  MergeHeads,
  MixedLSHSelfAttention,
  PureLSHSelfAttention,
  PureLSHSelfAttentionWrapper,
  SplitIntoHeads,
)
from jaxlm.layers.basic import (
  ArgMax,
  Dense,
  Dropout,
  Embedding,
  Flatten,
  LogSoftmax,
  Max,
  Mean,
  Min,
  Negate,
  Softmax,
  StopGradient,
  Sum,
  ThresholdToBinary,
  ToFloat,
  Unembedding,
  Weights,
  log_softmax,
  logsoftmax_sample,
  one_hot,
  to_list,
)
from jaxlm.layers.choices import choose, choose_top
from jaxlm.layers.chunks import Chunk, ChunkPositions
from jaxlm.layers.combinators import (
  Add,
  Block,
  Branch,
  Concatenate,
  Drop,
  Dup,
  Fn,
  Gate,
  Multiply,
  Parallel,
  PureLayer,
  Residual,
  Select,
  Serial,
  Split,
  SubtractTop,
  Swap,
)
from jaxlm.layers.convolution import (
  CausalConv,
  CausalDepthwiseConv,
  Conv,
  Conv1d,
)
from jaxlm.layers.experts.mixture import MixtureOfExperts
from jaxlm.layers.experts.router import Router
from jaxlm.layers.feed_forward import FeedForward
from jaxlm.layers.flax import Flax
from jaxlm.layers.initializers import (
  ConstantInitializer,
  GlorotNormalInitializer,
  GlorotUniformInitializer,
  KaimingNormalInitializer,
  KaimingUniformInitializer,
  LeCunNormalInitializer,
  LeCunUniformInitializer,
  OrthogonalInitializer,
  RandomNormalInitializer,
  RandomUniformInitializer,
  ScaledInitializer,
)
from jaxlm.layers.losses.byte_group_metrics import (
  ByteGroupAccuracy,
  ByteGroupLoss,
)
from jaxlm.layers.losses.metrics import (
  Accuracy,
  BinaryCrossEntropy,
  BinaryCrossEntropyLoss,
  BitsPerByte,
  CategoryAccuracy,
  CategoryCrossEntropy,
  CrossEntropyLoss,
  CrossEntropyLossWithLogSoftmax,
  L2Loss,
  MaskedSequenceAccuracy,
  Metric,
  SequenceAccuracy,
  SmoothL1Loss,
  WeightedCategoryAccuracy,
  WeightedCategoryCrossEntropy,
  WeightedSum,
)
from jaxlm.layers.losses.objective import Objective, Terms
from jaxlm.layers.normalization import BatchNorm, LayerNorm, RMSNorm
from jaxlm.layers.positions.encodings import (
  AxialPositionalEncoding,
  FixedBasePositionalEncoding,
  PositionalEncoding,
  SinCosPositionalEncoding,
  SinusoidalPositions,
)
from jaxlm.layers.positions.relative_bias import RelativeBias
from jaxlm.layers.positions.rotary import (
  DynamicScaling,
  LinearScaling,
  Llama3Scaling,
  Rotary,
  YarnScaling,
)
from jaxlm.layers.recurrent.cells import (
  GRU,
  LSTM,
  SRU,
  GRUCell,
  LSTMCell,
  Recurrent,
)
from jaxlm.layers.recurrent.gated_delta_net import GatedDeltaNet
from jaxlm.layers.recurrent.linear_recurrence import LinearRecurrence
from jaxlm.layers.recurrent.mamba import Mamba2
from jaxlm.layers.recurrent.time_scan import Scan
from jaxlm.layers.reversible.residuals import (
  ReversibleConcatenatePair,
  ReversibleHalfResidual,
  ReversibleSelect,
  ReversibleSerial,
  ReversibleSwap,
)
from jaxlm.layers.reversible.reversal import ReversibleLayer
from jaxlm.layers.shift import Shifted, ShiftRight
from jaxlm.layers.sparse.sparse_attention import (
  ModularCausalAttention,
  MultiplicativeConvCausalAttention,
)
from jaxlm.layers.sparse.sparse_dense import (
  EinsumDense,
  FactoredDense,
  LocallyConnectedDense,
  LocallyConvDense,
  LowRankDense,
  SparseDenseWithOptions,
)
from jaxlm.layers.sparse.sparse_feed_forward import BlockSparseFF, SparseFF
from jaxlm.layers.weighted import Weight, Weighted
from jaxlm.layers.wrappers import Accelerate, Cache

aliases.add(
  __name__,
  'acceleration activation_fns attention base combinators convolution core '
  'initializers metrics normalization reversible rnn research '
  'research.efficient_attention research.position_encodings research.sparsity',
)
