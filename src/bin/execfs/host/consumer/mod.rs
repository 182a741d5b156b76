//! The processes that run plugins, and the directory that each of them really sees.

mod cri;
pub mod discover;
mod facts;
mod inspect;
pub mod invocation;
pub mod kind;
pub mod log;
mod root;
pub mod running;
pub mod stat;
pub mod units;
mod watch;

pub use facts::{Consumer, ConsumerId, Program, VolumeSource, Watch};
pub use inspect::{ConsumerProcess, source_behind};
