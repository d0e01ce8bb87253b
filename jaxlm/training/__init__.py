"""The training loop, its tasks, schedules and logs."""

from jaxlm.training import lr_schedules, trainer_lib
from jaxlm.training.callbacks import TrainingStepCallback
from jaxlm.training.history import History
from jaxlm.training.loop import Loop
from jaxlm.training.tasks import EvalTask, TrainTask
