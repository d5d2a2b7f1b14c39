#!/usr/bin/env bash
# Generates the Python stubs of protos/ into a folder. Usage: stubs.sh OUT, with the dev extra on PATH.
set -euo pipefail
python -m grpc_tools.protoc -I protos --python_out="$1" --grpc_python_out="$1" \
  --mypy_out="quiet:$1" --mypy_grpc_out="quiet:$1" protos/kvrelay_protos/v1/*.proto
