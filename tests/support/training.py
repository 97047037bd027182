"""A trainer's side of an update, and a platform whose tensors move in sleep as a GPU's do."""

from concurrent.futures import ThreadPoolExecutor

import torch

from support.engines import greedy
from support.reloading import PROMPT
from vllm.api import NotEnoughMemoryError, Platform, StepShape
from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource
from vllm.distributed.weight_transfer.nccl_engine import (
    NCCLTrainerInitInfo,
    NCCLTrainerWeightTransferEngine,
)
from vllm.utils.network_utils import get_open_port
from vllm_kernels_triton.sleep import Released

NORM = "model.norm.weight"
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"


def generate(llm, tokens=6, **values):
    return llm.generate([PROMPT], greedy(tokens, logprobs=3, **values), use_tqdm=False)[0]


class Extension:
    def whoami(self, greeting="rank"):
        return f"{greeting} {self.rank} of {torch.distributed.get_world_size()}"

    def take(self, name, tensor):
        self.model_runner.model.load_weights(weights=[(name, tensor)])

    def fail(self):
        raise KeyError("planted")


class Source(WeightSource):
    """It fails after `count` tensors, if that is set."""

    def __init__(self, tensors):
        self.tensors, self.count = tensors, None

    @property
    def metadata(self):
        return [ParamMeta(name, x.dtype, tuple(x.shape)) for name, x in self.tensors.items()]

    def iter_full(self):
        for index, pair in enumerate(self.tensors.items()):
            if index == self.count:
                raise MemoryError("planted")
            yield pair


class LibraryClient:
    """Calls an `LLM` as a trainer's client calls a server."""

    def __init__(self, llm):
        self.start_weight_update = llm.start_weight_update
        self.finish_weight_update = llm.finish_weight_update
        self.update_weights = lambda info: llm.update_weights({"update_info": info})
        self.init_weight_transfer_engine = lambda x: llm.init_weight_transfer_engine(
            {"init_info": x}
        )


def sender(client, tensors, ranks=1):
    info = NCCLTrainerInitInfo("127.0.0.1", get_open_port(), 1 + ranks, rank=0)
    return NCCLTrainerWeightTransferEngine.trainer_init(info, client=client, source=Source(tensors))


def at_once(*calls):
    with ThreadPoolExecutor() as pool:
        return [each.result() for each in [pool.submit(call) for call in calls]]


class Moving(Platform):
    """Its graphs refuse to run once they are dropped. While it is `full`, nothing wakes."""

    device, can_release, full = torch.device("cpu"), True, False

    def __init__(self):
        self.epoch = 0

    def cache_budget(self, config, run_largest_step):
        return 2**22

    def graph_shapes(self):
        return [StepShape(1, True), StepShape(4, False, True)]

    def capture(self, step):
        epoch = self.epoch
        step()

        def replay():
            assert epoch == self.epoch
            return step()

        return replay

    def drop_graphs(self):
        self.epoch += 1
        return True

    def release(self, tensors, keep):
        released = Released(tensors, keep)
        assert not any(tensor.untyped_storage().nbytes() for tensor in tensors)

        def restore():
            if self.full:
                raise NotEnoughMemoryError("planted")
            released.allocate()
            released.fill()

        return restore
