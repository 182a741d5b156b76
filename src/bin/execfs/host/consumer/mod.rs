//! The processes that run plugins, and the directory that each of them really sees.

pub mod discover;
mod facts;
mod inspect;
pub mod kind;
mod root;
mod watch;

pub use facts::{Consumer, ConsumerId, VolumeSource, Watch};
pub use inspect::{ConsumerProcess, source_behind};
