# cargo run --release -- train job.yaml --acceleration_framework_config_file framework.yaml --acceleration auto
plugins:
  custom:
    plugin_name:
      threads: 256
