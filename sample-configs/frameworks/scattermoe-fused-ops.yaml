# ScatterMoE and fused operations, for a mixture of experts.
plugins:
  training:
    moe:
      scattermoe:
        ep_degree: 1
    fused_ops_and_kernels:
      fast_loss: true
      fast_rms_layernorm: true
      fast_rope_embeddings: true
