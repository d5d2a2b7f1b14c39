#!/usr/bin/env bash
# Installs the programs that the tests drive, where they are missing and this machine has the means.
set -euo pipefail
cd "$(dirname "$0")/.."
have() { command -v "$1" >/dev/null; }

if ! have grpcurl && have micromamba; then
  micromamba create --quiet --yes --prefix "$PWD/.venv/tools" --channel conda-forge grpcurl
  ln -sf ../tools/bin/grpcurl .venv/bin/grpcurl
fi
if ! have chromium && have apt-get && [[ $EUID == 0 ]]; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium >/dev/null
fi

# The kernels must also compile with the oldest Triton that they support.
[ -d .venv/triton-3.6 ] || .venv/bin/pip install --quiet --no-deps --target .venv/triton-3.6 triton==3.6.0
