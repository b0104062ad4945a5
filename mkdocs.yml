site_name: fastai_ext
theme:
  name: readthedocs
hooks: [tools/site.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [tools/docstrings.py]
            docstring_options:
              {warnings: false, returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            line_length: 100
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            # Whatever the reference shows is public for good. Only the pack calls these members.
            filters:
              - "!^(_|on_)"
              - "!^(apply|coarse_logits|crop_shape|denominator|for_bands|momentum)$"
              - "!^(prepare|scale_for|shape_for|true_pixels|unstretch|with_best_min_area)$"
nav:
  - Home: index.md
  - From the command line:
      - data.md
      - command-line.md
      - guides/labelling.md
      - guides/large-images.md
      - scores.md
      - guides/shipping.md
      - guides/inspection.md
  - In Python:
      - callbacks.md
      - training.md
      - compatibility.md
  - For both:
      - models.md
      - resuming.md
      - processes.md
  - Reference:
      - commands.md
      - config.md
      - api.md
      - formats.md
      - patches.md
      - limits.md
      - performance.md
      - changelog.md
      - architecture.md
