# LoRA on weights quantized to NF4.
plugins:
  peft:
    quantization:
      bitsandbytes:
        quant_type: nf4
        no_peft_model: false
