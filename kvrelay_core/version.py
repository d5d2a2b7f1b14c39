"""Which kvrelay this is, and which others it can work with."""

from importlib import metadata

# Raise it in each release in which routers or pods could misread those of the last. The first release sent no
# number, and counts as 1.
POD_PROTOCOL = 2
FIRST_POD_PROTOCOL = 1


def version() -> str:
    return metadata.version("kvrelay")


def protocol_mismatch(pod: object, caller: object) -> str:
    return (
        f"the pod speaks pod protocol {pod}, and its caller {caller}; "
        "run one release of kvrelay on all routers and pods"
    )
