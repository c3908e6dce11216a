site_name: latenta
site_dir: build/manual
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - Start: [wheels.md, concepts.md, tutorial.md]
  - Run a model: [transformers.md, models.md, serving.md, conversion.md, vllm.md, llama-cpp.md]
  - Build an engine:
      - layer.md
      - operators.md
      - embedding.md
      - cpp.md
      - quantisation.md
      - sparse.md
      - deepseek-v4.md
      - context-parallel.md
      - flash-mla.md
      - ascend.md
  - Hardware: [backends.md, cuda.md, triton.md, benchmarks.md]
  - Reference: [api.md, environment.md, compatibility.md]
  - For contributors: [architecture.md, cpu-kernels.md, cuda-kernels.md, triton-kernels.md, maintaining.md]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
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
