"""Supervised fine-tuning with TRL, on a rewound model: python trl_sft.py [MODEL]."""

import sys

import datasets
import peft
import torch
import trl
from transformers import AutoModelForCausalLM

import revformer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_trainer(name: str = NAME, **settings: object) -> trl.SFTTrainer:
    model = AutoModelForCausalLM.from_pretrained(name)
    revformer.rewind(model)  # all that differs from TRL alone

    chats = [
        {
            "prompt": [{"role": "user", "content": f"What is {n} + 1?"}],
            "completion": [{"role": "assistant", "content": f"Aye, {n + 1}."}],
        }
        for n in range(32)
    ]
    return trl.SFTTrainer(
        model,
        trl.SFTConfig("outputs/sft", use_cpu=not torch.cuda.is_available(), **settings),
        train_dataset=datasets.Dataset.from_list(chats),
        peft_config=peft.LoraConfig(target_modules="all-linear"),
    )


if __name__ == "__main__":
    make_trainer(*sys.argv[1:]).train()
