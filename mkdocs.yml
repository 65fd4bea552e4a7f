site_name: tlpool
site_description: A compile worker pool for TileLang GPU kernels
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the default would have each reader's browser fetch fonts from a third party
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Start here:
      - What tlpool does: index.md
      - install.md
      - tutorial.md
  - Guides:
      - running.md
      - rehearsals.md
      - recordings.md
      - sweeps.md
      - tuning.md
      - python.md
      - cache.md
      - remote.md
      - clusters.md
  - Recipes:
      - ci.md
      - serving.md
      - fleet.md
  - When it goes wrong:
      - troubleshooting.md
      - faults.md
  - Reference:
      - cli.md
      - api.md
      - settings.md
      - gpus.md
      - releases.md
      - formats.md
      - limits.md
      - speed.md
      - glossary.md
  - Development:
      - contributing.md
      - architecture.md
