"""Background tasks never fail in silence."""

import asyncio

import pytest

from draftwire_serving.tasks import in_background


async def fail():
    raise KeyError


async def test_a_failed_jobs_error_is_raised_when_the_block_ends():
    with pytest.raises(KeyError):
        async with in_background(asyncio.Event().wait(), fail()):
            await asyncio.sleep(0)


async def test_the_blocks_own_error_comes_first():
    async def block():
        async with in_background(fail()):
            await asyncio.sleep(0)
            raise IndexError

    with pytest.raises(IndexError):
        await block()
