"""The LoRA adapters that requests may name as their `model`."""

import itertools
import json
from collections.abc import Collection, Sequence

from pydantic import BaseModel

from vllm.api import LoRARequest, checks
from vllm_serve.engine.async_llm import AsyncLLM
from vllm_serve.errors import APIError


class UnloadAdapterRequest(BaseModel):
    lora_name: str


class LoadAdapterRequest(UnloadAdapterRequest):
    lora_path: str
    load_inplace: bool | None = None  # Replace the adapter that has this name.


class ServedAdapters(dict[str, LoRARequest]):
    """By name."""

    def __init__(self, engine: AsyncLLM, model_names: Collection[str]) -> None:
        self._engine, self._model_names = engine, model_names
        self._ids = itertools.count(1)

    async def load(self, body: LoadAdapterRequest) -> None:
        self._check_name(body)
        request = LoRARequest(body.lora_name, next(self._ids), body.lora_path)
        await self._engine.add_lora(request)
        self._check_name(body)  # Another may have taken it meanwhile.
        earlier, self[body.lora_name] = self.get(body.lora_name), request
        if earlier is not None:
            await self._engine.remove_lora(earlier.lora_int_id)

    async def unload(self, name: str) -> None:
        if (request := self.pop(name, None)) is None:
            raise APIError(404, f"No adapter is named `{name:.200}`.", "lora_name")
        await self._engine.remove_lora(request.lora_int_id)

    def _check_name(self, body: LoadAdapterRequest) -> None:
        name = body.lora_name
        if not 0 < len(name) <= 256:
            checks.refuse("lora_name", name, "1 to 256 characters")
        if name in self._model_names or (name in self and not body.load_inplace):
            checks.refuse("lora_name", name, "unlike that of any loaded model or adapter")


def parse_modules(entries: Sequence[str]) -> list[LoadAdapterRequest]:
    """The values of --lora-modules."""
    modules = []
    for entry in entries:
        name, _, path = entry.partition("=")
        try:
            if entry.lstrip().startswith("{"):
                name, path = (json.loads(entry).get(key) for key in ("name", "path"))
            modules.append(LoadAdapterRequest(lora_name=name, lora_path=path))
        except (ValueError, RecursionError):
            name = ""
        if not (name and path):
            checks.refuse("--lora-modules", entry, 'NAME=PATH, or {"name": ..., "path": ...}')
    return modules
