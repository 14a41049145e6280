site_name: whiteout_jax
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
nav:
  - index.md
  - Tutorials:
      - Add whiteout to a Flax model: tutorial-flax.md
      - From a wide table to predictions: tutorial-table.md
      - Thousands of fits, and the paper: tutorial-sweeps.md
  - Guides:
      - flax.md
      - training.md
      - choosing.md
      - tables.md
      - files.md
      - sweeps.md
      - clusters.md
      - experiments.md
  - Reference:
      - glossary.md
      - api.md
      - noise.md
      - theory.md
      - results.md
      - benchmarks.md
      - architecture.md
