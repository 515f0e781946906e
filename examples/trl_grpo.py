"""Learning from a reward with TRL, on a rewound model: python trl_grpo.py [MODEL]."""

import sys

import datasets
import peft
import torch
import trl
from transformers import AutoModelForCausalLM

import revformer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def brevity(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    return [-len(turns[0]["content"]) for turns in completions]


def make_trainer(name: str = NAME, **settings: object) -> trl.GRPOTrainer:
    model = AutoModelForCausalLM.from_pretrained(name)
    revformer.rewind(model)  # all that differs from TRL alone

    prompts = [{"prompt": [{"role": "user", "content": f"What is {n} + 1?"}]} for n in range(4)]
    settings = {"max_completion_length": 24} | settings
    return trl.GRPOTrainer(
        model,
        brevity,
        trl.GRPOConfig("outputs/grpo", use_cpu=not torch.cuda.is_available(), **settings),
        train_dataset=datasets.Dataset.from_list(prompts),
        peft_config=peft.LoraConfig(target_modules="all-linear"),
    )


if __name__ == "__main__":
    make_trainer(*sys.argv[1:]).train()
