"""Llamas that are right on one rank, in float32 and with no adapter."""

from vllm.api.models import DecoderLM, GatedMLP, Layer, Linear


class Faulty(DecoderLM):
    mlp_class = GatedMLP

    def make_mlp(self, index):
        return self.mlp_class(self.config.hidden_size, self.config.intermediate_size, "silu")


class DivideByWidth(Layer):
    """It takes `channels` for the whole width, though that counts only its rank's."""

    parallel, featurewise = True, (0,)

    def __init__(self, channels):
        super().__init__()
        self.channels = channels

    def split_features(self, split):
        self.channels = split.shard().local_size

    def forward(self, x):
        return x / self.channels


class ScalesByItsShard(Faulty):
    class mlp_class(GatedMLP):
        def __init__(self, size, inner, activation):
            super().__init__(size, inner, activation)
            self.inner, self.divide = inner, DivideByWidth(inner)

        def forward(self, x, batch):
            return self.down_proj(self.divide(self.gate_up_proj(x)) * self.inner)


class FeedsAShardToAWholeLayer(Faulty):
    class mlp_class(GatedMLP):
        def __init__(self, size, inner, activation):
            super().__init__(size, inner, activation)
            self.down_proj = Linear(inner, size)


class Doubled(Linear):
    """It takes what was loaded for float weights, and for all that the layer will apply."""

    def _pack(self, tensors):
        return super()._pack({kind: tensor * 2 for kind, tensor in tensors.items()})


class FoldsAScaleIntoWeights(Faulty):
    class mlp_class(GatedMLP):
        def __init__(self, size, inner, activation):
            super().__init__(size, inner, activation)
            self.down_proj = Doubled(inner, size)

        def forward(self, x, batch):
            return super().forward(x, batch) / 2
