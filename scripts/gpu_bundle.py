"""Gathers into build/gpu-bundle the wheels that an offline GPU machine lacks, or may have too old."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUNDLE = ROOT / "build/gpu-bundle"

# What a machine that is set up for PyTorch and transformers has. All else that kvrelay needs is gathered.
ON_THE_MACHINE = {
    *("torch", "triton", "numpy", "huggingface_hub", "safetensors", "tokenizers", "jinja2"),
    *("prometheus-client", "psutil", "rich", "typer", "uvloop", "xxhash"),
}
FOR_THE_TESTS = {"pytest-asyncio", "compressed-tensors"}
# These need torch, NumPy or pytest, which pip would fetch too. So their other needs are named here.
WITHOUT_NEEDS = {"gguf": [], "pytest-asyncio": [], "compressed-tensors": ["loguru"]}
# Triton 3.6's interpreter fails on a later NumPy. Only a rehearsal uses either.
FOR_A_REHEARSAL = "numpy>=2,<2.4"
# pip takes only the tags that it is given. llguidance has no wheel below 2_31.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 32))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="the machine's")
    parser.add_argument("--max-mib", type=float, default=64, help="for the bundle and the checkout together")
    args = parser.parse_args()
    with_needs, alone = requirements()
    BUNDLE.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUNDLE.parent) as scratch:  # so that a failure leaves no half bundle
        folder = Path(scratch, "bundle")
        _download(args.python_version, folder, *with_needs)
        _download(args.python_version, folder, "--no-deps", *alone)
        _download(args.python_version, folder / "rehearsal", FOR_A_REHEARSAL)
        wheels, checkout = _mib(list(folder.rglob("*.whl"))), _mib(_checkout_files())
        sizes = f"{wheels:.1f} MiB of wheels and {checkout:.1f} MiB of source"
        if wheels + checkout > args.max_mib:
            sys.exit(f"{sizes} are more than --max-mib {args.max_mib:g}")
        shutil.rmtree(BUNDLE, ignore_errors=True)
        folder.rename(BUNDLE)
    print(f"{sizes}. Copy the checkout with {BUNDLE.relative_to(ROOT)}, and run `make gpu-check` there.")


def requirements() -> tuple[list[str], list[str]]:
    """Those to fetch with all that they need, and those to fetch alone, at the project's own bounds."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [each for each in project["dependencies"] if _name(each) not in ON_THE_MACHINE]
    wanted += [each for each in project["optional-dependencies"]["dev"] if _name(each) in FOR_THE_TESTS]
    alone = [each for each in wanted if _name(each) in WITHOUT_NEEDS]
    needs = [need for each in alone for need in WITHOUT_NEEDS[_name(each)]]
    return [each for each in wanted if each not in alone] + needs, alone


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def _download(python_version: str, folder: Path, *arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={folder}"]
    command += ["--implementation=cp", f"--python-version={python_version}"]
    if subprocess.run([*command, *(f"--platform={each}" for each in PLATFORMS), *arguments]).returncode:
        sys.exit(f"pip could not download {' '.join(arguments)}")


def _checkout_files() -> list[Path]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    paths = (ROOT / name for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0"))
    return [path for path in paths if path.is_file()]


def _mib(files: list[Path]) -> float:
    return sum(path.stat().st_size for path in files) / 2**20


if __name__ == "__main__":
    main()
