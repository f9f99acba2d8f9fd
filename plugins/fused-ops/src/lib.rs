//! Flashover plugin: fused norm, rotary embedding, activation and loss.
