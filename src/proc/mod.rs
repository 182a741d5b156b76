//! Processes, as `/proc` describes them.

mod caller;
pub mod cgroup;
#[cfg(test)]
mod fuzz;
pub mod oom;
mod pod;
pub mod process;
pub mod syscall;
pub mod workload;

pub use caller::CallerProc;
pub use process::Process;
