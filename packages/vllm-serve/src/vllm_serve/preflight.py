"""What a server checks before it loads the model. Each raises an error that names the flag."""

import ssl

from vllm.api import (
    TOOL_PARSERS,
    EngineArgs,
    VLLMValidationError,
    checks,
    load_plugin_file,
)
from vllm_serve.adapters import LoadAdapterRequest, parse_modules
from vllm_serve.metrics.tracing import otlp_protocol
from vllm_serve.options import ServerOptions, ServiceOptions


def load_tool_parser(options: ServiceOptions) -> None:
    if options.tool_parser_plugin:
        load_plugin_file(options.tool_parser_plugin)
    if options.tool_call_parser and options.tool_call_parser != "auto":
        TOOL_PARSERS.load(options.tool_call_parser)


def lora_modules(engine_args: EngineArgs, options: ServiceOptions) -> list[LoadAdapterRequest]:
    if (modules := parse_modules(options.lora_modules)) and not engine_args.enable_lora:
        checks.refuse("--lora-modules", options.lora_modules, "unset without --enable-lora")
    return modules


def check_headless(engine_args: EngineArgs, options: ServerOptions) -> None:
    if options.headless and not engine_args.node_rank:
        checks.refuse("--node-rank", 0, "above 0 with --headless, since machine 0 serves")


def check_tracing(options: ServerOptions) -> None:
    if options.otlp_traces_endpoint:
        otlp_protocol()


def check_tls(options: ServerOptions) -> None:
    load_certificates(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), options)


def load_certificates(context: ssl.SSLContext, options: ServerOptions) -> None:
    try:
        if options.ssl_certfile:
            flags = "--ssl-certfile and --ssl-keyfile"
            context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
        if options.ssl_ca_certs:
            flags = "--ssl-ca-certs"
            context.load_verify_locations(options.ssl_ca_certs)
    except OSError as error:
        raise VLLMValidationError(f"{flags} must be readable PEM: {error}") from error
