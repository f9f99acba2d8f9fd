# Experts divided over two ranks.
plugins:
  training:
    moe:
      scattermoe:
        ep_degree: 2
