import os
import subprocess
import sys

from kvrelay_core.page_hash import PageHashes


def test_an_equal_page_after_a_different_one_has_another_hash():
    first, second, third = (PageHashes(tokens, 2) for tokens in ([1, 2, 7, 7], [2, 1, 7, 7], [1, 2, 7, 8]))
    assert first[1] != second[1]
    assert (first[0] == third[0], first[1] == third[1]) == (True, False)


def test_hashes_are_the_same_in_every_process():
    code = "from kvrelay_core.page_hash import PageHashes; print(PageHashes([1, 2, 3, 4], 2)[1].hex())"
    for seed in ("1", "2"):
        output = subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        assert output.decode().strip() == PageHashes((1, 2, 3, 4), 2)[1].hex()
