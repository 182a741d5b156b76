//! Processes, as `/proc` describes them.

mod caller;
pub mod cgroup;
mod file_call;
#[cfg(test)]
mod fuzz;
pub mod oom;
mod pod;
pub mod process;
pub mod syscall;
mod thread_state;
pub mod workload;

pub use caller::CallerProc;
pub use file_call::{FileCall, PathArgument};
pub use process::Process;
pub use thread_state::ThreadState;
