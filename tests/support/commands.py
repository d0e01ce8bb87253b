"""Runs the `jaxlm` command in this process, and reads what a run stored."""

import json
import os
import sys

import click.testing
import gin
import pytest

from jaxlm import cli
from jaxlm.checkpoints.runs import Run


def invoke(*args, input=None):
  gin.clear_config()
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(os, 'environ', os.environ.copy())
    patch.setattr(sys, 'path', sys.path.copy())
    return click.testing.CliRunner().invoke(
      cli.main, list(map(str, args)), input, catch_exceptions=False
    )


def succeed(*args):
  result = invoke(*args)
  assert result.exit_code == 0, result.output
  return result


def refuse(*args):
  result = invoke(*args)
  assert (result.exit_code, result.stdout) == (1, ''), result.output
  return result.stderr.splitlines()[-1]


def stored(folder):
  run = Run(folder)
  return [run.restore(run.latest(), item) for item in ('model', 'trainers')]


def logged(run, mode='eval'):
  rows = map(json.loads, (run / 'metrics.jsonl').read_text().splitlines())
  return [row for row in rows if row['mode'] == mode]


def contents(folder):
  return {
    p: p.read_bytes()
    for p in folder.rglob('*')
    if p.is_file() and p.name != '.lock'
  }
