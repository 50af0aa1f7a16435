site_name: wfl-gym
site_description: A Gymnasium environment for scheduling federated learning over a wireless uplink
exclude_docs: "*.py"
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]
markdown_extensions: [tables, pymdownx.superfences, {toc: {permalink: true}}]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Quick start: index.md
  - Tutorials:
      - For RL researchers: tutorial-rl.md
      - For wireless researchers: tutorial-wireless.md
  - The simulator:
      - model.md
      - environment.md
      - dynamics.md
      - radio.md
      - controls.md
      - algorithms.md
      - several-models.md
      - data.md
      - own-model.md
      - extending.md
  - Schedulers:
      - rules.md
      - agents.md
      - training.md
      - comparing.md
  - Results:
      - benchmark.md
      - results.md
      - paper.md
      - studies.md
      - theory.md
      - placement.md
      - speed.md
  - Reference:
      - settings.md
      - fields.md
      - api.md
      - contributing.md
