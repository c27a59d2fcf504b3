"""The service's side of the process boundary."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from google.rpc.status_pb2 import Status

from draftwire.errors import RequestError
from draftwire_engine.errors import StartupError
from draftwire_engine.watchdog import StepWatchdog
from draftwire_speculation.windows import Windows
from draftwire_verifier.core.records import NewRequest, StepOutput
from draftwire_verifier.process import messages
from draftwire_verifier.process.launch import LaunchedEngine


class EngineClient:
    """Sends the engine its commands without ever waiting for it, and reads its outputs."""

    def __init__(
        self, outputs: asyncio.StreamReader, commands: asyncio.StreamWriter, watchdog: StepWatchdog
    ) -> None:
        self.watchdog = watchdog
        self._messages = messages.read_messages(outputs)
        self._commands = commands
        self._compiling: dict[int, asyncio.Future[bytes | None]] = {}

    async def ready(self) -> messages.EngineReady:
        """Waits until the target is loaded."""
        message = await self._next_message()
        assert isinstance(message, messages.EngineReady)
        return message

    async def run(self, on_output: Callable[[StepOutput], None]) -> None:
        """Passes on the engine's outputs. It ends only by raising, when the engine fails."""
        while True:
            match await self._next_message():
                case StepOutput() as output:
                    on_output(output)
                case messages.GrammarCompiled(request_id, error_status):
                    result = self._compiling.get(request_id)
                    if result and not result.done():
                        result.set_result(error_status)

    async def _next_message(self) -> object:
        message = await anext(self._messages, messages.EngineFailed("the engine's process ended"))
        if isinstance(message, messages.EngineFailed):
            # The engine has logged any traceback.
            raise StartupError(message.reason)
        return message

    async def compile_grammar(self, request_id: int, lark: str, output: list[int]) -> None:
        """Has the engine compile the grammar of a request that will follow, or raises why it cannot."""
        self._compiling[request_id] = asyncio.get_running_loop().create_future()
        self._send(messages.CompileGrammar(request_id, lark, output))
        try:
            error_status = await self._compiling[request_id]
        finally:
            del self._compiling[request_id]
        if error_status and (error := RequestError.from_status(Status.FromString(error_status))):
            raise error

    def add(self, request: NewRequest) -> None:
        self._send(request)

    def offer_windows(self, windows: Windows) -> None:
        self._send(windows)

    def stop_waiting(self, request_id: int) -> None:
        self._send(messages.StopWaiting(request_id))

    def cancel(self, request_id: int) -> None:
        self._send(messages.Cancel(request_id))

    def _send(self, message: object) -> None:
        if not self._commands.is_closing():
            self._commands.write(messages.frame(message))


@asynccontextmanager
async def connected(engine: LaunchedEngine) -> AsyncIterator[EngineClient]:
    """Talks to the engine until the block ends, and then ends the engine."""
    outputs, outputs_writer = await asyncio.open_connection(sock=engine.channel.outputs)
    _, commands = await asyncio.open_connection(sock=engine.channel.commands)
    try:
        yield EngineClient(outputs, commands, engine.channel.watchdog)
    finally:
        commands.transport.abort()
        outputs_writer.transport.abort()
        await asyncio.to_thread(engine.wait_for_exit)
