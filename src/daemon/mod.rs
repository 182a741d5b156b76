//! The life of the serving process: start, takeover, reload, signals and the control socket.

pub mod control;
pub mod registry;
pub mod remote;
