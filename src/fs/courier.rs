//! A child process for whatever may have to wait on the mount.
//!
//! A thread that waits for its own daemon cannot be killed, and would keep a dead daemon from
//! exiting. Nothing waits for the courier. If it is left stuck with no daemon to free it, it ends
//! the connection, which frees everyone.

use std::collections::BTreeSet;
use std::io::{self, BufRead, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{self, SigSet, Signal};
use nix::sys::stat::{UtimensatFlags, utimensat};
use parking_lot::{Condvar, Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::NodeId;
use crate::model::{Device, Text};
use crate::sys::fuse::Connection;
use crate::sys::{file, mount, systemd, threads};

/// Root setting both times of a directory to this, after the epoch, is a nudge: the kernel raises
/// an event for it, and the daemon leaves the disk alone.
pub const NUDGE_TIME: Duration = Duration::new(1, 657_865_663);

/// How long systemd has to start a successor.
const SUCCESSION_TIME: Duration = Duration::from_secs(20);

const ORPHANED: Signal = Signal::SIGUSR1;

/// In the order in which they are run: a nudge must not lead anyone to a stale name.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Errand {
    ForgetName { parent: NodeId, leaf: Text },
    ForgetContents(NodeId),
    Nudge { directory: Text },
}

#[derive(Serialize, Deserialize)]
pub struct Brief {
    pub device: Device,
    pub mountpoint: PathBuf,
    /// How often to send a statfs through the mount, for the watchdog.
    pub probe_every: Option<Duration>,
}

/// The daemon's end.
#[derive(Default)]
pub struct Courier {
    errands: Mutex<BTreeSet<Errand>>,
    arrived: Condvar,
}

impl Courier {
    pub fn start(brief: Brief, connection: Arc<Connection>) -> io::Result<Arc<Self>> {
        let courier = Arc::new(Self::default());
        let shared = Arc::clone(&courier);
        threads::spawn("courier", move || {
            loop {
                let Err(error) = shared.employ(&brief, &connection);
                tracing::warn!("the courier process failed, and is started again: {error}");
                std::thread::sleep(Duration::from_secs(1));
            }
        })?;
        Ok(courier)
    }

    /// Never waits.
    pub fn send(&self, errand: Errand) {
        self.errands.lock().insert(errand);
        self.arrived.notify_one();
    }

    fn employ(
        &self,
        brief: &Brief,
        connection: &Connection,
    ) -> io::Result<std::convert::Infallible> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("execfs").arg("courier").process_group(0).stdin(Stdio::piped());
        let mut child = command.stdout(connection.as_fd().try_clone_to_owned()?).spawn()?;
        drop(command);
        let result =
            tell(&mut child, brief).and_then(|()| self.dispatch(&mut child, brief.probe_every));
        _ = child.kill();
        _ = child.wait();
        result
    }

    fn dispatch(
        &self,
        child: &mut Child,
        check_every: Option<Duration>,
    ) -> io::Result<std::convert::Infallible> {
        loop {
            let mut errands = self.errands.lock();
            match check_every {
                _ if !errands.is_empty() => {}
                Some(period) => _ = self.arrived.wait_for(&mut errands, period),
                None => self.arrived.wait(&mut errands),
            }
            let batch = std::mem::take(&mut *errands);
            drop(errands);
            let alive = child
                .try_wait()?
                .map_or(Ok(()), |status| Err(io::Error::other(status.to_string())));
            if let Err(error) =
                alive.and_then(|()| batch.iter().try_for_each(|errand| tell(child, errand)))
            {
                self.errands.lock().extend(batch);
                return Err(error);
            }
        }
    }
}

fn tell(child: &mut Child, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    child.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write_all(&line)
}

/// The courier itself. Its standard input is the daemon, and its standard output the connection.
struct Work {
    brief: Brief,
    connection: Connection,
    /// Held for reading by an invalidation or a probe, which a successor is to see through. A probe
    /// may be all that holds an uncovered mount, and without that the successor would mount afresh.
    waiting: RwLock<()>,
}

pub fn run() -> io::Result<()> {
    SigSet::from(ORPHANED).thread_block()?;
    nix::sys::prctl::set_pdeathsig(ORPHANED)?;
    let mut first = String::new();
    if io::stdin().read_line(&mut first)? == 0 {
        return Ok(());
    }
    let connection = Connection::new(io::stdout().as_fd().try_clone_to_owned()?);
    let work = Arc::new(Work {
        brief: serde_json::from_str(&first)?,
        connection,
        waiting: RwLock::new(()),
    });

    let ((nudge, nudges), (finishing, finished)) = (mpsc::channel(), mpsc::channel::<()>());
    let shared = Arc::clone(&work);
    threads::spawn("errands", move || {
        let errands =
            io::stdin().lock().lines().map_while(|line| serde_json::from_str(&line.ok()?).ok());
        errands.for_each(|errand| shared.run(errand, &nudge));
        _ = signal::kill(nix::unistd::getpid(), ORPHANED);
    })?;
    // These two send requests. If they held the connection too, a kill of both the daemon and the
    // courier could leave them waiting for an answer, and keeping everyone else waiting as well.
    let shared = Arc::clone(&work);
    threads::spawn_without_descriptors("nudges", move || {
        nudges.iter().for_each(|directory| _ = shared.nudge(directory.as_path()));
        drop(finishing);
    })?;
    if let Some(period) = work.brief.probe_every {
        let shared = Arc::clone(&work);
        threads::spawn_without_descriptors("probe", move || shared.probe(period))?;
    }

    SigSet::from(ORPHANED).wait()?;
    if systemd::is_supervising() {
        let deadline = std::time::Instant::now() + SUCCESSION_TIME;
        _ = finished.recv_timeout(SUCCESSION_TIME);
        if let Some(idle) = work.waiting.try_write_until(deadline) {
            std::mem::forget(idle);
            return Ok(());
        }
    }
    Ok(mount::end_connection(&work.connection, work.brief.device)?)
}

impl Work {
    fn run(&self, errand: Errand, nudge: &mpsc::Sender<Text>) {
        let _waiting = self.waiting.read();
        match errand {
            Errand::ForgetName { parent, leaf } => {
                _ = self.connection.invalidate_name(parent.0, leaf.as_path().as_os_str())
            }
            Errand::ForgetContents(node) => _ = self.connection.invalidate_contents(node.0),
            Errand::Nudge { directory } => _ = nudge.send(directory),
        }
    }

    fn nudge(&self, directory: &Path) -> nix::Result<()> {
        let time = NUDGE_TIME.into();
        utimensat(self.on_mount(directory)?, ".", &time, &time, UtimensatFlags::NoFollowSymlink)
    }

    fn probe(&self, period: Duration) {
        loop {
            let waiting = self.waiting.read();
            _ = self.on_mount(Path::new("")).and_then(nix::sys::statfs::fstatfs);
            drop(waiting);
            std::thread::sleep(period);
        }
    }

    /// Fails once the mount point shows anything else, which a nudge would really change.
    fn on_mount(&self, path: &Path) -> nix::Result<OwnedFd> {
        let fd = file::locate_beneath(file::locate(&self.brief.mountpoint)?, path)?;
        let is_ours = file::stat_cached(&fd, "".as_ref())?.device == self.brief.device;
        if is_ours { Ok(fd) } else { Err(Errno::EXDEV) }
    }
}
