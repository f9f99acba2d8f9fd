//! Flashover plugin: flattened batches and variable-length flash attention.
