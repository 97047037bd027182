"""`vllm bench tune`: find the kernel settings that suit a model on this machine's device."""

import argparse
from dataclasses import replace

from vllm.api import (
    PLATFORMS,
    EngineArgs,
    OpBinder,
    construct_model,
    keep_first_rank,
    load_model,
    offered_kernels,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model MODEL [flags]"
    EngineArgs.add_cli_args(parser)


def run(args: argparse.Namespace) -> None:
    shape_only = replace(
        EngineArgs.from_cli_args(args), load_format="dummy", skip_tokenizer_init=True
    )
    config = shape_only.create_engine_config()
    platform = PLATFORMS.load(config.device_config.platform)()
    try:
        model = construct_model(config, platform.device)
        if config.parallel_config.world_size > 1:
            keep_first_rank(model, config, platform.device)
        load_model(model, config, platform, OpBinder(platform, offered_kernels(platform)))
        print(platform.tune())
    finally:
        platform.close()
