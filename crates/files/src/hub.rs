//! Models and data sets by folder or by Hugging Face Hub name.
