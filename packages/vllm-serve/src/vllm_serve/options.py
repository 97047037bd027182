"""The server's own flags. The engine's are in `vllm.config.args`."""

# ruff: noqa: RUF009 (the calls make dataclass fields)

import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from vllm.api import (
    CONTENT_FORMATS,
    VLLMValidationError,
    checks,
    human_int,
    is_blank,
    is_guard,
    json_value,
)

_LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")
_PLACEHOLDER = re.compile(r"\$\{.+\}|\$\(\w+\)|\{\{.+\}\}")  # A shell's, Kubernetes', a template's.


def _flag(default: Any, help: str, **how: Any) -> Any:
    return field(default=default, metadata={"help": help, **how})


def _switch(help: str) -> Any:
    return _flag(False, help, action=argparse.BooleanOptionalAction)


def _count(default: int | None, help: str, low: int = 1, high: int = checks.INT64_MAX) -> Any:
    return _flag(default, help, type=human_int, metavar="N", bounds=(low, high))


def _names(default: tuple[str, ...], help: str) -> Any:
    return _flag(default, help, type=_json_list, metavar="JSON", strings=True)


def _json_list(text: str) -> Any:
    return [] if (value := json_value(text)) is None else value  # None would mean unset.


@dataclass(frozen=True, kw_only=True)
class ServiceOptions:
    """How requests are answered, over HTTP or from a batch file."""

    served_model_name: Sequence[str] = _flag(
        (), "The model's names in the API. Responses carry the first.", nargs="+", metavar="NAME"
    )
    chat_template: str | None = _flag(
        None, "A Jinja chat template, or its file, in place of the model's.", metavar="FILE"
    )
    chat_template_content_format: str = _flag(
        "auto",
        "Whether the chat template takes content as a string or as parts.",
        choices=CONTENT_FORMATS,
    )
    default_chat_template_kwargs: dict[str, Any] | None = _flag(
        None,
        "Variables for the chat template. A request's own override them.",
        type=json_value,
        metavar="JSON",
    )
    trust_request_chat_template: bool = _switch("Let a request bring its own chat template.")
    response_role: str = _flag("assistant", "The role of a chat's reply.", metavar="ROLE")
    enable_auto_tool_choice: bool = _switch("Refuse to start without a tool parser.")
    tool_call_parser: str | None = _flag(
        None, "The tool parser. Default: the one that recognizes the chat template.", metavar="NAME"
    )
    tool_parser_plugin: str | None = _flag(
        None,
        "A Python file that registers a tool parser.",
        metavar="FILE",
        aliases=["--tool-call-parser-plugin"],
    )
    exclude_tools_when_tool_choice_none: bool = _switch(
        "Leave tools out of the prompt if tool_choice is none."
    )
    enable_prompt_tokens_details: bool = _switch("Report cached tokens in usage.")
    enable_force_include_usage: bool = _switch("Report usage in every stream.")
    return_tokens_as_token_ids: bool = _switch("In logprobs, spell tokens as token_id:N.")
    lora_modules: Sequence[str] = _flag(
        (), "LoRA adapters that a request may name as its model.", nargs="+", metavar="NAME=PATH"
    )
    stream_interval: int = _count(1, "Tokens in each event of a stream, after the first.")

    max_body_bytes: int = _count(2**25, "The largest request body.")
    max_json_depth: int = _count(128, "The deepest nesting in a request's JSON.", high=256)
    max_json_values: int = _count(
        2**21, "The most JSON values in a request. A list or an object counts as 16."
    )
    max_prompt_chars: int = _count(2**23, "The longest text to tokenize, in UTF-8's bytes.")
    max_completion_prompts: int | None = _count(
        None, "The most prompts in one request. Default: 1024."
    )
    max_request_tokens: int = _count(2**24, "The most token ids in a request, times its n.")

    def __post_init__(self) -> None:
        for each in fields(self):
            name, value = as_flag(each.name), getattr(self, each.name)
            if value is not None and "bounds" in each.metadata:
                checks.integer(name, value, *each.metadata["bounds"])
            if "strings" in each.metadata:
                for item in checks.items(name, value):
                    checks.text(name, item)
        checks.mapping("--default-chat-template-kwargs", self.default_chat_template_kwargs or {})

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("server arguments")
        for each in fields(cls):
            how = {key: x for key, x in each.metadata.items() if key not in ("bounds", "strings")}
            if each.default and how["help"] != argparse.SUPPRESS:
                shown = list(each.default) if isinstance(each.default, tuple) else each.default
                how["help"] += f" Default: {shown}."
            group.add_argument(as_flag(each.name), *how.pop("aliases", ()), **how)

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        for name, value in vars(args).items():  # The engine's allow-lists too.
            if is_guard(flag := as_flag(name)) and is_blank(value):
                raise VLLMValidationError(f"{flag} is empty. Give it a value, or remove it.")
        given = {each.name: getattr(args, each.name) for each in fields(cls)}
        return cls(**{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True, kw_only=True)
class ServerOptions(ServiceOptions):
    host: str | None = _flag(
        None, "The address to listen on. Default: 127.0.0.1, or with a key every IPv4 one."
    )
    port: int = _count(8000, "The port to listen on. 0 takes any free one.", 0, 65535)
    uds: str | None = _flag(
        None, "A Unix socket to listen on, in place of --host and --port.", metavar="PATH"
    )
    root_path: str | None = _flag(None, "The prefix that a proxy puts on paths.", metavar="PATH")
    api_key: Sequence[str] = _flag(
        (),
        "API keys, of which a request needs one. Default: VLLM_API_KEY.",
        nargs="+",
        metavar="KEY",
    )
    ssl_keyfile: str | None = _flag(None, "The server's TLS private key.", metavar="FILE")
    ssl_certfile: str | None = _flag(None, "The server's TLS certificate.", metavar="FILE")
    ssl_ca_certs: str | None = _flag(
        None, "The CA certificates that verify clients' certificates.", metavar="FILE"
    )
    ssl_cert_reqs: int | None = _count(
        None, "Clients' certificates: 0 is unchecked, 1 optional, 2 required.", 0, 2
    )
    enable_ssl_refresh: bool = _switch("Reload the TLS files when they change.")
    allowed_origins: Sequence[str] = _names((), "The origins that CORS allows.")
    allowed_methods: Sequence[str] = _names(("*",), "The methods that CORS allows.")
    allowed_headers: Sequence[str] = _names(("*",), "The headers that CORS allows.")
    allow_credentials: bool = _switch("Allow credentials in CORS requests.")
    middleware: Sequence[str] = _flag(
        (),
        "ASGI middleware: a class or an async function. May be repeated.",
        action="append",
        metavar="A.B",
    )

    max_header_bytes: int = _count(
        2**16, "The most bytes in a request's first line and headers.", low=1024
    )
    max_header_seconds: int = _count(60, "The time that a client has to send its headers.")
    max_body_seconds: int = _count(
        300, "The time that a client has to send its body, after its headers."
    )
    max_num_queued_reqs: int = _count(
        2**15, "The most sequences waiting or running. More get a 503."
    )
    max_num_queued_tokens: int = _count(
        2**25, "The most prompt tokens that await prefill. More get a 503."
    )
    sse_keep_alive_interval: float = _flag(
        0, "Seconds of silence after which a stream gets an SSE comment.", type=float, metavar="X"
    )
    shutdown_timeout: float = _flag(
        20, "Seconds that open requests get after SIGTERM.", type=float, metavar="X"
    )

    uvicorn_log_level: str = _flag("info", "The HTTP server's log level.", choices=_LOG_LEVELS)
    disable_uvicorn_access_log: bool = _switch("Write no access log.")
    disable_access_log_for_endpoints: str | None = _flag(
        None, "Paths to leave out of the access log, with commas between.", metavar="PATHS"
    )
    otlp_traces_endpoint: str | None = _flag(
        None, "An OpenTelemetry collector, which gets a span for each prompt.", metavar="URL"
    )
    headless: bool = _switch("Serve nothing: run this machine's ranks for --node-rank 0.")
    enable_request_id_headers: bool = _switch("Put X-Request-Id on replies.")
    enable_tokenizer_info_endpoint: bool = _switch("Serve /tokenizer_info.")
    disable_fastapi_docs: bool = _switch("Serve neither /docs nor /openapi.json.")
    enable_server_load_tracking: bool = _flag(  # It is always on.
        False, argparse.SUPPRESS, action=argparse.BooleanOptionalAction
    )

    enable_generate_route: bool = _flag(False, argparse.SUPPRESS, action="store_true")  # demo.py

    # Accepted, with one warning.
    collect_detailed_traces: Sequence[str] = _flag((), argparse.SUPPRESS, nargs="+")
    api_server_count: int | None = _flag(None, argparse.SUPPRESS, type=int)
    disable_frontend_multiprocessing: bool = _flag(False, argparse.SUPPRESS, action="store_true")

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("--sse-keep-alive-interval", self.sse_keep_alive_interval, 0)
        checks.number("--shutdown-timeout", self.shutdown_timeout, 0)
        for key in self.api_keys:
            _check_key("--api-key" if self.api_key else "VLLM_API_KEY", key)
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            checks.refuse("--ssl-certfile", None, "given along with the other --ssl flags")
        if self.enable_ssl_refresh and not self.ssl_certfile:
            checks.refuse("--ssl-certfile", None, "given along with --enable-ssl-refresh")
        if self.ssl_ca_certs and self.ssl_cert_reqs is None:
            expected = "set along with --ssl-ca-certs: 2 requires clients' certificates, 0 doesn't"
            checks.refuse("--ssl-cert-reqs", None, expected)

    @property
    def api_keys(self) -> list[str]:
        if self.api_key:
            return [key.strip() for key in self.api_key]
        key = os.environ.get("VLLM_API_KEY")
        return [] if key is None else [key.strip()]

    @property
    def unlogged_paths(self) -> frozenset[str]:
        paths = (self.disable_access_log_for_endpoints or "").split(",")
        return frozenset(filter(None, map(str.strip, paths)))

    @property
    def listen_host(self) -> str:
        usual = "0.0.0.0" if self.api_keys else "127.0.0.1"
        return self.host or os.environ.get("VLLM_DEFAULT_HOST", "").strip() or usual

    def without_effect(self) -> list[str]:
        names = "collect_detailed_traces", "api_server_count", "disable_frontend_multiprocessing"
        return [as_flag(name) for name in names if getattr(self, name)]


def _check_key(name: str, key: str) -> None:
    """No message holds the key."""
    if not key:
        raise VLLMValidationError(f"{name} is empty. Give it a value, or remove it.")
    if not key.isprintable():
        raise VLLMValidationError(f"{name} has a line break or an invisible character. Remove it.")
    if _PLACEHOLDER.fullmatch(key):
        raise VLLMValidationError(f"{name} is a placeholder that was not filled in. Give the key.")


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
