"""A kernel gives its op's results, which are worked out on the CPU in float32."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import Any, ClassVar

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm.ops.base import Op, OpBinder
from vllm.ops.hooks import offered_kernels
from vllm.platform import Platform
from vllm.testing.op_cases import CASES, OpCase, Prepared
from vllm.testing.platforms import OnPlatform
from vllm.testing.tensors import TOLERANCE, assert_rows_close


class OpSuite(OnPlatform):
    """Set `kernels`, and `device`. A kernel may refuse some of its op's cases, but not all."""

    kernels: ClassVar[Sequence[type[Op]]]
    dtypes: ClassVar[Sequence[torch.dtype]] = (torch.float32, torch.float16, torch.bfloat16)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "kernel" in metafunc.fixturenames:
            metafunc.parametrize("kernel", self.kernels)

    def cases(self, kernel: type[Op], dtype: torch.dtype) -> Iterable[OpCase]:
        """Override it to add the shapes at which your kernel changes its ways."""
        return next(CASES[op] for op in kernel.__mro__ if op in CASES)(dtype)

    def test_is_offered(self, platform: Platform, kernel: type[Op]) -> None:
        assert kernel in offered_kernels(platform), (
            "no vllm_kernels hook returns it for this platform"
        )

    def test_results(self, platform: Platform, kernel: type[Op]) -> None:
        torch.manual_seed(0)
        binder, refusals, served = OpBinder(platform, offered_kernels(platform)), set(), False
        for dtype in self.dtypes:
            for case in self.cases(kernel, dtype):
                candidate = kernel(**_spec(case.op, binder))
                if reason := candidate.refusal():
                    refusals.add(reason)
                    continue
                candidate.setup(platform)
                _check(case, candidate, dtype, platform.device)
                served = True
        assert served, f"it refuses every case: {'; '.join(refusals)}"


def _spec(op: Op, binder: OpBinder) -> dict[str, Any]:
    """Its fields, with the ops among them bound, as a layer would have them."""
    values = {field.name: getattr(op, field.name) for field in fields(op)}
    parts = {name: part for name, part in values.items() if isinstance(part, Op)}
    return values | {name: binder.bind(replace(x, **_spec(x, binder))) for name, x in parts.items()}


def _in_float32(op: Op) -> Op:
    changes = {name: _in_float32(part) for name, part in vars(op).items() if isinstance(part, Op)}
    return replace(op, **changes, **{"dtype": torch.float32} if hasattr(op, "dtype") else {})


def _run(op: Any, case: OpCase, copy: Any) -> list[Tensor]:
    """Its results, and then the arguments that it must change."""
    arguments = [
        op.prepare(*tree_map_only(Tensor, copy, x.tensors))
        if isinstance(x, Prepared)
        else tree_map_only(Tensor, copy, x)
        for x in case.arguments
    ]
    results = [op(*arguments), [arguments[index] for index in case.changes]]
    return [each.cpu() for each in tree_leaves(results) if each is not None]


def _check(case: OpCase, kernel: Op, dtype: torch.dtype, device: torch.device) -> None:
    def widened(x: Tensor) -> Tensor:
        return x.to(torch.float32 if x.dtype == dtype else x.dtype, copy=True)

    wanted = case.canonical(_run(_in_float32(case.op), case, widened))
    found = case.canonical(_run(kernel, case, lambda x: x.to(device, copy=True)))
    assert len(found) == len(wanted)
    try:
        for actual, expected in zip(found, wanted, strict=True):
            if not expected.is_floating_point():
                assert actual.dtype == expected.dtype and actual.equal(expected), (actual, expected)
                continue
            assert actual.dtype in (dtype, torch.float32)
            ruled_out = expected.isneginf()
            assert actual.isneginf().equal(ruled_out)
            actual, expected = (each.masked_fill(ruled_out, 0) for each in (actual, expected))
            assert_rows_close(actual, expected, case.limit or TOLERANCE[dtype])
    except AssertionError as error:
        error.add_note(f"For {case.op}")
        raise
