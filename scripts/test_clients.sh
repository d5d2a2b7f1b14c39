#!/usr/bin/env bash
# Installs other people's clients for `make test-models`, in an environment of their own.
set -euo pipefail
cd "$(dirname "$0")/.."
lists=tests/real_models/clients
into=$PWD/.venv/clients

[ -x "$into/bin/pip" ] || .venv/bin/python -m venv "$into"
"$into/bin/pip" install --quiet --requirement $lists/requirements.txt

# Vercel's AI SDK needs Node.js 22, and Debian's is older.
if [ ! -x "$into/node/bin/node" ] && command -v micromamba >/dev/null; then
  micromamba create --quiet --yes --prefix "$into/node" --channel conda-forge nodejs=22
fi
export PATH=$into/node/bin:$PATH
command -v npm >/dev/null || { echo "Install micromamba, or Node.js 22 or later." >&2 && exit 1; }
cp $lists/package.json "$into/"
npm install --prefix "$into" --engine-strict --ignore-scripts --no-package-lock --no-audit --no-fund --loglevel=error
ln -sf "$(realpath "$(command -v node)")" "$into/bin/node"
