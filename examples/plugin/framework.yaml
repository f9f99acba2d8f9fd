plugins:
  custom:
    simple_norm:
      threads: 128
      stop_below_loss: 0.5
