//! From an exec to its lines in the log.
//!
//! Each module in [`detect`] notices execs in its own way, and describes each as an [`attempt::Attempt`].
//! [`recorder::Recorder::record`] turns that into the `exec` line, once [`starts`] knows whether the
//! program started, and [`exits`] adds the `exit` line.
//! Until both are recorded, a [`note::Note`] lets the next daemon finish the job.

mod attempt;
mod auditor;
mod bad_end;
mod detect;
mod exits;
mod note;
mod process;
mod recorder;
mod running_call;
mod starts;
mod wakeups;

pub use auditor::Auditor;
pub use detect::fuse::ExecRequest;
pub use note::Running;
pub use running_call::RunningCall;
