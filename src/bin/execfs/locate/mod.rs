//! Finds what a command's DIR argument stands for: an exec log, or the directory under a mount.

mod log;
mod source;

pub use log::{log_path, log_paths, mount_with_log};
pub use source::open_source;
