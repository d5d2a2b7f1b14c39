"""With no network: installs build/gpu-bundle and kvrelay beside this Python's torch, and runs the GPU check.

Its arguments go to the check. It installs into build/gpu-env, and changes none of this Python's packages.
"""

import hashlib
import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUNDLE, ENVIRONMENT = ROOT / "build/gpu-bundle", ROOT / "build/gpu-env"
PYTHON = ENVIRONMENT / "bin/python"
FOR_A_REHEARSAL = ENVIRONMENT / "rehearsal"  # a NumPy that Triton 3.6's interpreter can use


def main() -> None:
    os.chdir(ROOT)
    if not (wheels := sorted(BUNDLE.glob("*.whl"))):
        sys.exit(f"{BUNDLE} has no wheels. Run `make gpu-bundle` where there is a network, and copy it here.")
    stamp, fingerprint = ENVIRONMENT / "installed", _fingerprint(wheels)
    if not stamp.exists() or stamp.read_text() != fingerprint:
        print(f"Installing into {ENVIRONMENT} and compiling the C++ kernels.", flush=True)
        _install(wheels)
        stamp.write_text(fingerprint)
    if "--rehearse" in sys.argv:
        paths = [str(FOR_A_REHEARSAL), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.execv(PYTHON, [str(PYTHON), "-m", "benchmarks.gpu", *sys.argv[1:]])


def _fingerprint(wheels: list[Path]) -> str:
    """Of what needs a new install when it changes. Python files are used where they lie."""
    digest = hashlib.sha256(repr([sys.executable, sys.version, wheels]).encode())
    for path in [ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", *sorted(ROOT.glob("csrc/**/*.*"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _install(wheels: list[Path]) -> None:
    venv.create(ENVIRONMENT, clear=True, symlinks=True)
    # Not --system-site-packages, which would miss this Python's packages if it is a virtual environment too.
    # They come after the new environment's own, so the bundle's versions win.
    own = Path(sysconfig.get_path("purelib", "venv", {"base": str(ENVIRONMENT)}))
    folders = [*site.getsitepackages(), *filter(None, [site.ENABLE_USER_SITE and site.getusersitepackages()])]
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders]
    (own / "zz_machine.pth").write_text("".join(lines))
    _pip("the bundle", *wheels)
    _pip("the rehearsal's NumPy", f"--target={FOR_A_REHEARSAL}", *BUNDLE.glob("rehearsal/*.whl"))
    needs = "kvrelay, which needs a C++20 compiler, Python's headers, CMake, scikit-build-core and nanobind"
    _pip(needs, "--no-build-isolation", "--editable", ROOT)


def _pip(what: str, *arguments: str | Path) -> None:
    options = ["--quiet", "--no-index", "--no-deps", "--ignore-installed", "--no-compile"]
    if subprocess.run([PYTHON, "-m", "pip", "install", *options, *arguments]).returncode:
        sys.exit(f"pip could not install {what}")


if __name__ == "__main__":
    main()
