# Pieces of Python's largest standard modules with the module's name, in data/modules.jsonl.
name: modules
