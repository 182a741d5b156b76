//! Handing a mount from one daemon to the next, through systemd's file descriptor store.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use nix::errno::Errno;

use super::components::{Components, StartKind};
use super::diagnostics::one_line;
use super::registry::{self, MountRecord};
use super::run::Daemon;
use super::state::SavedState;
use super::{own_files, reload};
use crate::audit::call::SavedCall;
use crate::config::{self, Config, Flags, Loaded};
use crate::exec::SourceView;
use crate::fs::{NodeId, STORED_NODE};
use crate::log::write::Log;
use crate::model::{Device, RawName, Result, reason};
use crate::sys::fuse::Connection;
use crate::sys::systemd::{self, Keep};
use crate::sys::{mount, threads};

/// Names in the store. The first is followed by the device, and the last by a number.
const CONNECTION: &str = "fuse.";
const SOURCE: &str = "source";
const BACKLOG: &str = "backlog";
const RUNNING: &str = "running.";

/// How far back a kernel that cannot resend is searched for a request that was never answered.
const OLDEST_REQUEST: u64 = 1 << 22;

/// What the last daemon has left in systemd's store.
pub struct Stored {
    fds: HashMap<String, OwnedFd>,
    /// The log that has taken the backlog, with its path and mount point.
    log: Option<(Arc<Log>, [PathBuf; 2])>,
}

impl Stored {
    pub fn take() -> Self {
        Self { fds: systemd::stored(), log: None }
    }
}

/// Gives systemd the descriptors that the next daemon needs, even after a crash.
pub fn store_fds(daemon: &Daemon) {
    let Device { major, minor } = daemon.record.device;
    let stored = systemd::store(SOURCE, daemon.fs.tree.source(), Keep::Always).and_then(|()| {
        systemd::store(
            &format!("{CONNECTION}{major}.{minor}"),
            daemon.connection.as_fd(),
            Keep::UntilHangUp,
        )
    });
    if let Err(error) = stored {
        tracing::warn!(
            "cannot give systemd the connection, so a restart would drop the mount: {error}"
        );
    }
}

/// Starts the log with the last daemon's backlog, or else gives systemd a new one.
pub fn start_log(path: &Path, mountpoint: &Path, stored: &mut Stored) -> Result<Arc<Log>> {
    // A takeover that has failed may have started it already.
    match stored.log.take() {
        Some((log, paths)) if paths == [path, mountpoint] => return Ok(log),
        Some((log, [path, _])) if !log.flush(Duration::from_secs(1)) => {
            log.save_unwritten(&registry::unwritten_lines(&path));
        }
        _ => {}
    }
    let log = Arc::new(Log::start(path, mountpoint, stored.fds.remove(BACKLOG))?);
    stored.log = Some((Arc::clone(&log), [path.into(), mountpoint.into()]));
    if !log.has_inherited_backlog() {
        discard_backlog();
        store_backlog(&log);
    }
    Ok(log)
}

pub fn store_backlog(log: &Log) {
    let store = |file: fs::File| systemd::store(BACKLOG, file.as_fd(), Keep::Always);
    if let Err(error) = log.backlog().and_then(store) {
        tracing::warn!("cannot give systemd the backlog, so a crash would lose records: {error}");
    }
}

pub fn discard_backlog() {
    systemd::discard(BACKLOG);
}

/// Saves the rest, which a crash loses: files that were just replaced, and running plugins' pidfds.
pub fn save_for_restart(daemon: &Daemon, running: Vec<(SavedCall, OwnedFd)>, is_clean: bool) {
    for (node, fd) in daemon.fs.tree.nodes.unlinked_fds() {
        _ = systemd::store(&format!("{STORED_NODE}{}", node.0), fd.as_fd(), Keep::Always);
    }
    for (index, (_, pidfd)) in running.iter().enumerate() {
        _ = systemd::store(&format!("{RUNNING}{index}"), pidfd.as_fd(), Keep::Always);
    }
    if let Some(why) = daemon.prepare_takeover() {
        tracing::error!("no-takeover: {why}");
    }
    let mut state = daemon.state.lock();
    state.is_clean = is_clean;
    state.running = running.into_iter().map(|(running, _)| running).collect();
    if let Err(error) = state.save(daemon.record.device) {
        tracing::warn!("cannot save the state, so the next daemon will report a crash: {error}");
    }
}

/// Takes over the mount that systemd has kept, if there is one and it can be done.
pub fn resume(flags: &Flags, stored: &mut Stored) -> Option<Arc<Daemon>> {
    let names: Vec<_> = stored.fds.keys().filter(|name| *name != BACKLOG).cloned().collect();
    let found = names.iter().find_map(|name| {
        let (major, minor) = name.strip_prefix(CONNECTION)?.split_once('.')?;
        let device = Device { major: major.parse().ok()?, minor: minor.parse().ok()? };
        Some((device, Arc::new(Connection::new(stored.fds.remove(name)?))))
    });
    let alive = found.filter(|(_, connection)| connection.is_alive());
    let daemon = alive.and_then(|(device, connection)| {
        let give_up = |error| {
            tracing::error!(
                "cannot take over from the last daemon: {}. Making a new mount: restart the \
                 containers that hold the old one",
                reason(error)
            );
            _ = mount::abort_if_connected(&connection, device);
        };
        take_over(flags, device, &connection, stored).map_err(give_up).ok()
    });
    let is_needed = |name: &&String| {
        daemon.is_some()
            && (name.starts_with(CONNECTION) || name.starts_with(STORED_NODE) || *name == SOURCE)
    };
    names.iter().filter(|name| !is_needed(name)).for_each(|name| systemd::discard(name));
    stored.fds.retain(|name, _| name == BACKLOG);
    daemon
}

fn take_over(
    flags: &Flags,
    device: Device,
    connection: &Arc<Connection>,
    stored: &mut Stored,
) -> io::Result<Arc<Daemon>> {
    let lost = |what| io::Error::other(format!("{what} is lost"));
    let saved = SavedState::load(device)?;
    let record = registry::all()
        .into_iter()
        .find(|record| record.device == device)
        .ok_or_else(|| lost("its record"))?;
    let source = stored.fds.remove(SOURCE).ok_or_else(|| lost("its source directory"))?;

    // The kernel has cached what the old grants gave, so those stay until a reload replaces them.
    let loaded = load(flags, &record);
    let config = loaded.as_ref().map_or_else(
        |_| saved.config.clone(),
        |loaded| {
            let Config { name, kind, log, passthrough, caller_memory, read_only, .. } =
                loaded.config.clone();
            Config {
                name,
                kind,
                log,
                passthrough,
                caller_memory,
                read_only,
                ..saved.config.clone()
            }
        },
    );
    let record = MountRecord {
        name: config.name.clone(),
        kind: config.kind,
        log: config.log.clone(),
        ..record
    };
    _ = record.save();
    let log = start_log(&config.log, &record.mountpoint, stored).map_err(io::Error::other)?;
    let components = Components::new(
        record,
        Arc::clone(connection),
        source,
        &config,
        log,
        &saved.init.request,
        StartKind::Takeover,
    )?;
    if components.session.init_reply != saved.init.reply {
        return Err(io::Error::other("its reply to the kernel's INIT differs from ours"));
    }
    let mut handed_over = Vec::new();
    let mut files = Vec::new();
    for (name, fd) in stored.fds.drain() {
        if let Some(node) = name.strip_prefix(STORED_NODE).and_then(|id| id.parse().ok()) {
            files.push((NodeId(node), fd));
        } else if let Some(running) = name
            .strip_prefix(RUNNING)
            .and_then(|index| saved.running.get(index.parse::<usize>().ok()?))
        {
            handed_over.push((running.clone(), fd));
        }
    }
    components.fs.pipeline.resume(connection, handed_over);
    components.fs.adopt_files(files);
    let crashed = !saved.is_clean;
    if crashed {
        resend_or_fail_requests(&components)?;
    }

    let was_read_only = saved.config.read_only;
    let state = SavedState {
        takeovers: saved.takeovers.saturating_add(1),
        config,
        is_clean: false,
        running: Vec::new(),
        ..saved
    };
    let grants = loaded.as_ref().map_or(&state.config, |loaded| &loaded.config).grants.len();
    let daemon = components.serve(flags, state)?;
    daemon.log_start(grants, StartKind::Takeover, crashed);
    let after = if crashed { "after a crash" } else { "after a clean stop" };
    tracing::info!("took over {} {after}", RawName::new(&daemon.record.mountpoint));
    if let Err(error) = reload::apply(&daemon, loaded) {
        tracing::error!("continuing with the last good policy: {}", one_line(&error));
    }
    daemon.show_read_only(was_read_only);
    daemon.start_services(StartKind::Takeover)?;
    Ok(daemon)
}

fn load(flags: &Flags, record: &MountRecord) -> Result<Loaded> {
    let loaded = config::load(flags)?;
    let (policy_file, mount) = (flags.config.as_deref(), [&*record.source, &*record.mountpoint]);
    own_files::require_data_outside(Path::new("/"), &loaded.config, policy_file, mount)?;
    Ok(loaded)
}

/// A request that the last daemon read and never answered would wait for ever.
fn resend_or_fail_requests(components: &Components) -> io::Result<()> {
    if components.fs.kernel().resend {
        return Ok(components.connection.resend()?);
    }
    // On ESTALE, the kernel walks the path and tries once more. An id that is not waiting is ignored.
    let connection = Arc::clone(&components.connection);
    let fail = move |id: u64| _ = connection.fail_request(id, Errno::ESTALE);
    let last_ids = components.fs.requests.last_id_range();
    last_ids.clone().step_by(2).for_each(&fail);
    // The older ids can never be ours, so the start need not wait for them.
    threads::spawn("old-requests", move || {
        (last_ids.start.saturating_sub(OLDEST_REQUEST).max(2)..=last_ids.start)
            .rev()
            .step_by(2)
            .for_each(fail)
    })
}
