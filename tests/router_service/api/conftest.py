import pytest


@pytest.fixture
async def router(cluster):
    return await cluster.router(await cluster.pod("decode"))
