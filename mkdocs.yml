# `make docs` fills build/pages, and then builds the manual from it.
site_name: revformer
docs_dir: build/pages
site_dir: build/manual
use_directory_urls: false # so that it opens from the disk
exclude_docs: |
  __pycache__/
  /docs/reference/*.py

theme:
  name: readthedocs
  highlightjs: false # or each page would fetch it

extra_css: [docs/tables.css]

markdown_extensions: [pymdownx.highlight: { noclasses: true }, pymdownx.superfences, toc: { permalink: true }]

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { returns_multiple_items: false, returns_named_value: false, warn_missing_types: false }
            extensions: [docs/reference/defaults.py]
            filters: ["^(forward|inverse|generate|hidden_states|__call__)$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - README.md
  - Tutorials:
      - docs/tutorials/sweep.md
      - docs/tutorials/finetune.md
      - docs/tutorials/own_model.md
  - Training:
      - docs/training.md
      - docs/data.md
      - docs/tasks.md
      - docs/configuration.md
      - docs/troubleshooting.md
  - Models and scale:
      - docs/models.md
      - docs/memory.md
      - docs/gpu.md
      - docs/ranks.md
      - docs/pretrained.md
      - docs/export.md
  - Your own code:
      - docs/blocks.md
      - docs/extending.md
      - docs/migrating.md
  - Reference:
      - docs/reference/api.md
      - docs/reference/keys.md
      - docs/benchmarks.md
      - docs/engine.md
      - docs/formats.md
      - CHANGELOG.md
      - CONTRIBUTING.md
