//! Tells the user's mistakes (exit status 1) from every other failure (exit status 203).

/// An error that the user can cure by changing a key, a flag or a file.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Mistake(#[from] anyhow::Error);

/// Whether `error`, under any context added since, is a [`Mistake`].
pub fn is_mistake(error: &anyhow::Error) -> bool {
    error.is::<Mistake>()
}

/// Marks a result's error as the user's.
pub trait Blame<T> {
    /// Keeps the error's message and causes, and makes it a [`Mistake`].
    fn users_mistake(self) -> anyhow::Result<T>;
}

impl<T, E: Into<anyhow::Error>> Blame<T> for Result<T, E> {
    fn users_mistake(self) -> anyhow::Result<T> {
        self.map_err(|error| Mistake(error.into()).into())
    }
}

/// Builds a [`Mistake`] from a format string. Name the file, line or key, and the remedy.
#[macro_export]
macro_rules! mistake {
    ($($message:tt)+) => {
        ::anyhow::Error::new($crate::Mistake::from(::anyhow::anyhow!($($message)+)))
    };
}

/// Returns early with a [`mistake!`].
#[macro_export]
macro_rules! refuse {
    ($($message:tt)+) => {
        return Err($crate::mistake!($($message)+))
    };
}
