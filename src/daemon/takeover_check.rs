//! Whether the next daemon could take over, and repairing what would prevent it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::control::NoTakeover;
use super::run::Daemon;
use super::{stop_post, takeover};
use crate::exec::SourceView;
use crate::model::{FileKind, Pid, reason};
use crate::sys::child::wait_until;
use crate::sys::selinux::{self, Label};
use crate::sys::systemd;

/// How long systemd has to store the descriptors when they are sent again. A command or a caller waits.
const STORE_TIMEOUT: Duration = Duration::from_millis(300);

impl Daemon {
    pub fn warn_unless_fds_are_stored(&self) {
        if !self.are_fds_stored() {
            tracing::warn!("no-takeover: {}. Run `execfs doctor`", not_stored());
        }
    }

    /// Repairs what it can, and returns what still prevents a takeover. Without systemd there is
    /// never one, and nobody expects one.
    pub fn prepare_takeover(&self) -> Option<NoTakeover> {
        if !systemd::is_supervising() {
            return None;
        }
        let saved = self.save_unsaved();
        if !self.are_fds_stored() {
            takeover::store_backlog(&self.fs.pipeline.log);
            takeover::store_fds(self);
            if !wait_until(STORE_TIMEOUT, || self.are_fds_stored()) {
                return Some(not_stored());
            }
        }
        saved.err().map(|error| NoTakeover::StateNotSaved { error: reason(error) })
    }

    /// Writes what could not be written when it changed, as when `/run` was full.
    pub fn save_unsaved(&self) -> io::Result<()> {
        let state = self.state.lock().save_if_unsaved(self.record.device);
        state.and(self.fs.save_unsaved()).and(stop_post::write())
    }

    /// systemd does not acknowledge FDSTORE=1. If we cannot tell, we raise no alarm.
    fn are_fds_stored(&self) -> bool {
        let is_stored = |fd: BorrowedFd| systemd::is_stored(fd).unwrap_or(true);
        is_stored(self.connection.as_fd()) && is_stored(self.fs.tree.source())
    }
}

fn not_stored() -> NoTakeover {
    // The kernel then takes the descriptor out of the message, and tells neither side.
    let is_denied = || -> io::Result<bool> {
        let device = Label::of_file(crate::sys::file::open_path("/dev/fuse".as_ref())?)?;
        let systemd = Label::of_process(Pid(1))?;
        Ok(systemd.denied(&device, FileKind::CharDevice.into(), &["read", "write"])?.is_some())
    };
    match selinux::is_enabled() && is_denied().unwrap_or(false) {
        true => NoTakeover::DeniedBySelinux,
        false => NoTakeover::NotStored,
    }
}
