# The settings that both languages share. build.py adds the language and the list of pages.
site_name: cutegemm
site_description: Hopper GEMMs in CuTe C++ and the CuTe DSL, and a PyTorch library made of them
use_directory_urls: false
validation: false # links.py checks the built pages, which also covers links between the languages
theme:
  custom_dir: theme
  font: false # so that a page asks nothing of any other host
  icon:
    logo: lucide/grid-3x3
  features:
    - content.code.copy
    - content.tabs.link
    - navigation.sections
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: lucide/sun, name: Dark 深色 }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: lucide/moon, name: Light 浅色 }
extra:
  scope: / # so that both languages remember the same theme and tab
  alternate: true # shows partials/alternate.html
extra_css:
  - assets/site.css
markdown_extensions:
  - attr_list
  - md_in_html
  - tables
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.tabbed: { alternate_style: true }
