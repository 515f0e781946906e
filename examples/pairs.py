"""A task of your own, from a file to predictions: do two texts belong together?

python -m revformer.train imports=[examples/pairs.py] task.name=pairs data.path=pairs.csv \\
    data.seq_len=64 trainer.batch_size=32 trainer.micro_batch_size=32 hydra.run.dir=run
python -m revformer.predict run --import examples/pairs.py --data new.csv --output out.jsonl
"""

import torch
import torch.nn.functional as F

import revformer

FIELDS = "first", "second", "same"  # two texts, and 1 or 0


def joined(examples, config):
    """The bytes of both texts, with a zero between, and their mask."""
    half = (config.data.seq_len - 1) // 2
    rows = [[*e["first"].encode()[:half], 0, *e["second"].encode()[:half]] for e in examples]
    rows = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, padding_value=-1)
    return rows.clamp(min=0), rows >= 0


def summed_loss(model, batch):
    tokens, mask, same = batch
    return F.cross_entropy(model(tokens, mask), same, reduction="sum"), len(same)


@revformer.register("task", "pairs")
class Pairs(revformer.DatasetTask):
    def __init__(self, config):
        def collate(examples):
            return *joined(examples, config), torch.tensor([int(e["same"]) for e in examples])

        examples = [*revformer.read_examples(config.data.path, *FIELDS)]
        held_out, rest = examples[::10], [e for n, e in enumerate(examples) if n % 10]
        super().__init__(rest, held_out, summed_loss, collate)

    @staticmethod
    def build_model(config):
        options = vars(config.model) | {"vocab_size": 256, "causal": False}
        return revformer.SequenceClassifier(2, **options)

    @staticmethod
    def predict(model, config, examples):
        tokens, mask = (x.to(model.head.weight.device) for x in joined(examples, config))
        return [{"chance": chance} for chance in model(tokens, mask).softmax(1)[:, 1]]
