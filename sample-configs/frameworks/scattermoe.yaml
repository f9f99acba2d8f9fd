# ScatterMoE, for a mixture of experts.
plugins:
  training:
    moe:
      scattermoe:
        ep_degree: 1
