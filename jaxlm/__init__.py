"""Language models from pure layers, where eval equals predict.

Submodules load on first use, so `import jaxlm` costs nothing.
"""

import importlib
import importlib.util
from typing import Any

_MODULES = {
  'load': 'inference.loading',
  'LanguageModel': 'inference.language_model',
}


def __getattr__(name: str) -> Any:
  if name in _MODULES:
    # The import registers layers, which a finalized gin config would refuse.
    with importlib.import_module('jaxlm.config').isolated():
      return getattr(importlib.import_module(f'jaxlm.{_MODULES[name]}'), name)
  if name == 'lr':  # Trax's short name.
    return importlib.import_module('jaxlm.supervised.lr_schedules')
  if name.isidentifier() and importlib.util.find_spec(f'jaxlm.{name}'):
    return importlib.import_module(f'jaxlm.{name}')
  raise AttributeError(f"module 'jaxlm' has no attribute {name!r}")
