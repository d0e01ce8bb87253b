"""The training loop, its tasks, schedules and logs."""

from jaxlm.training import lr_schedules, trainer_lib
from jaxlm.training.callbacks import TrainingStepCallback
from jaxlm.training.history import History
from jaxlm.training.loop import Loop
from jaxlm.training.objectives import DPO, GRPO, SFT, MeanReward
from jaxlm.training.rewards import exact_match
from jaxlm.training.rollouts import Rollouts, rollout_inputs
from jaxlm.training.tasks import EvalTask, TrainTask
from jaxlm.transforms.lora import LoRA
