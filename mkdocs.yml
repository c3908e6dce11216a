site_name: latenta
site_dir: build/manual
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - Learn: [concepts.md, tutorial.md]
  - Run a model: [transformers.md, models.md, serving.md, conversion.md, vllm.md]
  - Build an engine:
      - layer.md
      - operators.md
      - cpp.md
      - quantisation.md
      - sparse.md
      - deepseek-v4.md
      - context-parallel.md
      - flash-mla.md
      - ascend.md
  - Hardware: [backends.md, cuda.md, triton.md, benchmarks.md]
  - Reference: [api.md, wheels.md, environment.md, compatibility.md, architecture.md]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            docstring_options:
              warnings: false # One entry may explain several arguments.
            docstring_section_style: list
            heading_level: 3
            members_order: source
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
