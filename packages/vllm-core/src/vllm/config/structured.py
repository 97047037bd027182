"""The settings of structured output, from their several spellings."""

from dataclasses import asdict, fields

from vllm import checks
from vllm.config import StructuredOutputsConfig
from vllm.config.args import EngineArgs
from vllm.plugins.choice import DEFAULT_BACKEND, backend_name
from vllm.plugins.general import load_plugin_file
from vllm.plugins.kinds import GRAMMAR_BACKENDS, REASONING_PARSERS

_TAG_KEYS = "reasoning_start_str", "reasoning_end_str"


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

    parser = _reasoning_parser(args, given.get("reasoning_parser"))
    return StructuredOutputsConfig(
        backend=backend, disable_any_whitespace=compact, reasoning_parser=parser
    )


def _reasoning_parser(args: EngineArgs, for_grammars: str | None) -> str | None:
    if args.reasoning_parser_plugin:
        load_plugin_file(args.reasoning_parser_plugin)
    settings = dict(args.reasoning_config or {})
    configured = settings.pop("reasoning_parser", None)
    name = args.reasoning_parser or configured or for_grammars or None
    tags = {}
    if name not in (None, "auto", "none"):
        parser = REASONING_PARSERS.load(checks.text("reasoning_parser", name))
        tags = {"reasoning_start_str": parser.start, "reasoning_end_str": parser.end}
    for key, value in settings.items():
        if key not in _TAG_KEYS:
            keys = f"keyed by reasoning_parser, {' or '.join(_TAG_KEYS)}"
            checks.refuse("reasoning_config", key, keys)
        if value and value != tags.get(key):
            checks.refuse(f"reasoning_config.{key}", value, "empty, or the named parser's own tag")
    return name
