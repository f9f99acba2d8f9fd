# LoRA on weights quantized to NF4, without padding.
plugins:
  peft:
    quantization:
      bitsandbytes:
        quant_type: nf4
        no_peft_model: false
  training:
    attention:
      padding_free:
        method: huggingface
