"""Real models from Hugging Face, against recordings of transformers."""

import argparse

import numpy as np
import pytest
from support.commands import logged, succeed
from support.exports import SERVERS, expected, in_transformers, serve
from support.paths import IMPORTS

import jaxlm

pytestmark = [pytest.mark.slow, pytest.mark.pretrained]
SMALLEST = 'distilbert/distilgpt2'


@pytest.mark.accelerator
@pytest.mark.parametrize(
  'name',
  [
    *('openai-community/gpt2', SMALLEST),
    *('HuggingFaceTB/SmolLM2-135M-Instruct', 'EleutherAI/pythia-70m'),
  ],
)
def test_ids_logits_and_greedy_text(name):
  lm, io = jaxlm.load(name), np.load(IMPORTS / f'{name.split("/")[1]}.npz')
  prompts, greedy = io['prompts'].tolist(), dict(temperature=0, stop=())
  together = lm.generate(prompts, 50, **greedy, logprobs=0)
  assert lm.generate(prompts[:1], 50, **greedy) == [str(io['text_0'])]
  for i, prompt in enumerate(prompts):
    tokens = lm.tokenizer.encode(prompt).tolist()
    assert tokens == io[f'ids_{i}'].tolist()
    logits = lm.logits([tokens])[0, :, ::101]
    # Pythia's are near 1,000, and its recording is itself 0.006 from float64.
    atol = 0.02 if 'pythia' in name else 1e-3
    np.testing.assert_allclose(logits, io[f'logits_{i}'], 0, atol)
    assert together[i].output == str(io[f'text_{i}'])
    assert [t.id for t in together[i].tokens] == io[f'greedy_{i}'].tolist()


@pytest.mark.parametrize('kind', SERVERS)
def test_exports_give_the_librarys_tokens(kind, tmp_path):
  succeed('export', SMALLEST, tmp_path, '--format', kind)
  lm = jaxlm.load(SMALLEST)
  tokens = lm.tokenizer.encode(
    'To be, or not to be, that is the question. ' * 9
  )
  settings = dict(length=12, top_k=40, top_p=0.9)
  requests = [
    dict(settings, inp=tokens[None, :5], temperature=0.0),
    dict(settings, inp=tokens[:80].reshape(2, 40), temperature=0.8),
  ]
  assert serve(kind, tmp_path, requests) == [
    expected(lm, **r) for r in requests
  ]


def test_a_fine_tune_learns_and_goes_back_to_transformers(tmp_path):
  text, run = argparse.__file__, tmp_path / 'run'
  succeed(
    *('train', 'finetune.gin', '--init-from', SMALLEST, '--text', text),
    *('--output-dir', run, '--mesh', 'data=1', '-p', 'steps=10'),
    *('-p', 'text_inputs.batch_size=2'),
  )
  first, last = (row['loss'] for row in logged(run))
  assert last < first - 0.1

  succeed('export', run, tmp_path / 'hf', '--format', 'hf')
  lm, prompt = jaxlm.load(run), 'ROMEO:\nBut soft'
  assert lm.end_tokens == [50256]
  tokens, logits, _ = in_transformers(tmp_path / 'hf', prompt)
  assert tokens == lm.tokenizer.encode(prompt).tolist()
  np.testing.assert_allclose(lm.logits([tokens])[0], logits, 0, 1e-3)
