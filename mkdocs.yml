# `make site` gathers the pages and builds this into build/site.
site_name: dare
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Start: README.md
  - Tutorial: docs/tutorial.md
  - Concepts: docs/concepts.md
  - Slopes and verdicts: docs/verdicts.md
  - Problems: docs/problems.md
  - Estimators: docs/estimators.md
  - Where depth wins: docs/classes.md
  - Sweeps in Python: docs/python.md
  - Commands: docs/commands.md
  - Figures and tables: docs/output.md
  - Your own tables: docs/tables.md
  - Specs: docs/specs.md
  - Adaptation: docs/adaptation.md
  - Devices: docs/devices.md
  - Scaling: docs/scaling.md
  - Results: docs/results.md
  - Theory: docs/theory.md
  - Kernel: docs/kernel.md
  - Python reference: docs/reference.md
  - Changelog: CHANGELOG.md
  - Contributing: CONTRIBUTING.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_"]
