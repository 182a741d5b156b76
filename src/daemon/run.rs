//! The life of the daemon: start or take over, wait for a reason to stop, and stop.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use sd_notify::NotifyState;

use super::registry::{self, MountRecord};
use super::shared::{Daemon, Wakeup};
use super::state::SavedState;
use super::{diagnostics, new_mount, preflight, reload, stop_post, takeover, unmount};
use crate::config::Flags;
use crate::log::record::{Event, StopReason};
use crate::model::{Context, RawName, Result};
use crate::sys::{creds, memory, mount, systemd, threads};

/// How long a new daemon waits for its log before it sends READY=1.
const START_FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a stopping daemon waits for its requests, and then for its log.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
/// How long it waits for its log if callers are waiting. The next daemon writes what is left.
const HANDOVER_FLUSH_TIMEOUT: Duration = Duration::from_millis(250);
/// The unit's `RestartKillSignal=`.
const HAND_OVER: Signal = Signal::SIGUSR2;

/// Serves a mount until there is a reason to stop. With `create`, it makes missing directories.
pub fn run(flags: Flags, create: bool) -> Result<(MountRecord, StopReason)> {
    preflight::require_root("mount")?;
    diagnostics::init();
    memory::keep_heap_small();
    creds::forbid_core_dumps().cannot("forbid core dumps")?;
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, HAND_OVER]);
    signals.thread_block().cannot("block signals")?;
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    // The working directory may be about to be covered, or be on a disk that should be unmounted.
    std::env::set_current_dir("/").cannot("change to /")?;

    if systemd::is_supervising()
        && let Err(error) = stop_post::write()
    {
        tracing::warn!("cannot write the unit's stop-post script, and will keep trying: {error}");
    }
    let (mut sender, mut wakeups) = mpsc::channel();
    let mut stored = takeover::Stored::take();
    let daemon = match takeover::resume(&flags, &mut stored, &sender) {
        Some(daemon) => daemon,
        None => {
            // A takeover that failed late has left a session, which will report its own end.
            (sender, wakeups) = mpsc::channel();
            new_mount::start(&flags, create, &mut stored, &sender)
                .inspect_err(|error| diagnostics::log_start_error(flags.name.as_deref(), error))?
        }
    };
    let listen = move || {
        while signals.wait().is_ok_and(|signal| sender.send(Wakeup::Signal(signal)).is_ok()) {}
    };
    let reason = threads::spawn("signals", listen).map(|()| daemon.serve(&wakeups));
    daemon.stop(*reason.as_ref().unwrap_or(&StopReason::Signal));
    Ok((daemon.record.clone(), reason.cannot("start a thread")?))
}

impl Daemon {
    fn serve(self: &Arc<Self>, wakeups: &mpsc::Receiver<Wakeup>) -> StopReason {
        // Writes the `start` line now, in case of an early crash. Callers are served meanwhile.
        self.fs.pipeline.log.flush(START_FLUSH_TIMEOUT);
        systemd::notify(&[
            NotifyState::Ready,
            NotifyState::Status(&format!("serving {}", RawName::new(&self.record.mountpoint))),
        ]);
        let period = systemd::watchdog_period().unwrap_or(Duration::MAX);
        loop {
            match wakeups.recv_timeout(period) {
                Ok(Wakeup::Unmounted) => return StopReason::Unmounted,
                Ok(Wakeup::Signal(HAND_OVER)) if systemd::is_supervising() => {
                    return StopReason::Handover;
                }
                Ok(Wakeup::Signal(HAND_OVER)) => tracing::warn!(
                    "ignoring SIGUSR2: only systemd can keep the mount for the next daemon"
                ),
                Ok(Wakeup::Signal(Signal::SIGHUP)) => {
                    let this = Arc::clone(self);
                    _ = threads::spawn("reload", move || _ = reload::reload(&this));
                }
                Ok(Wakeup::Signal(_)) => return StopReason::Signal,
                // After a lazy unmount, only containers can reach the mount, and the probe cannot.
                Err(_) if self.fs.requests.has_answered_statfs() || !self.record.is_mounted() => {
                    systemd::notify(&[NotifyState::Watchdog])
                }
                Err(_) => {}
            }
        }
    }

    fn stop(&self, reason: StopReason) {
        systemd::notify(&[NotifyState::Stopping]);
        let hands_over = reason == StopReason::Handover;
        if !hands_over && let Err(error) = unmount::unmount_keeping_submounts(&self.record) {
            tracing::error!("{error}");
        }
        let deadline = Instant::now() + STOP_TIMEOUT;
        let is_drained = self.session.drain(deadline, || {
            self.fs.pipeline.drain();
            true
        });
        let running = self.fs.pipeline.take_running();
        self.log(Event::Stop { reason });
        let log = &self.fs.pipeline.log;
        if hands_over {
            log.flush(HANDOVER_FLUSH_TIMEOUT);
            return takeover::save_for_restart(self, running, is_drained);
        }
        // Our exit would end the connection too, but a thread stuck on a caller can delay it.
        _ = mount::abort_if_connected(&self.connection, self.record.device);
        if !log.flush(STOP_TIMEOUT) {
            log.save_unwritten(&registry::unwritten_lines(&self.record.log));
        }
        takeover::discard_backlog();
        let _lock = registry::lock();
        // The kernel may have given the device number to a new mount by now.
        let mut state = self.state.lock();
        let is_ours = |saved: SavedState| saved.mounted == state.mounted;
        if SavedState::load(self.record.device).map_or(state.is_unsaved, is_ours) {
            state.is_unsaved = false;
            self.record.remove();
        }
    }
}
