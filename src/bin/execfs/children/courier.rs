//! `execfs courier` makes the calls that may have to wait for the mount: see [`crate::fs::courier`].
//!
//! Standard input is the daemon, and standard output the connection.

use std::io::{self, BufRead};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use nix::sys::signal::{self, SigSet, Signal};
use parking_lot::RwLock;

use crate::fs::courier::{CourierConfig, CourierRequest, NOTIFY_TIME, NameEvent};
use crate::model::{Gid, RawName};
use crate::sys::fuse::Connection;
use crate::sys::mount_client::{MountClient, MountRequest, NameCall};
use crate::sys::{mount, systemd, threads};

/// How long systemd has to start the next daemon.
const RESTART_TIMEOUT: Duration = Duration::from_secs(20);

const DAEMON_ENDED: Signal = Signal::SIGUSR1;

/// Held for reading during an invalidation or a probe, which the next daemon has to answer. A probe
/// may be the last user of a lazily unmounted mount, which could not be taken over without it.
static IN_PROGRESS: RwLock<()> = RwLock::new(());

pub fn run() -> io::Result<()> {
    SigSet::from(DAEMON_ENDED).thread_block()?;
    nix::sys::prctl::set_pdeathsig(DAEMON_ENDED)?;
    let Some(first_line) = io::stdin().lines().next() else { return Ok(()) };
    let config: CourierConfig = serde_json::from_str(&first_line?)?;
    let connection = Arc::new(Connection::new(io::stdout().as_fd().try_clone_to_owned()?));

    let (notify, notifications) = mpsc::channel();
    let (notifying, all_notified) = mpsc::channel::<()>();
    let client = MountClient::spawn(config.mountpoint.clone(), config.device)?;
    threads::spawn("notify", move || {
        notifications.iter().for_each(|request| call_mount(&client, request));
        drop(notifying);
    })?;
    let shared = Arc::clone(&connection);
    threads::spawn("requests", move || {
        serve_requests(&shared, &notify);
        _ = signal::kill(nix::unistd::getpid(), DAEMON_ENDED);
    })?;
    if let Some(period) = config.probe_every {
        let client = MountClient::spawn(config.mountpoint, config.device)?;
        threads::spawn("probe", move || {
            loop {
                let in_progress = IN_PROGRESS.read();
                _ = client.send(MountRequest::Statfs);
                drop(in_progress);
                std::thread::sleep(period);
            }
        })?;
    }

    SigSet::from(DAEMON_ENDED).wait()?;
    while systemd::is_supervising() {
        let deadline = Instant::now() + RESTART_TIMEOUT;
        _ = all_notified.recv_timeout(RESTART_TIMEOUT);
        if let Some(idle) = IN_PROGRESS.try_write_until(deadline) {
            std::mem::forget(idle);
            return Ok(());
        }
        // If a new daemon is running, a caller holds the lock that we wait for: the mount is fine.
        if UnixStream::connect(&config.control).is_err() {
            break;
        }
    }
    Ok(mount::abort_if_connected(&connection, config.device)?)
}

/// Returns when the daemon has closed standard input.
fn serve_requests(connection: &Connection, notify: &mpsc::Sender<CourierRequest>) {
    let lines = io::stdin().lock().lines();
    for request in lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
        let _in_progress = IN_PROGRESS.read();
        match request {
            CourierRequest::InvalidateContents(node) => _ = connection.invalidate_contents(node.0),
            request => _ = notify.send(request),
        }
    }
}

fn call_mount(client: &MountClient, request: CourierRequest) {
    let call = |call, gid, path: &RawName| {
        client.send(MountRequest::Name { call, path: path.as_path().to_owned(), gid }).is_ok()
    };
    let raise = |name_call, event: NameEvent, path| call(name_call, event.gid(), path);
    match &request {
        CourierRequest::LookUpAgain(path) => _ = call(NameCall::LookUp, Gid(0), path),
        CourierRequest::NotifyRemoved { path, is_directory: false } => {
            raise(NameCall::Unlink, NameEvent::FileRemoved, path);
        }
        CourierRequest::NotifyRemoved { path, is_directory: true } => {
            raise(NameCall::Rmdir, NameEvent::DirectoryRemoved, path);
        }
        // Kubernetes watches a directory, and so sees a removal in it, only after IN_CREATE.
        CourierRequest::NotifyDirChanged { directory } => {
            if !raise(NameCall::Mkdir, NameEvent::DirectoryCreated, directory) {
                let directory = directory.as_path().to_owned();
                _ = client.send(MountRequest::SetTimes { directory, time: NOTIFY_TIME.into() });
            }
        }
        CourierRequest::InvalidateContents(_) => {}
    }
}
