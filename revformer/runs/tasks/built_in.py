"""Our tasks. docs/tasks.md describes each."""

from revformer.registry import register
from revformer.runs.tasks.base import JoinedTask
from revformer.runs.tasks.inputs import generated
from revformer.runs.tasks.inputs.conversations import Conversations
from revformer.runs.tasks.inputs.records import Records, TaggedWindows
from revformer.runs.tasks.inputs.windows import Windows
from revformer.runs.tasks.objectives.classes import Classes
from revformer.runs.tasks.objectives.masked import MaskedTokens
from revformer.runs.tasks.objectives.next_token import Answers, NextTokens, Targets
from revformer.runs.tasks.objectives.numbers import Numbers
from revformer.runs.tasks.objectives.tags import Tags
from revformer.runs.tasks.objectives.translation import Translations

_BOTH_WAYS = {"model.causal": False}


@register("task", "lm")
class LanguageModelling(JoinedTask):
    reads, learns, takes_pretrained_as = Windows, NextTokens, "language model"


@register("task", "chat")
class Chat(JoinedTask):
    reads, learns, takes_pretrained_as = Conversations, Answers, "chat model"


@register("task", "mlm")
class MaskedLanguageModelling(JoinedTask):
    reads, learns = Windows, MaskedTokens
    default_settings = _BOTH_WAYS
    predicts_beside_embeddings = False  # since a score takes a pass for each token


@register("task", "classification")
class Classification(JoinedTask):
    reads, learns, takes_pretrained_as = Records, Classes, "classifier"
    default_settings = _BOTH_WAYS


@register("task", "regression")
class Regression(JoinedTask):
    reads, learns, takes_pretrained_as = Records, Numbers, "classifier"
    default_settings = _BOTH_WAYS


@register("task", "tagging")
class Tagging(JoinedTask):
    reads, learns, takes_pretrained_as = TaggedWindows, Tags, "tagger"
    default_settings = _BOTH_WAYS | {"task.overlap": 0.25}


@register("task", "seq2seq")
class SequenceToSequence(JoinedTask):
    reads, learns = Records, Translations


@register("task", "listops")
class ListOps(JoinedTask):
    reads, learns = generated.Expressions, Classes
    default_settings = _BOTH_WAYS


@register("task", "duplication")
class Duplication(JoinedTask):
    reads, learns = generated.Duplicates, Targets


@register("task", "recall")
class Recall(JoinedTask):
    reads, learns = generated.KeysAndValues, Targets
