"""Run on Trax, in this folder: trains two models with Trax's own trainer."""

import pathlib
import shutil
import subprocess
import sys

import gin
import numpy as np
import trax

COMMON = """
import trax.data
import trax.models
import trax.supervised.trainer_lib
ids = 13
train.inputs = @simple_sequence_copy_inputs
simple_sequence_copy_inputs.vocab_size = %ids
simple_sequence_copy_inputs.batch_size = 2
simple_sequence_copy_inputs.train_length = 8
simple_sequence_copy_inputs.eval_min_length = 8
simple_sequence_copy_inputs.eval_max_length = 8
simple_sequence_copy_inputs.pad_to_multiple = 8
train.steps = 3
train.eval_steps = 1
train.checkpoints_at = [3]
train.model = @trax.models.MODEL
MODEL.d_model = 16
MODEL.d_ff = 24
MODEL.n_heads = 4
MODEL.max_len = 16
MODEL.ff_activation = @trax.layers.Tanh
LayerNorm.epsilon = 0.01
"""
MODELS = {
  'ReformerLM': """
MODEL.vocab_size = %ids
MODEL.n_layers = 2
MODEL.d_attention_key = 4
MODEL.d_attention_value = 4
MODEL.attention_type = [@trax.layers.SelfAttention, @shared/SelfAttention]
shared/SelfAttention.share_qk = True
train.inputs = @sequence_copy_inputs
sequence_copy_inputs.vocab_size = %ids
sequence_copy_inputs.batch_size = 2
sequence_copy_inputs.train_length = 8
sequence_copy_inputs.eval_min_length = 4
sequence_copy_inputs.eval_max_length = 8
sequence_copy_inputs.pad_to_multiple = 8
""",
  'Transformer': """
MODEL.input_vocab_size = %ids
MODEL.n_encoder_layers = 1
MODEL.n_decoder_layers = 1
""",
}

for name, bindings in MODELS.items():
  folder, text = pathlib.Path(name), (COMMON + bindings).replace('MODEL', name)
  shutil.rmtree(folder, ignore_errors=True)
  trainer = [sys.executable, '-m', 'trax.trainer', '--output_dir', name]
  subprocess.run([*trainer, '--config', text], check=True)
  for path in folder.iterdir():
    if path.is_dir():
      shutil.rmtree(path)
    elif 'opt_slots' in path.name or path.suffix == '.pkl':
      path.unlink()

  gin.parse_config(text)
  model = getattr(trax.models, name)(mode='eval')
  tokens = np.random.RandomState(0).randint(1, 13, (2, 8)).astype(np.int32)
  inputs = (tokens[::-1], tokens) if model.n_in > 1 else tokens
  signature = trax.shapes.signature(inputs)
  model.init_from_file(f'{name}/model.pkl.gz', True, signature)
  logits = model(inputs)[0] if model.n_in > 1 else model(inputs)
  np.savez(f'{name}/io.npz', tokens=tokens, logits=logits)
