from revformer.training.tasks.base import ConfiguredTask
from revformer.training.tasks.language import NextToken

TASKS: dict[str, type[ConfiguredTask]] = {"lm": NextToken}
