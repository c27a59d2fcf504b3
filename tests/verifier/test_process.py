"""The verifier as it is deployed: a service, and its engine in a child process."""

import signal
from contextlib import contextmanager

import grpc
import psutil

from draftwire_cli.pair import Service, free_address
from tests.support.services import verifier_config
from tests.support.tiny import PROMPT
from tests.verifier.test_verify_batch import GREEDY, LENGTH, calling, start


@contextmanager
def forked(target, **settings):
    """Yields the service, its engine's process and its log."""
    log = []
    config = verifier_config(target, listen=free_address(), **settings)
    with Service(config, "warning", on_log=log.append) as service:
        service.wait_ready()
        (engine,) = psutil.Process(service.process.pid).children()
        yield service, engine, log


async def test_a_dead_engine_fails_the_service_and_its_generations_clearly(target):
    with forked(target, grace_period=60) as (service, engine, log):
        async with calling(service) as caller:
            await caller.open(start(1))
            engine.kill()
            await caller.until(lambda: caller.errors)
        assert service.process.wait(30) == 1
    error = caller.errors[1]
    assert (error.code, error.retry_after) == (grpc.StatusCode.UNAVAILABLE, None)
    assert "the engine's process ended" in "".join(log)
    assert "SIGKILL" in "".join(log)


def test_not_even_a_stuck_engine_outlives_a_killed_service(target):
    with forked(target) as (service, engine, _):
        engine.suspend()
        service.process.kill()
        _, alive = psutil.wait_procs([engine], timeout=10)
        survivors = [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
        for process in survivors:
            process.kill()
    assert not survivors


async def test_the_engine_serves_the_drain_though_the_signal_reaches_it_too(target, oracle):
    with forked(target, grace_period=30) as (service, engine, log):
        async with calling(service) as caller:
            await caller.send(heartbeat_interval={"nanos": 10**8})
            await caller.open(start(1))
            engine.send_signal(signal.SIGTERM)
            service.process.send_signal(signal.SIGTERM)
            await caller.until(lambda: caller.messages[-1].heartbeat.stopping)
            await caller.finish()
        assert service.process.wait(30) == 0
    assert caller.outputs[1] == oracle.generate(PROMPT, LENGTH, **GREEDY)
    assert (engine.is_running(), log) == (False, [])
