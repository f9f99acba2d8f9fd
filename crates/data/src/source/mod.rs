//! Files and the Hub, to rows.

pub(crate) mod filter;
pub(crate) mod literal;
pub(crate) mod locate;
pub(crate) mod read;
pub(crate) mod row;
#[cfg(test)]
mod tests;
