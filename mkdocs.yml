# `make site` gathers the pages into out/pages, and builds them into out/site.
site_name: gpssm_ppl
docs_dir: out/pages
site_dir: out/site
strict: true
use_directory_urls: false
validation:
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            members_order: source
            filters: ["!^_", "!^tree_"]
            docstring_options: { warnings: false }
nav:
  - README.md
  - Using it:
      - docs/data.md
      - docs/model.md
      - docs/starts.md
      - docs/interface.md
      - docs/command-line.md
      - docs/troubleshooting.md
  - Comparing methods:
      - docs/choosing-a-backend.md
      - docs/comparing.md
      - docs/calibration.md
      - docs/running-studies.md
      - studies/README.md
  - Evidence:
      - docs/results.md
      - docs/speed.md
      - docs/papers.md
  - Inside:
      - docs/mathematics.md
      - docs/code.md
      - tests/reference/README.md
      - reference.md
      - CHANGELOG.md
