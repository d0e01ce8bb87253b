"""Optional dependencies."""

import importlib
import os
from typing import Any


def require(module: str, extra: str | None = None) -> Any:
  """Imports `module`, or says which extra installs it."""
  if module == 'tensorflow':
    os.environ.setdefault('TF_CPP_MIN_LOG_LEVEL', '2')
  try:
    return importlib.import_module(module)
  except ModuleNotFoundError as error:
    raise ImportError(
      f'This needs {error.name}, which is not installed. Install jaxlm with '
      f"its extra: pip install 'jaxlm[{extra or module}]'."
    ) from None
