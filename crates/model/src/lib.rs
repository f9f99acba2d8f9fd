//! Flashover's decoder, its model families, and Hugging Face weights in and out.
