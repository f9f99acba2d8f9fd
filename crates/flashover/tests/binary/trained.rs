//! Which model `eval` and `generate` take from a job that trains one.
