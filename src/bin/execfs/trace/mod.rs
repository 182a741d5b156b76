//! `execfs trace`: each call of a plugin, as the kernel sees it. The daemon uses nothing of this.
//!
//! The program in `bpf` picks out the calls in [`directories`]. [`tracer`] puts its events together,
//! [`kind`] says what each call is, and [`judge`] gives each call that has ended its cause.

mod call;
mod caller;
pub mod directories;
mod event;
mod judge;
mod kernel;
mod kind;
mod tracer;

pub use call::{Call, End, Hidden};
pub use judge::CallVerdict;
pub use kernel::Dropped;
pub use tracer::Tracer;
