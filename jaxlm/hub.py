"""Downloads from Hugging Face, into its usual cache."""

import os
import pathlib
import re
from collections.abc import Sequence
from typing import Any

# Configs, tokenizers and chat templates.
SMALL_FILES = ('*.json', '*merges.txt', '*.model', '*.jinja')


def is_id(source: str | os.PathLike[str], bare: bool = False) -> bool:
  """Whether `source` reads as 'owner/name', and not as a mistyped path."""
  pattern = r'(\w[\w.-]*/)?\w[\w.-]*' if bare else r'\w[\w.-]*/\w[\w.-]*'
  return (
    isinstance(source, str)
    and bool(re.fullmatch(pattern, source))
    and not os.path.exists(source.partition('/')[0])
  )


def download(
  name: str, patterns: Sequence[str], beside: pathlib.Path | None = None
) -> pathlib.Path:
  """Downloads some of a model's files, and returns their folder in the cache.

  Args:
    name: A Hugging Face id.
    patterns: Globs for the files.
    beside: The folder from an earlier call, to get the same revision.
  """
  import huggingface_hub
  from huggingface_hub.utils import tqdm

  class Progress(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
      # What is in the cache already needs no bar.
      super().__init__(*args, **options | {'delay': 1})

  # Mirrors advise a timeout of decades, which overflows in the HTTP client.
  constants = huggingface_hub.constants
  constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 10**6)
  try:
    return pathlib.Path(
      huggingface_hub.snapshot_download(
        name,
        revision=beside.name if beside else None,
        allow_patterns=list(patterns),
        ignore_patterns=[f'*/{p}' for p in patterns if p != '*.jinja'],
        tqdm_class=Progress,
      )
    )
  except Exception as error:  # Its HTTP client's errors share no base class.
    raise FileNotFoundError(
      f'{name} is not a file or a folder, and Hugging Face did not give it: '
      + ' '.join(str(error).split())[:300]
    ) from None
