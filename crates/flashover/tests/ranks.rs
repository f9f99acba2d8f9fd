//! Jobs that several processes share.
