//! Errors that end a command: what was being done, why it failed, and what to do next.

use std::{fmt, io};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{message}")]
pub struct Error {
    pub message: String,
    pub next_step: Option<String>,
    /// The fault is in the arguments or the configuration: exit status 2, not 1.
    pub is_usage: bool,
}

impl Error {
    /// The work failed.
    pub fn failed(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), next_step: None, is_usage: false }
    }

    /// Bad usage or bad configuration.
    pub fn usage(message: impl fmt::Display) -> Self {
        Self { is_usage: true, ..Self::failed(message) }
    }

    pub fn next(self, step: impl fmt::Display) -> Self {
        Self { next_step: Some(step.to_string()), ..self }
    }
}

/// A system error in the C library's words, without Rust's "(os error 2)".
pub fn reason(error: impl Into<io::Error>) -> String {
    let text = error.into().to_string();
    text.split_once(" (os error ").map_or(text.as_str(), |(words, _)| words).to_owned()
}

pub trait Context<T> {
    /// Turns a system error into "cannot `action`: reason".
    fn cannot(self, action: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|error| Error::failed(format!("cannot {action}: {}", reason(error))))
    }
}
