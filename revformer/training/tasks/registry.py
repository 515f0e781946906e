from revformer.training.tasks.base import ConfiguredTask
from revformer.training.tasks.duplication import Duplication
from revformer.training.tasks.language import NextToken
from revformer.training.tasks.masked import MaskedTokens
from revformer.training.tasks.records import Classification, SequenceToSequence

TASKS: dict[str, type[ConfiguredTask]] = {
    "lm": NextToken,
    "mlm": MaskedTokens,
    "classification": Classification,
    "seq2seq": SequenceToSequence,
    "duplication": Duplication,
}
