"""Where the repository keeps test data, and where other programs are."""

import pathlib

ROOT = pathlib.Path(__file__).parents[2]
GOLDEN = ROOT / 'testdata' / 'trax'
IMPORTS = ROOT / 'testdata' / 'imports'
HF_FAMILIES = ROOT / 'testdata' / 'families'
T5 = ROOT / 'testdata' / 't5'
TORCH = ROOT / '.peers' / 'torch' / 'bin' / 'python'
SHARED = ROOT.parent / 'shared'


def needs_init_from(gin_file):
  post_training = 'sft.gin', 'dpo.gin', 'grpo.gin', 'lora.gin'
  return 'finetune' in gin_file or gin_file in post_training
