site_name: tensorway
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the default fonts come from the network
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

extra_css: [docs/site/style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

hooks: [docs/site/pages.py]

plugins:
  - search:
      separator: '[\s\-.,()]+'
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false
            docstring_style: null
            extensions: [docs/site/docstrings.py]
            filters: public
            group_by_category: false
            inherited_members: true
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_overloads: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

# Paths start at the repository's root: see docs/site/pages.py.
nav:
  - Start:
      - Overview: README.md
      - docs/recipes.md
      - docs/terms.md
      - docs/command-line.md
      - docs/platforms.md
  - Tensors:
      - docs/hand-offs.md
      - docs/dtypes.md
      - docs/tables.md
      - docs/files.md
      - docs/memory.md
      - docs/kernel.md
  - Models:
      - docs/models.md
      - docs/bridge.md
      - docs/export.md
      - docs/compare.md
      - docs/gradients.md
  - Serving:
      - docs/serving.md
      - docs/batching.md
      - docs/protocol.md
  - Frameworks and devices:
      - docs/jax.md
      - docs/arrow.md
      - docs/openvino.md
      - docs/litert.md
      - docs/cuda.md
      - docs/vendors.md
  - Extending:
      - docs/plugins.md
      - docs/runtimes.md
  - API reference:
      - docs/reference/tensorway.md
      - docs/reference/serving.md
      - docs/reference/plugins.md
      - docs/reference/testing.md
  - Project:
      - docs/releases.md
      - docs/upgrading.md
      - docs/benchmarks.md
      - docs/architecture.md
      - CONTRIBUTING.md
