"""The main races as one table, with the hardware's limits, and as a chart."""

import functools
import sys

import racing


@functools.cache
def _limit(kind, size):
  return max(racing.ask(sys.executable, f'limits.py {kind} {size}')[0])


def _share(contestant):
  """Of the rate that reading the weights, or else the products, would allow."""
  if contestant.work is None:
    return ''
  n_bytes, n_operations, dtype = contestant.work
  seconds = n_operations / _limit('multiply', dtype)
  # A few megabytes stay in the processor's cache, and so are read faster.
  megabytes = 12 if 0 < n_bytes < 2e7 and n_bytes > n_operations else 500
  seconds = max(seconds, n_bytes / _limit('read', megabytes))
  return f'{contestant.median * seconds:.0%}'


def table(races):
  print('\n| Contestant | Median (range) | Peak MB | Of the limit | Against |')
  print('|---' * 5 + '|')
  for title, contestants in races:
    print(f'| **{title}** | | | | |')
    for c in contestants:
      cells = c.name, c.figures, f'{c.megabytes:,.0f}', _share(c)
      print(f'| {" | ".join(cells)} | {", ".join(c.notes)} |')
  reads = (f'{_limit("read", n) / 1e9:.0f} GB/s of {n} MB' for n in (500, 12))
  products = (
    f'{_limit("multiply", dtype) / 1e9:,.0f} in {dtype}'
    for dtype in ('float32', 'bfloat16', 'int8')
  )
  print(f'\nLimits: {", ".join(reads)}; GOP/s {", ".join(products)}.')


def chart(races, path):
  from matplotlib import pyplot

  n_lines = -(-len(races) // 2)
  figure, panels = pyplot.subplots(
    n_lines, 2, figsize=(12, 2.3 * n_lines), layout='constrained'
  )
  for panel, (title, contestants) in zip(panels.flat, races, strict=False):
    bars = panel.barh(
      [c.name for c in contestants],
      [c.median for c in contestants],
      xerr=[
        [c.median - min(c.readings) for c in contestants],
        [max(c.readings) - c.median for c in contestants],
      ],
      color=[
        'C0' if c.python == sys.executable else '0.7' for c in contestants
      ],
    )
    panel.bar_label(bars, fmt='{:,.0f}', padding=3)
    panel.set_title(title, fontsize=10)
    panel.set_xmargin(0.15)
    panel.invert_yaxis()
    panel.spines[['top', 'right']].set_visible(False)
  figure.savefig(path, dpi=80)
