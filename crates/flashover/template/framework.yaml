# cargo run --release -- train job.yaml --acceleration_framework_config_file framework.yaml
plugins:
  custom:
    plugin_name:
      beta: 1.0
