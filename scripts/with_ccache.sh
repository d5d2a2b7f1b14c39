#!/usr/bin/env bash
# Runs a command that builds the package in the current folder. If ccache is installed, C++ files that have
# been compiled before, here or in a copy of this folder, are not compiled again.
set -euo pipefail
if ccache=$(command -v ccache); then
  # Copies share results only if the compiler sees the same relative paths, so the build goes inside.
  export CMAKE_CXX_COMPILER_LAUNCHER=$ccache SKBUILD_BUILD_DIR=build/core
  CCACHE_BASEDIR=$(pwd -P)
  export CCACHE_BASEDIR
  rm -rf "$SKBUILD_BUILD_DIR" # CMake would remember the last build's temporary paths
fi
exec "$@"
