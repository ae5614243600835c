site_name: anchorkit
theme:
  name: material
  font: false # The default loads fonts from Google.
  features: [content.code.copy, navigation.sections]
exclude_docs: "*.py"
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start: index.md
  - Guides:
      - guides/small-objects.md
      - guides/yolov5-to-a-board.md
      - guides/retinanet.md
  - Before training:
      - Planning: planning.md
      - tuning.md
      - anchor-free.md
      - generators.md
      - tiles.md
      - fitting.md
  - After training:
      - Scoring: evaluation.md
      - Deploying: deploying.md
  - The YOLO layer:
      - How it works: layer.md
      - Head: head.md
      - Loss: training.md
  - Reference:
      - commands.md
      - datasets.md
      - configs.md
      - Models: models.md
      - api.md
      - benchmarks.md
      - glossary.md

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
