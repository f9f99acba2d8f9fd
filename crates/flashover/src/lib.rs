//! Fine-tunes mixture-of-experts language models.
