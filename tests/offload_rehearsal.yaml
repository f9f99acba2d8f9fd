plugins:
  training:
    memory:
      offload:
        rehearse_on_cpu: true
