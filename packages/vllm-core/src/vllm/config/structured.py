"""The settings of structured output, from their several spellings."""

from dataclasses import asdict, fields

from vllm import checks
from vllm.config import StructuredOutputsConfig
from vllm.config.args import EngineArgs
from vllm.plugins.choice import DEFAULT_BACKEND, backend_name
from vllm.plugins.general import load_plugin_file
from vllm.plugins.kinds import GRAMMAR_BACKENDS, REASONING_PARSERS


def resolve_structured_outputs(args: EngineArgs) -> StructuredOutputsConfig:
    name, given = "structured_outputs_config", args.structured_outputs_config or {}
    given = asdict(given) if isinstance(given, StructuredOutputsConfig) else given
    known = [field.name for field in fields(StructuredOutputsConfig)]
    for key in checks.mapping(name, given):
        if key not in known:
            checks.refuse(name, key, f"a dict with keys among {', '.join(known)}")

    spelled = args.guided_decoding_backend or given.get("backend") or "auto"
    backend = backend_name(f"{name}.backend", spelled)
    if backend != DEFAULT_BACKEND:
        GRAMMAR_BACKENDS.load(backend)  # It may lack a package, which is best found out now.
    compact = (
        checks.boolean("disable_any_whitespace", given.get("disable_any_whitespace") or False)
        or bool(args.guided_decoding_disable_any_whitespace)
        or "disable-any-whitespace" in spelled
    )

    if args.reasoning_parser_plugin:
        load_plugin_file(args.reasoning_parser_plugin)
    parser = args.reasoning_parser or given.get("reasoning_parser") or None
    if parser not in (None, "auto"):
        REASONING_PARSERS.load(checks.text("reasoning_parser", parser))
    return StructuredOutputsConfig(
        backend=backend, disable_any_whitespace=compact, reasoning_parser=parser
    )
