import pytest

from kvrelay.process.launcher import share_cores


@pytest.mark.parametrize(
    ("pods", "cores", "usable", "threads", "expected"),
    [
        (2, [0, 1], 2, None, [(1, [0]), (1, [1])]),
        (2, [2, 3, 5, 6, 7], 5, None, [(3, [2, 3, 5]), (2, [6, 7])]),
        (3, [0, 1], 2, None, [(1, None)] * 3),
        (2, [0, 1], 2, 2, [(2, None)] * 2),
        (2, list(range(64)), 4, None, [(2, None)] * 2),
    ],
)
def test_pods_get_disjoint_cores_where_they_can(pods, cores, usable, threads, expected):
    assert [(share.threads, share.cores) for share in share_cores(pods, cores, usable, threads)] == expected
