//! The exec log: one record type, and its writer.

mod decode;
pub mod failure;
pub mod fold;
pub mod lines;
pub mod record;
mod truncate;
pub mod write;
