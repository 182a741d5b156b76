//! The model of execve: facts about a caller and a file in; cause, errno and remedy out.

pub mod access;
mod context;
pub mod error;
pub mod format;
pub mod label;
pub mod predict;
pub mod wording;

pub use context::{ExecContext, SourceView};
