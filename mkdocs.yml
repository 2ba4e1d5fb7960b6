site_name: Spectral-Refiner
site_description: A differentiable spectral solver, neural operators, and fine-tuning against the PDE residual
strict: true
exclude_docs: "*.pyc\n/hooks.py"
hooks: [docs/hooks.py]
validation:
  nav: { omitted_files: warn }
  links: { anchors: warn, unrecognized_links: warn }

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: ["docs/hooks.py:ShapesAsText"]
            docstring_style: google
            docstring_options: { warn_missing_types: false, warn_unknown_params: false, returns_multiple_items: false }
            show_root_heading: true
            show_source: false
            members_order: source
            filters: ["!^_"]

nav:
  - index.md
  - Tutorials:
      - tutorials/first-simulation.md
      - tutorials/main-job.md
      - tutorials/own-data.md
      - tutorials/own-model.md
      - tutorials/own-equation.md
  - Guides:
      - solver.md
      - flows.md
      - obstacles.md
      - particles.md
      - equations.md
      - closures.md
      - simulate.md
      - presets.md
      - importing.md
      - training.md
      - long-forecasts.md
      - method.md
      - recovery.md
      - clusters.md
  - Results:
      - results.md
      - fno-benchmark.md
      - bsp-results.md
      - speed.md
  - Reference:
      - api/torch_cfd.md
      - api/data_gen.md
      - api/fno.md
      - api/finetune.md
      - commands.md
      - file-format.md
      - internals.md
      - kernel.md
      - gpu.md
