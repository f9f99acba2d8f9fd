//! Flashover plugin: grouped expert products over tokens sorted by expert.
