//! The replaceable parts of Flashover's decoder, and their plain implementations in burn.
