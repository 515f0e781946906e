"""Learning from preferences with TRL, on a rewound model: python trl_dpo.py [MODEL].

For your own pairs, take `datasets.load_dataset("json", data_files="pairs.jsonl")["train"]`.
"""

import sys

import datasets
import peft
import torch
import trl
from transformers import AutoModelForCausalLM

import revformer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_trainer(name: str = NAME, **settings: object) -> trl.DPOTrainer:
    model = AutoModelForCausalLM.from_pretrained(name)
    revformer.rewind(model)  # all that differs from TRL alone

    pairs = [
        {
            "prompt": [{"role": "user", "content": f"What is {n} + 1?"}],
            "chosen": [{"role": "assistant", "content": f"It is {n + 1}."}],
            "rejected": [{"role": "assistant", "content": "Who can say?"}],
        }
        for n in range(32)
    ]
    return trl.DPOTrainer(
        model,
        args=trl.DPOConfig("outputs/dpo", use_cpu=not torch.cuda.is_available(), **settings),
        train_dataset=datasets.Dataset.from_list(pairs),
        peft_config=peft.LoraConfig(target_modules="all-linear"),
    )


if __name__ == "__main__":
    make_trainer(*sys.argv[1:]).train()
