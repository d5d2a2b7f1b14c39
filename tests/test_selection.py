from support.selection import SLOW_PATHS, TESTS


def test_every_slow_path_exists():
    """A slow file that was renamed would otherwise join the quick tests unnoticed."""
    assert [path for path in SLOW_PATHS if not (TESTS / path).exists()] == []
