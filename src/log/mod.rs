//! The exec log: one record type, and the daemon's way to write it.

mod decode;
pub mod failure;
pub mod fold;
#[cfg(test)]
mod fuzz;
pub mod open;
pub mod record;
pub mod truncate;
pub mod write;
