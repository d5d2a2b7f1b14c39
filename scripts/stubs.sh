#!/usr/bin/env bash
# Regenerates the Python stubs in protos/. With --check, fails instead if they don't match the .proto files.
set -euo pipefail
out=protos
if [[ "${1:-}" == --check ]]; then
  out=$(mktemp -d)
  trap 'rm -rf "$out"' EXIT
fi
python -m grpc_tools.protoc -I protos --python_out="$out" --grpc_python_out="$out" \
  --mypy_out="quiet:$out" --mypy_grpc_out="quiet:$out" protos/kvrelay_protos/v1/*.proto
diff --recursive --brief --exclude='*.proto' --exclude='__*' protos "$out" ||
  { echo "The stubs don't match the protos. Run: make stubs" >&2; exit 1; }
