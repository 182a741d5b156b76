//! Finds the exec log that a command's DIR argument stands for.

mod log;

pub use log::{log_path, log_paths, mount_with_log};
