from vllm.testing import ModelSuite


class TestLfm2(ModelSuite):
    config = {
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"],
        "block_auto_adjust_ff_dim": False,
    }
