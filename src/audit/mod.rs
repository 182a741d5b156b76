//! Noticing exec attempts, and the log that they go to.

pub mod attempts;
pub mod log;
pub mod read;
pub mod record;
