# @package _global_
# A pretrained model on your text or conversations: all its weights, or with model.lora_rank=8.
# model.pretrained alone gives the same run.
model:
  pretrained: ${revformer.required:HuggingFaceTB/SmolLM2-135M-Instruct}
