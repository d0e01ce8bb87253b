#!/usr/bin/env bash
# Trains the copy configs that are named, by default all, and keeps the weights.
set -euo pipefail
here=$(dirname "$0")
runs=$(mktemp -d)
trap 'rm -r "$runs"' EXIT

for name in ${@:-reformer_copy terraformer_copy terraformer_copy_self_attn terraformer_purelsh_copy}; do
  python -m jaxlm train "$name.gin" "$here/narrow.gin" --output-dir "$runs/$name"
  python -c 'import sys, jaxlm; jaxlm.load(sys.argv[1]).model().save_to_file(sys.argv[2])' \
    "$runs/$name" "$here/$name.safetensors"
done
