#!/usr/bin/env bash
# Installs the programs that the tests drive, where they are missing and this machine has the means.
set -euo pipefail
cd "$(dirname "$0")/.."
have() { command -v "$1" >/dev/null; }

declare -A packages=([grpcurl]=grpcurl [helm]=kubernetes-helm [kube-apiserver]=kubernetes-server [etcd]=etcd)
for program in "${!packages[@]}"; do
  if ! have "$program" && have micromamba; then
    micromamba create --quiet --yes --prefix "$PWD/.venv/tools/$program" --channel conda-forge "${packages[$program]}"
    ln -sf "../tools/$program/bin/$program" .venv/bin/
  fi
done
if ! have chromium && have apt-get && [[ $EUID == 0 ]]; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium >/dev/null
fi
# conda-forge's prometheus has no promtool. Debian's is only unpacked, so that it starts no service.
if ! have promtool && have apt-get; then
  [[ $EUID != 0 ]] || apt-get update -qq
  mkdir -p .venv/tools/prometheus
  (cd .venv/tools/prometheus && apt-get download -qq prometheus && dpkg --extract prometheus_*.deb .)
  ln -sf ../tools/prometheus/usr/bin/promtool .venv/bin/
fi

# The kernels must also compile with the oldest Triton that they support.
[ -d .venv/triton-3.6 ] || .venv/bin/pip install --quiet --no-deps --target .venv/triton-3.6 triton==3.6.0
