//! Gathers the facts about a caller and a file, for the log, `why` and `doctor`.

pub mod cgroup;
pub mod config;
pub mod exec;
#[cfg(test)]
mod fuzz;
pub mod process;
mod sender;
mod served;
pub mod syscall;

pub use process::Process;
pub use sender::Sender;
pub use served::Served;

/// The kernel follows no more than this in one path.
const MAX_SYMLINKS: u32 = 40;
