//! Flashover's plugin framework.
