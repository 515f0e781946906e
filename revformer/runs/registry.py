from revformer.runs.tasks.base import ConfiguredTask
from revformer.runs.tasks.duplication import Duplication
from revformer.runs.tasks.language import NextToken
from revformer.runs.tasks.masked import MaskedTokens
from revformer.runs.tasks.records import Classification, SequenceToSequence

TASKS: dict[str, type[ConfiguredTask]] = {
    "lm": NextToken,
    "mlm": MaskedTokens,
    "classification": Classification,
    "seq2seq": SequenceToSequence,
    "duplication": Duplication,
}
