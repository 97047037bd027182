"""What one machine's ranks are sent by another's engine."""

import msgspec
import numpy as np
import pytest
import torch

from vllm.api import Admission, StateMove, StepPlan, StepResult, TokenLogprobs, TokenMasks
from vllm.exceptions import NumericalError
from vllm.types.messages import Sampling
from vllm_distributed.codec import decode, encode


def test_plans_and_results_arrive_as_they_were():
    sampling = Sampling(stop_token_ids=frozenset([1]), logit_bias={3: 0.5}, bad_words=((1, 2),))
    admissions, moves = [Admission(0, [1, 2], 2, sampling)], [StateMove(0, 1, 0)]
    plan = StepPlan(admissions, [[(0, 0, 1)]], [7], [0], [0], [2], [True], moves, {0: [4]})
    result = StepResult([5], {0: TokenLogprobs([5], [-0.5], [1])}, pooled=[b"ab", None])
    assert decode(encode(("forward", (plan, result), False))) == ("forward", (plan, result), False)
    error = decode(encode(NumericalError()))
    assert (type(error), str(error)) == (NumericalError, str(NumericalError()))


def test_arrays_and_tensors_do_too():
    masks = TokenMasks(np.arange(2), np.arange(6, dtype=np.int32).reshape(2, 3))
    assert all(map(np.array_equal, decode(encode(masks)), masks))
    for tensor in torch.randn(3, 4).bfloat16().T, torch.empty(0, 2), torch.tensor(3):
        torch.testing.assert_close(decode(encode(tensor)), tensor, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["os.getpid", "vllm.types.messages.dataclass", "vllm.cache.spec.x"]
)
def test_nothing_but_a_record_is_made(name):
    with pytest.raises(ValueError, match="Another machine"):
        decode(msgspec.msgpack.encode({name: {}}))
