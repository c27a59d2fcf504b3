"""The engine's side of the process boundary: loads the target, and runs the core on its messages."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import secrets
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

import grpc

from draftwire.errors import RequestError
from draftwire_engine.distributed import Followers
from draftwire_engine.errors import StartupError
from draftwire_engine.grammar import Grammar
from draftwire_serving.config import VerifierConfig
from draftwire_speculation.windows import Windows
from draftwire_verifier import rank
from draftwire_verifier.core.engine import Engine
from draftwire_verifier.core.records import NewRequest
from draftwire_verifier.loading import Preflight, build_engine, load_target
from draftwire_verifier.process import messages
from draftwire_verifier.process.launch import EngineChannel

logger = logging.getLogger(__name__)


class EngineHost:
    """Runs the engine on the calling thread, and reads its commands on another."""

    def __init__(
        self,
        config: VerifierConfig,
        channel: EngineChannel,
        on_closed: Callable[[], None] = lambda: None,
        preflight: Preflight | None = None,
    ) -> None:
        self.engine: Engine | None = None
        self._config = config
        self._channel = channel
        self._on_closed = on_closed
        self._preflight = preflight
        self._is_closed = False
        self._send_lock = threading.Lock()
        self._followers = ExitStack()
        self._grammars: dict[int, Grammar] = {}
        self._compiling: dict[int, asyncio.Task[None]] = {}

    def run(self, freeze_heap: bool = False) -> None:
        """Returns once the service has closed the channel.

        With `freeze_heap`, the objects of loading are hidden from the garbage collector. A full
        collection over torch's and transformers' objects would stall a pass.
        """
        reader = threading.Thread(target=lambda: asyncio.run(self._read()), name="commands")
        reader.daemon = True
        reader.start()
        try:
            engine = self._load()
            if freeze_heap:
                gc.freeze()
            if not self._is_closed:
                engine.run()
        except StartupError as error:
            self._send(messages.EngineFailed(str(error)))
        except Exception as error:
            logger.exception("The engine failed.")
            self._send(messages.EngineFailed(f"the engine failed with {type(error).__name__}"))
        reader.join()
        self._channel.outputs.close()

    def _load(self) -> Engine:
        self._target = load_target(self._config, self._start_followers(), self._preflight)
        engine = build_engine(self._target, self._send, self._channel.watchdog)
        self.engine = engine
        ready = messages.EngineReady(
            self._target.info.SerializeToString(),
            self._target.tokenizer_files,
            self._target.banned_ids,
            engine.scheduler.cost_model,
        )
        self._send(ready)
        return engine

    def _start_followers(self) -> Followers | None:
        """Starts the tensor-parallel ranks above 0, if any. The service fails when one of them exits."""
        if self._config.tensor_parallel == 1:
            return None
        followers = Followers(
            rank.__name__,
            self._config.tensor_parallel - 1,
            lambda error: self._send(messages.EngineFailed(str(error))),
        )
        return self._followers.enter_context(followers)

    def _send(self, message: object) -> None:
        data = messages.frame(message)
        # If the service has gone, the reader sees that too, and stops the engine.
        with self._send_lock, suppress(OSError):
            self._channel.outputs.sendall(data)
        # If the service's process shares this core, what it has to send is the more urgent work.
        os.sched_yield()

    async def _read(self) -> None:
        reader, writer = await asyncio.open_connection(sock=self._channel.commands)
        try:
            async for message in messages.read_messages(reader):
                self._apply(message)
        finally:
            writer.close()
            self._is_closed = True
            if self.engine:
                self.engine.stop()
            self._followers.close()
            self._on_closed()

    def _apply(self, message: object) -> None:
        assert self.engine, "the service sends nothing before the engine is ready"
        match message:
            case Windows():
                self.engine.offer_windows(message)
            case NewRequest():
                if not self._config.prefix_caching:
                    # No other request can have this salt, so none shares its blocks.
                    message = replace(message, cache_salt=secrets.token_hex(16))
                self.engine.add(message, self._grammars.pop(message.request_id, None))
            case messages.CompileGrammar():
                self._compiling[message.request_id] = asyncio.create_task(self._compile(message))
            case messages.StopWaiting(request_id):
                self.engine.stop_waiting(request_id)
            case messages.Cancel(request_id):
                if compiling := self._compiling.pop(request_id, None):
                    compiling.cancel()
                self._grammars.pop(request_id, None)
                self.engine.cancel([request_id])

    async def _compile(self, message: messages.CompileGrammar) -> None:
        error_status = None
        try:
            self._grammars[message.request_id] = await self._target.grammars.compile(
                "grammar", message.lark, message.output_token_ids
            )
        except RequestError as error:
            error_status = error.to_status().SerializeToString()
        except Exception:
            logger.exception("A grammar could not be compiled.")
            failure = RequestError(grpc.StatusCode.INTERNAL, "the grammar could not be compiled")
            error_status = failure.to_status().SerializeToString()
        del self._compiling[message.request_id]
        self._send(messages.GrammarCompiled(message.request_id, error_status))
