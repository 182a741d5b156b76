//! System calls, and the only `unsafe` in the crate.

pub mod child;
pub mod confine;
pub mod creds;
pub mod file;
#[cfg(all(test, fuzzing))]
pub mod libfuzzer;
pub mod mountinfo;
pub mod xattr;
