//! The one error type. The binding puts the operator's public name in front of each message.

use std::fmt::Display;

/// Why a call was refused or failed. Each variant becomes the Python exception of its name.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// An argument has the wrong type or dtype.
    #[error("{0}")]
    Type(String),
    /// An argument has the wrong shape, device, layout or value.
    #[error("{0}")]
    Value(String),
    /// Working memory could not be had.
    #[error("{0}")]
    Memory(String),
    /// A driver, a device or a kernel pack failed.
    #[error("{0}")]
    Runtime(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// "`argument` must `expected`, got `got`", for a wrong shape or value.
    #[cold]
    pub fn value(argument: &str, expected: impl Display, got: impl Display) -> Self {
        Self::Value(format!("{argument} must {expected}, got {got}"))
    }

    /// "`argument` must `expected`, got `got`", for a wrong type or dtype.
    #[cold]
    pub fn kind(argument: &str, expected: impl Display, got: impl Display) -> Self {
        Self::Type(format!("{argument} must {expected}, got {got}"))
    }

    /// The same error, with the name of the function that was called in front.
    pub fn within(mut self, caller: &str) -> Self {
        let (Self::Type(text) | Self::Value(text) | Self::Memory(text) | Self::Runtime(text)) =
            &mut self;
        *text = format!("{caller}: {text}");
        self
    }
}
