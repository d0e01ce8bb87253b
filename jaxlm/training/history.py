"""The metrics of a run so far."""


class History:
  """Lists of (step, value), by mode ('train' or 'eval') and by name."""

  def __init__(self) -> None:
    self._values: dict[str, dict[str, list[tuple[int, float]]]] = {}

  def append(self, mode: str, metric: str, step: int, value: float) -> None:
    self._values.setdefault(mode, {}).setdefault(metric, []).append(
      (step, value)
    )

  def get(self, mode: str, metric: str) -> list[tuple[int, float]]:
    """Takes a name such as 'metrics/loss' or 'training/learning_rate'."""
    return list(self._values.get(mode, {}).get(metric, ()))

  def clear(self) -> None:
    self._values.clear()

  @property
  def modes(self) -> list[str]:
    return sorted(self._values)

  def metrics_for_mode(self, mode: str) -> list[str]:
    return sorted(self._values.get(mode, ()))
