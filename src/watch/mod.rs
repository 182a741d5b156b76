//! The thread that follows changes in the source, whether made through the mount or not.

mod inventory;
mod noexec;
mod plugins;

use std::io;
use std::path::Path;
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

/// With `resume`, it first catches up with what changed while no daemon was running.
pub fn start(fs: &Arc<Filesystem>, run_dir: &Path, resume: bool) -> io::Result<()> {
    fs.start_storing_open_files()?;
    let inventory = Inventory::open(&run_dir.join("drivers"), resume)?;
    let mut plugins = PluginWatcher::new(Arc::clone(fs), inventory, resume);
    let marker = run_dir.join("was-noexec");
    let fs = Arc::clone(fs);
    threads::spawn("watcher", move || {
        let mut noexec = NoexecWatcher::new(&*fs.tree, marker);
        fs.follows_noexec.store(noexec.is_some(), Ordering::Relaxed);
        loop {
            if let Some(Err(error)) = noexec.as_ref().map(|it| it.update(&*fs.tree)) {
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
            let timeout =
                due.map(|due| due.saturating_duration_since(Instant::now()).as_millis() as u16);
            _ = poll(&mut fds, PollTimeout::from(timeout));
        }
    })
}
