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
extra_css: [docs/site.css]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_", "!^tree_"]
            docstring_options: { warnings: false }
nav:
  - README.md
  - Using it:
      - docs/first-steps.md
      - docs/data.md
      - docs/model.md
      - docs/forecasting.md
  - Comparing methods:
      - docs/backends.md
      - docs/studies.md
      - studies/README.md
  - Evidence:
      - docs/results.md
      - docs/speed.md
      - docs/papers.md
  - Looking up:
      - docs/look-up.md
      - reference.md
      - docs/mathematics.md
  - The project:
      - docs/contributing.md
      - tests/reference/README.md
      - CHANGELOG.md
