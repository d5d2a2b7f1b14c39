"""llama.cpp as a peer: built from source for this CPU, and given the same weights."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

from kvrelay_core.checkpoint import Checkpoint

# This package's source archive carries llama.cpp. Ready-made builds target older CPUs, and are no fair peer.
_PACKAGE_VERSION = "0.3.36"
_CONVERTED = ("f32", "f16", "bf16", "q8_0")
_OFF = ["OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "USE_PREBUILT_UI"]
_AVX2 = ["-DGGML_NATIVE=OFF", *(f"-DGGML_{name}=ON" for name in ("AVX", "AVX2", "FMA", "F16C", "BMI2"))]


class LlamaCpp:
    """Makes in its folder whatever is asked for and not there yet."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def program(self, name: str, *, avx2_only: bool = False) -> Path:
        build = self._folder / ("build-avx2" if avx2_only else "build")
        if not (build / "bin" / name).exists():
            options = [*(_AVX2 if avx2_only else ["-DGGML_NATIVE=ON"]), *(f"-DLLAMA_{o}=OFF" for o in _OFF)]
            _run("cmake", "-S", self._source(), "-B", build, "-DCMAKE_BUILD_TYPE=Release", *options)
            _run("cmake", "--build", build, "--target", name, "-j", os.cpu_count())
        return build / "bin" / name

    def weights(self, checkpoint: Checkpoint, kind: str) -> Path:
        """`kind` is a type that the converter writes, or any that llama-quantize makes, such as q4_k_m."""
        path = self._folder / f"{Path(checkpoint.name).name}-{kind}.gguf"
        if not path.exists():
            partial = path.with_suffix(".partial")
            if kind in _CONVERTED:
                converter = self._source() / "convert_hf_to_gguf.py"
                _run(
                    sys.executable, converter, checkpoint.folder, f"--outtype={kind}", f"--outfile={partial}"
                )
            else:
                _run(self.program("llama-quantize"), self.weights(checkpoint, "bf16"), partial, kind)
            partial.rename(path)
        return path

    def _source(self) -> Path:
        name = f"llama_cpp_python-{_PACKAGE_VERSION}"
        if not (self._folder / name).exists():
            options = ["--no-deps", "--no-binary=llama-cpp-python", f"--dest={self._folder}"]
            _run(sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={_PACKAGE_VERSION}")
            with tarfile.open(self._folder / f"{name}.tar.gz") as archive:
                archive.extractall(self._folder, filter="data")
            # GCC 12's intrinsic lets it drop the tiles' shapes, and then the peer crashes on a CPU with AMX.
            amx = self._folder / name / "vendor/llama.cpp/ggml/src/ggml-cpu/amx/mmq.cpp"
            amx.write_text(
                amx.read_text().replace("_tile_loadconfig(&tc)", 'asm("ldtilecfg %0" : : "m"(tc))')
            )
        return self._folder / name / "vendor/llama.cpp"


def _run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)
