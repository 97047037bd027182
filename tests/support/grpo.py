"""TRL's `GRPOTrainer`, as small as it can be run."""

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

PROMPTS = ["The capital of France is", "Once upon a time", "My favourite food is", "2 + 2 ="]


def variety(completion_ids, **others):
    """A reward that differs between any two completions, so that each step has a gradient."""
    return [float(sum(ids) % 97) for ids in completion_ids]


def grpo_trainer(model, folder, peft_config=None, **settings):
    defaults = {
        "max_steps": 3,
        "learning_rate": 1e-4,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 2,
        "num_generations": 2,
        "max_completion_length": 4,
        "temperature": 0.8,
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_max_model_length": 64,
        "vllm_gpu_memory_utilization": 0.1,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": False,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return GRPOTrainer(
        model=model,
        reward_funcs=variety,
        args=GRPOConfig(str(folder), **defaults | settings),
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        peft_config=peft_config,
    )


def logged(trainer, name):
    return [step[name] for step in trainer.state.log_history if name in step]


def logprob_gaps(trainer):
    """For each step, the largest difference between the engine's logprobs and the trainer's."""
    return logged(trainer, "sampling/sampling_logp_difference/max")


@torch.no_grad()
def logprobs_of(model, ids):
    """Of each token but the first."""
    ids = torch.tensor([ids], device=model.device)
    return model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].cpu()
