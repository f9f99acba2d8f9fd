# LoRA on weights quantized to NF4, with fused operations.
plugins:
  peft:
    quantization:
      bitsandbytes:
        quant_type: nf4
        no_peft_model: false
      fused_ops_and_kernels:
        fast_loss: true
        fast_rms_layernorm: true
        fast_rope_embeddings: true
        base_layer: bitsandbytes
        fused_lora: true
