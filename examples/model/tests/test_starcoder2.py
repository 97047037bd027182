from vllm.testing import ModelSuite


class TestStarcoder2(ModelSuite):
    config = {"model_type": "starcoder2", "sliding_window": 24}
