"""Validates the calls to `strict` tools that no grammar holds to their schemas."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from vllm.api import CompletionOutput, GrammarCompiler, ReplyPlan, RequestOutput
from vllm_serve.engine.async_llm import AsyncLLM
from vllm_serve.errors import APIError

MAX_THREADS = 1024  # Each only waits for a worker process, and a fast one must find a thread.
MAX_KNOWN_SCHEMAS = 4096


class CallValidator:
    """The grammar compiler's validator, with its time limits, for the event loop."""

    def __init__(self, engine: AsyncLLM) -> None:
        self._compiler = GrammarCompiler(engine.vllm_config, engine.tokenizer)
        self._threads = ThreadPoolExecutor(MAX_THREADS)
        self._usable: set[bytes] = set()  # Hashes. An agent sends the same tools with each turn.

    async def admit(self, schema: str) -> None:
        """Raises a ValueError if nothing can be validated against `schema`."""
        if (key := hashlib.sha256(schema.encode()).digest()) not in self._usable:
            await self.find_violation(schema, "")
            if len(self._usable) >= MAX_KNOWN_SCHEMAS:
                self._usable.clear()
            self._usable.add(key)

    async def find_violation(self, schema: str, text: str) -> str | None:
        find = self._compiler.find_violation
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, find, schema, text, "tools"
        )


class StrictCalls:
    """One request's. It reads each output first, so no dialect reports an invalid call as done."""

    def __init__(self, validator: CallValidator, plan: ReplyPlan, schemas: dict[str, str]) -> None:
        self._validator, self._schemas = validator, schemas
        self._choices: dict[int, _Calls] = defaultdict(lambda: _Calls(plan))

    async def admit(self) -> None:
        for name, schema in self._schemas.items():
            try:
                await self._validator.admit(schema)
            except ValueError as error:
                raise _error("can't be used", f"in the schema of {name!r:.100}", error) from None

    async def check(self, updates: Mapping[int, RequestOutput]) -> None:
        for output in updates.values():
            for completion in output.outputs:
                for name, arguments in self._choices[completion.index].finished(completion):
                    if name in self._schemas:
                        await self._check_call(name, arguments)

    async def _check_call(self, name: str, arguments: str) -> None:
        try:
            violation = await self._validator.find_violation(self._schemas[name], arguments)
        except ValueError as error:
            violation = str(error)
        if violation:
            where = f"in a call to {name!r:.100}"
            raise _error("could not be followed to the end", where, violation)


class _Calls:
    """Puts together the calls in one completion."""

    def __init__(self, plan: ReplyPlan) -> None:
        self._reader = plan.reader()
        self._open: list[tuple[str, list[str]]] = []

    def finished(self, completion: CompletionOutput) -> list[tuple[str, str]]:
        """The name and arguments of each call that ends here. One cut off by a limit never does."""
        reader, reason = self._reader, completion.finish_reason
        for call in (reader.finish if reason else reader.feed)(completion.text).tool_calls:
            if call.name is not None:
                self._open.append((call.name, []))
            self._open[-1][1].append(call.arguments)
        count = len(self._open) - (reader.in_call and reason != "stop")
        ended, self._open = self._open[:count], self._open[count:]
        return [(name, "".join(pieces)) for name, pieces in ended]


def _error(outcome: str, where: str, problem: object) -> APIError:
    return APIError(400, f"tools {outcome}: {where}, {problem!s:.1000}", "tools")
