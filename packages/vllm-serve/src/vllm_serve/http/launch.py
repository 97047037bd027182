"""The server's process: listening, signals, draining, and what follows the engine's death."""

import asyncio
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import ssl
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

import uvicorn
import uvloop

from vllm.api import EngineArgs, EngineDeadError, VLLMValidationError, checks, prepare_process
from vllm_serve.engine.async_llm import AsyncLLM
from vllm_serve.http.app import build_app, load_middleware
from vllm_serve.http.certificates import refresh_certificates
from vllm_serve.http.connection import Connection
from vllm_serve.metrics.tracing import Tracer
from vllm_serve.options import ServerOptions
from vllm_serve.preflight import check_tls, check_tracing
from vllm_serve.service import Service

logger = logging.getLogger("vllm.serve")

_BACKLOG = 4096
_DEAD_SECONDS = 5  # For which /health reports a dead engine, before the server exits.


def serve(engine_args: EngineArgs, options: ServerOptions) -> int:
    """Run until a signal or the engine's death, and return the exit status."""
    prepare_process()
    logger.info("Starting a server for %r.", engine_args.model)
    if flags := options.without_effect():
        logger.warning("These flags have no effect here: %s.", ", ".join(flags))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # While loading.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _allow_many_connections()
    load_middleware(options.middleware)
    check_tls(options)
    check_tracing(options)
    with ExitStack() as stack:
        listener = stack.enter_context(_bind(options))  # Now, as loading may take minutes.
        service = Service.start(engine_args, options)
        stack.enter_context(service.engine)
        if endpoint := options.otlp_traces_endpoint:
            tracer = stack.enter_context(closing(Tracer(endpoint, service.model_names[0])))
            service.engine.meter.sinks.append(tracer)
        server = _Server(build_app(service, options), service.engine, options)
        gc.freeze()
        gc.set_threshold(50_000)  # Above what one step's outputs allocate, which is soon freed.
        sys.setswitchinterval(0.001)  # The loop waits this long for a busy thread's GIL.
        uvloop.run(server.serve([listener]))
    return server.status


class _Server(uvicorn.Server):
    def __init__(self, app: Any, engine: AsyncLLM, options: ServerOptions) -> None:
        config = uvicorn.Config(
            app,
            http=partial(Connection, options),  # type: ignore[arg-type]
            backlog=_BACKLOG,
            log_level=options.uvicorn_log_level,
            access_log=not options.disable_uvicorn_access_log,
            timeout_keep_alive=checks.env_int("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", 5),
            ssl_keyfile=options.ssl_keyfile,
            ssl_certfile=options.ssl_certfile,
            ssl_ca_certs=options.ssl_ca_certs,
            ssl_cert_reqs=options.ssl_cert_reqs or ssl.CERT_NONE,
            **({"log_config": None} if _logging_is_the_users() else {}),  # type: ignore[arg-type]
        )
        super().__init__(config)
        if paths := options.unlogged_paths:
            logging.getLogger("uvicorn.access").addFilter(partial(_is_logged, paths))
        self.status = 0
        self._engine, self._options = engine, options
        self._stopping = asyncio.Event()
        self._outlive_engine = checks.env_flag("VLLM_KEEP_ALIVE_ON_ENGINE_DEATH")
        self._closing_engine = False

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stop, self._options.shutdown_timeout)
        loop.add_signal_handler(signal.SIGINT, self._stop, 0)
        yield

    async def startup(self, sockets: Any = None) -> None:
        self._engine.on_death(self._engine_ended)
        try:
            sockets[0].listen(_BACKLOG)
        except OSError as error:  # Another server bound it while both were loading.
            raise _cannot_listen(self._options, error) from error
        await super().startup(sockets)
        logger.info("Serving on %s", _url(sockets[0], self.config.is_ssl))
        _log_who_can_connect(sockets[0], self._options)

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second."""
        refreshing = None
        if self._options.enable_ssl_refresh and self.config.ssl is not None:
            refreshing = asyncio.create_task(refresh_certificates(self.config.ssl, self._options))
        await self._stopping.wait()
        if refreshing is not None:
            refreshing.cancel()

    def _stop(self, seconds: float) -> None:
        """Take no new connection, and give open requests that long. A second signal ends it."""
        if self._stopping.is_set():
            seconds = 0
        elif seconds and (count := self._engine.get_num_unfinished_requests()):
            logger.info("Waiting up to %g s for %d open requests.", seconds, count)
        self.should_exit = True
        self._stopping.set()
        asyncio.get_running_loop().call_later(seconds, self._fail_open_requests)

    def _fail_open_requests(self) -> None:
        self._closing_engine = True
        self._engine.shutdown(reason="The server was shut down before this request finished.")
        asyncio.get_running_loop().call_later(1, self._drop_connections)

    def _drop_connections(self) -> None:
        """Those of clients that neither read nor finish sending."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def _engine_ended(self, error: EngineDeadError) -> None:
        if not self._closing_engine:
            logger.error("%s", error)
            self.status = 1
            if not self._outlive_engine:
                asyncio.get_running_loop().call_later(_DEAD_SECONDS, self._stop, 0)


@contextmanager
def _bind(options: ServerOptions) -> Iterator[socket.socket]:
    """Bound but not listening, so connections are refused until the model is ready."""
    host, path = options.listen_host, options.uds
    family = socket.AF_UNIX if path else socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family) as listener:
        try:
            if path:
                _remove_if_abandoned(path)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(path or (host.strip("[]"), options.port))
        except OSError as error:
            raise _cannot_listen(options, error) from error
        try:
            yield listener
        finally:
            if path:
                with suppress(FileNotFoundError):
                    os.unlink(path)


def _remove_if_abandoned(path: str) -> None:
    if os.path.exists(path) and stat.S_ISSOCK(os.stat(path).st_mode):
        with socket.socket(socket.AF_UNIX) as probe:
            try:
                probe.connect(path)
            except ConnectionRefusedError:
                os.unlink(path)


def _cannot_listen(options: ServerOptions, error: OSError) -> VLLMValidationError:
    place = options.uds or f"{options.listen_host}:{options.port}"
    flags = "--uds" if options.uds else "--host or --port"
    return VLLMValidationError(f"Can't listen on {place}: {error}. Choose another {flags}.")


def _url(listener: socket.socket, tls: bool) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    host, port, *_ = listener.getsockname()
    return f"http{'s' * tls}://{f'[{host}]' if ':' in host else host}:{port}"


def _log_who_can_connect(listener: socket.socket, options: ServerOptions) -> None:
    if listener.family == socket.AF_UNIX or options.api_keys:
        return
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        logger.warning("Other machines can connect, and need no key. Set one with --api-key.")
    elif not options.host:
        logger.info(
            "Only this machine can connect. To let others in, set --api-key, "
            "or --host 0.0.0.0 to ask them for no key."
        )


def _is_logged(unlogged: frozenset[str], record: logging.LogRecord) -> bool:
    match record.args:
        case (_, _, str(target), *_):  # The client, the method, and then the path and query.
            return target.partition("?")[0] not in unlogged
    return True


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))


def _logging_is_the_users() -> bool:
    ours = checks.env_flag("VLLM_CONFIGURE_LOGGING", default=True)
    return not ours or bool(os.environ.get("VLLM_LOGGING_CONFIG_PATH"))
