"""A request's tools and constraint, as parts of a structural tag."""

from contextlib import suppress

from vllm import checks
from vllm.exceptions import VLLMValidationError
from vllm.parsers.forced import arguments_schema
from vllm.structured.schema import load_schema, unwrapped
from vllm.structured.tags import TagFormat
from vllm.types.conversation import Tool
from vllm.types.structured_outputs import StructuredOutputsParams


def arguments_format(tool: Tool, forced: bool) -> TagFormat:
    """Unless it is `strict`, a schema that can't be used stands for any object.

    `name` is for errors. It also says that the reader's caller validates what no mask can hold.
    """
    strict = forced or tool.strict
    schema = {"type": "object"}
    with suppress(*() if strict else (VLLMValidationError,)):
        schema = arguments_schema(tool.parameters)
    return {
        "type": "json_schema",
        "json_schema": schema,
        "any_order": True,
        "name": tool.name,
        "strict": strict,
    }


def answer_format(constraint: StructuredOutputsParams) -> TagFormat:
    """Of any constraint but a structural tag."""
    name = constraint._parameter
    match constraint.kind():
        case "json":
            schema = unwrapped(load_schema(constraint.json, name))
            return {"type": "json_schema", "json_schema": schema}
        case "regex":
            return {"type": "regex", "pattern": checks.text(name, constraint.regex)}
        case "grammar":
            return {"type": "grammar", "grammar": checks.text(name, constraint.grammar)}
        case "choice":
            choices = [checks.text(name, item) for item in checks.items(name, constraint.choice)]
            options = [{"type": "const_string", "value": choice} for choice in choices]
            return {"type": "or", "elements": options}
    return {"type": "json_schema", "json_schema": {"type": "object"}}
