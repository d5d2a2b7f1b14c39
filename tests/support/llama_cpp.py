"""llama.cpp's source tree, whose converter and vocabulary files are oracles that need no build."""

from pathlib import Path


def source():
    folder = Path(__file__).parents[2] / ".venv/tools/llama.cpp"
    assert folder.is_dir(), f"{folder} is missing; scripts/test_tools.sh fetches it"
    return folder


def chat_templates():
    """The published templates that it keeps for its own tests, by name."""
    return {path.stem: path.read_text() for path in sorted((source() / "models/templates").glob("*.jinja"))}
