"""`python -m jaxlm.trainer`: `jaxlm train` with the flags of Trax's trainer."""

import os
import time

from absl import app, flags, logging

from jaxlm import cli


def _define(values: flags.FlagValues) -> None:
  for name, text in {
    'output_dir': 'The run folder; by default, a new one in ~/jaxlm.',
    'model': 'Binds train.model.',
    'dataset': 'Binds data_streams.dataset_name.',
    'data_dir': 'Binds data_streams.data_dir.',
    'gpu_cluster_chief_ip': 'The address of host 0, if there are several.',
    'gpu_cluster_port': 'Its port.',
    'gpu_cluster_n_hosts': 'How many there are.',
    'gpu_cluster_host_id': "This one's number.",
    'log_level': 'Has no effect.',
  }.items():
    flags.DEFINE_string(name, None, text, values)
  for name, text in {
    'jax_debug_nans': 'Raise where a NaN first appears.',
    'disable_jit': 'Run one operation at a time.',
    'use_tpu': 'Has no effect: JAX finds a TPU itself.',
  }.items():
    flags.DEFINE_boolean(name, False, text, values)
  flags.DEFINE_multi_string('config_file', [], 'A gin file.', values)
  flags.DEFINE_multi_string('config', [], 'A gin binding.', values)


def _main(argv: list[str]) -> None:
  if len(argv) > 1:
    raise app.UsageError(f'Expected only flags, not {argv[1]!r}.')
  given = flags.FLAGS
  logging.set_verbosity(logging.WARNING)  # app.run lets libraries chatter.
  bindings = [*given.config]
  if given.model:
    bindings.append(f'train.model = @{given.model}')
  if given.dataset:
    bindings.append(f'data_streams.dataset_name = {given.dataset!r}')
  if given.data_dir:
    bindings.append(f'data_streams.data_dir = {given.data_dir!r}')
  folder = given.output_dir or time.strftime('~/jaxlm/%Y%m%d_%H%M%S')
  options = {'output-dir': folder}
  if address := given.gpu_cluster_chief_ip:
    if not given.output_dir:
      raise app.UsageError('Several hosts need one --output_dir.')
    options['coordinator'] = f'{address}:{given.gpu_cluster_port or 5005}'
    options['n-hosts'] = given.gpu_cluster_n_hosts or 1
    options['host-id'] = given.gpu_cluster_host_id or 0
  if given.jax_debug_nans:
    os.environ['JAX_DEBUG_NANS'] = '1'
  if given.disable_jit:
    os.environ['JAX_DISABLE_JIT'] = '1'
  cli.run(
    [
      'train',
      *(f'--{name}={value}' for name, value in options.items()),
      *(word for binding in bindings for word in ('-p', binding)),
      '--',
      *given.config_file,
    ]
  )


if __name__ == '__main__':
  _define(flags.FLAGS)
  app.run(_main)
