"""Ships gin/ inside the package. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
  packages=[*find_packages(include=['jaxlm*']), 'jaxlm.configs'],
  package_dir={'jaxlm.configs': 'gin'},
)
