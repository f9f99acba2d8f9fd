//! Hugging Face Hub downloads and users' text files for Flashover.
