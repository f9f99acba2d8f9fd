//! Openmoe.
