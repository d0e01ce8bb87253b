"""The metrics of a run so far."""


class History:
  """The metrics that a `Loop` has logged, as `loop.history`.

  It has a list of (step, value) for each mode, 'train' or 'eval', and each
  name.
  """

  def __init__(self) -> None:
    self._values: dict[str, dict[str, list[tuple[int, float]]]] = {}

  def append(self, mode: str, metric: str, step: int, value: float) -> None:
    """Records a metric's value at a step."""
    self._values.setdefault(mode, {}).setdefault(metric, []).append(
      (step, value)
    )

  def get(self, mode: str, metric: str) -> list[tuple[int, float]]:
    """Returns the (step, value) pairs of a metric, or [] if there are none.

    `metric` is a name such as 'metrics/loss' or 'training/learning_rate'.
    """
    return list(self._values.get(mode, {}).get(metric, ()))

  def clear(self) -> None:
    """Forgets all the values."""
    self._values.clear()

  @property
  def modes(self) -> list[str]:
    """The modes that have any values, sorted."""
    return sorted(self._values)

  def metrics_for_mode(self, mode: str) -> list[str]:
    """Returns the names of the metrics that a mode has, sorted."""
    return sorted(self._values.get(mode, ()))
