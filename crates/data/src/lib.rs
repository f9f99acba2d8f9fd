//! Files to text to tokens and labels to batches, for Flashover.
