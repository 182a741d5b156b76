//! What the daemon's threads share.

use std::sync::Arc;

use jiff::Timestamp;
use nix::sys::signal::Signal;
use parking_lot::Mutex;

use super::registry::MountRecord;
use super::state::SavedState;
use crate::config::Flags;
use crate::fs::{Filesystem, Session};
use crate::log::record::Event;
use crate::sys::fuse::Connection;

pub struct Daemon {
    pub flags: Flags,
    pub record: MountRecord,
    pub started: Timestamp,
    pub fs: Arc<Filesystem>,
    pub connection: Arc<Connection>,
    pub session: Session,
    pub state: Mutex<SavedState>,
    /// Why the file on disk is not the one in force.
    pub config_error: Mutex<Option<String>>,
    pub reload_lock: Mutex<()>,
}

/// What the main thread waits for.
pub enum Wakeup {
    Signal(Signal),
    /// The FUSE connection has ended.
    Unmounted,
}

impl Daemon {
    pub fn log(&self, event: Event) {
        self.fs.pipeline.log.record(None, Timestamp::now(), event);
    }
}
