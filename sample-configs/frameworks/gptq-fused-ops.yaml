# LoRA on a GPTQ checkpoint, with fused operations.
plugins:
  peft:
    quantization:
      auto_gptq:
        kernel: triton_v2
        from_quantized: true
      fused_ops_and_kernels:
        fast_loss: true
        fast_rms_layernorm: true
        fast_rope_embeddings: true
        base_layer: auto_gptq
        fused_lora: true
