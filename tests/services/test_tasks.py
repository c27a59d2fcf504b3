"""Background tasks never fail in silence."""

import asyncio
import gc
import weakref

import pytest

from draftwire_serving.tasks import in_background, run_together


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


@pytest.mark.parametrize("failing", ["main", "helper", "background"])
async def test_a_failure_is_freed_without_a_collection(failing):
    class TrackedError(Exception):
        pass

    async def fail_tracked():
        raise TrackedError

    async def run():
        if failing == "background":
            async with in_background(fail_tracked()):
                await asyncio.sleep(0)
        jobs = [fail_tracked(), asyncio.Event().wait()]
        await run_together(*(jobs if failing == "main" else reversed(jobs)))

    gc.disable()
    try:
        try:
            await run()
        except TrackedError as error:
            reference = weakref.ref(error)
        await asyncio.sleep(0)
        assert reference() is None
    finally:
        gc.enable()
