"""The values for cache tiers. test_rendered_pods.py runs a pod with them."""

import pytest

from support.chart_parts import MODEL, ROLES, mounted, parsed, refusal
from support.charts import render

CLAIM = {"persistentVolumeClaim": {"claimName": "prefixes"}}


@pytest.fixture(scope="module")
def tiered():
    disk = {"enabled": True, "sizeMib": 2000000, "volume": CLAIM}
    prefill = {"hostCacheMib": 1000000, "diskCache": disk, "peerCache": True}
    return render(values=MODEL | {"prefill": prefill, "decode": {"diskCache": {"enabled": True}}})


def test_each_role_has_its_own_tiers_and_volume(tiered):
    found = {}
    for role in ("prefill", "decode"):
        flags = parsed(tiered, role)
        mount, volume = mounted(tiered, role, str(flags["--disk-cache"]))
        assert not mount.get("readOnly")
        found[role] = flags["--host-cache-mib"], flags["--disk-cache-mib"], flags["--peer-cache"], volume
    assert found == {
        "prefill": (1000000, 2000000, "on", {"name": "disk-cache"} | CLAIM),
        "decode": (0, None, "off", {"name": "disk-cache", "emptyDir": {}}),
    }


def test_with_the_peer_cache_any_pod_may_call_any_other(tiered):
    for role in ("prefill", "decode"):
        (rule,) = tiered["NetworkPolicy", f"kvrelay-{role}"]["spec"]["ingress"]
        assert rule["ports"] == [{"port": 50051}]
        selectors = [tiered["Deployment", f"kvrelay-{each}"]["spec"]["selector"] for each in ROLES]
        assert [peer["podSelector"] for peer in rule["from"]] == selectors


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"router": {"hostCacheMib": 1}}, "router takes no hostCacheMib"),
        ({"decode": {"diskCache": {"sizeMib": "1Gi"}}}, "/decode/diskCache/sizeMib"),
        ({"podArgs": ["--peer-cache=on"]}, "set the role's peerCache"),
    ],
)
def test_a_value_that_cannot_work_is_refused(values, words):
    assert words in refusal(MODEL | values)
