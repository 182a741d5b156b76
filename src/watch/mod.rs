//! The thread that follows changes in the source, whether made through the mount or not.

mod changes;
mod inventory;
mod noexec;
mod plugins;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::fs::Filesystem;
use crate::sys::threads;
use inventory::Inventory;
use noexec::NoexecWatcher;
use plugins::PluginWatcher;

/// The pause after each round, in which the kernel merges a busy source's events.
const PAUSE: Duration = Duration::from_millis(10);

/// It first catches up with what changed while no daemon was running. `inventory_copy` is where the
/// list of files outlasts a stop.
pub fn start(
    fs: &Arc<Filesystem>,
    run_dir: &Path,
    inventory_copy: PathBuf,
    is_takeover: bool,
) -> io::Result<()> {
    fs.start_storing_open_files()?;
    let (inventory, inherited) = Inventory::open(run_dir, inventory_copy, is_takeover);
    let mut plugins = PluginWatcher::new(Arc::clone(fs), inventory, inherited);
    let marker = run_dir.join("was-noexec");
    let fs = Arc::clone(fs);
    threads::spawn("watcher", move || {
        let mut noexec = NoexecWatcher::new(&*fs.tree, marker);
        fs.follows_noexec.store(noexec.is_some(), Ordering::Relaxed);
        loop {
            if let Some(Err(error)) = noexec.as_ref().map(|watcher| watcher.update(&*fs.tree)) {
                tracing::warn!("cannot follow the source's remount; see `execfs status`: {error}");
                noexec = None;
            }
            for old in fs.replaced_policies.take() {
                plugins.notify_of_grants_since(&old);
            }
            let due = plugins.update();
            std::thread::sleep(PAUSE);
            let fds = [plugins.inotify.fd(), Some(fs.replaced_policies.as_fd())];
            let mut fds: Vec<_> =
                fds.into_iter().flatten().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            fds.extend(noexec.as_ref().map(NoexecWatcher::poll_fd));
            let wait = due.map(|due| due.saturating_duration_since(Instant::now()));
            _ = poll(&mut fds, wait.and_then(|wait| PollTimeout::try_from(wait).ok()));
        }
    })
}
