"""The constraint in a request's body, in any of its spellings."""

from collections.abc import Mapping
from typing import Any

from vllm import checks
from vllm.exceptions import VLLMValidationError
from vllm.types.structured_outputs import (
    KINDS,
    GuidedDecodingParams,
    StructuredOutputsParams,
    as_params,
)


def requested_constraint(
    body: Mapping[str, Any], output_format: StructuredOutputsParams | None = None
) -> StructuredOutputsParams | None:
    """Read `response_format`, `structured_outputs` and `guided_*`. None is the same as unset.

    `output_format` is from an API that has a field of its own in place of `response_format`.
    """
    asked = [
        output_format or _response_format(body.get("response_format")),
        as_params("structured_outputs", body.get("structured_outputs")),
        *(_guided(body, kind) for kind in KINDS if kind != "structural_tag"),
    ]
    found = [params for params in asked if params]
    if len(found) == 2 and found[0].json_object and found[1].json is not None:
        del found[0]  # Clients send a schema along with "json_object", which it only narrows.
    if len(found) > 1:
        names = [params._parameter for params in found]
        raise VLLMValidationError(
            f"{' and '.join(names)} each constrain the output. Set only one.", parameter=names[-1]
        )
    if found and (pattern := body.get("guided_whitespace_pattern")) is not None:
        found[0].whitespace_pattern = pattern
    return found[0] if found else None


def guided_options(request: Any) -> StructuredOutputsParams | None:
    """Read `LLM.generate`'s `guided_options_request`: a dict, or an object with such fields."""
    if request is None:
        return None
    fields = getattr(request, "__dict__", None) or request
    return requested_constraint(checks.mapping("guided_options_request", fields))


def _guided(body: Mapping[str, Any], kind: str) -> StructuredOutputsParams | None:
    name = f"guided_{kind}"
    if body.get(name) is None:
        return None
    backend = body.get("guided_decoding_backend")
    return GuidedDecodingParams(**{kind: body[name]}, backend=backend, _parameter=name)


def _response_format(value: Any) -> StructuredOutputsParams | None:
    name = "response_format"
    match value:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return StructuredOutputsParams(json_object=True, _parameter=name)
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return StructuredOutputsParams(json=schema, _parameter=name)
        case {"type": "json_schema"}:
            message = f'{name} of type "json_schema" needs a schema in json_schema.schema.'
            raise VLLMValidationError(message, parameter=name)
        case {"type": "structural_tag"}:
            return StructuredOutputsParams(structural_tag=value, _parameter=name)
    types = '"text", "json_object", "json_schema" or "structural_tag"'
    checks.refuse(name, value, f"an object whose type is {types}")
