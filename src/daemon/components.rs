//! Putting a daemon together. A new mount and a takeover both go through these steps.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use jiff::Timestamp;
use nix::sys::statvfs::{FsFlags, fstatvfs};
use parking_lot::Mutex;

use super::registry::{self, MountRecord};
use super::run::Daemon;
use super::state::SavedState;
use super::{control, server};
use crate::config::{Config, Flags};
use crate::exec::SourceView;
use crate::fs::courier::CourierConfig;
use crate::fs::{Filesystem, InitializedSession, Tables};
use crate::log::record::{Event, Start};
use crate::log::write::Log;
use crate::model::{Pid, RawName, reason};
use crate::pipeline::Pipeline;
use crate::policy::Policy;
use crate::sys::fuse::Connection;
use crate::sys::{file, mount, systemd};
use crate::watch;

/// A daemon that reads no request yet.
pub struct Components {
    pub record: MountRecord,
    pub connection: Arc<Connection>,
    pub fs: Arc<Filesystem>,
    pub session: InitializedSession,
}

#[derive(Clone, Copy, PartialEq)]
pub enum StartKind {
    NewMount,
    Takeover,
}

impl Components {
    pub fn new(
        record: MountRecord,
        connection: Arc<Connection>,
        source: OwnedFd,
        config: &Config,
        log: Arc<Log>,
        init: &[u8],
        kind: StartKind,
    ) -> io::Result<Self> {
        let run_dir = registry::directory(record.device);
        let policy = Policy::new(config.grants.clone());
        let tables =
            Tables::open(&run_dir, kind == StartKind::Takeover, record.device, source, policy)?;
        let pipeline = Pipeline::start(log, tables.tree(), config.kind, config.caller_memory)?;
        let fs = Arc::new(Filesystem::new(
            tables,
            Arc::clone(&connection),
            pipeline,
            config.kind,
            config.passthrough,
            config.read_only,
        )?);
        let session = InitializedSession::new(Arc::clone(&fs), init)?;
        Ok(Self { record, connection, fs, session })
    }

    /// Starts to answer requests.
    pub fn serve(self, flags: &Flags, mut state: SavedState) -> io::Result<Arc<Daemon>> {
        let Self { record, connection, fs, session } = self;
        state.save_change(record.device);
        let session = session.serve(&connection)?;
        Ok(Arc::new(Daemon {
            flags: flags.clone(),
            record,
            started: Timestamp::now(),
            fs,
            connection,
            session,
            state: Mutex::new(state),
            config_error: Mutex::default(),
            reload_lock: Mutex::default(),
        }))
    }
}

impl Daemon {
    /// Starts the courier, the source watcher and the control socket.
    pub fn start_services(self: &Arc<Self>, kind: StartKind) -> io::Result<()> {
        let MountRecord { device, mountpoint, .. } = self.record.clone();
        let control = control::socket_path(device);
        let probe_every = systemd::watchdog_period();
        let courier = CourierConfig { device, mountpoint, control, probe_every };
        self.fs.start_courier(courier)?;
        let copy = self.record.inventory_copy();
        watch::start(&self.fs, &registry::directory(device), copy, kind == StartKind::Takeover)?;
        server::start(self)
    }

    /// Makes the mount show as `ro` if it takes no change. `was_read_only` is the last daemon's setting.
    pub fn show_read_only(&self, was_read_only: bool) {
        let source = fstatvfs(self.fs.tree.source()).map(|source| source.flags());
        let read_only = self.state.lock().config.read_only
            || source.is_ok_and(|flags| flags.contains(FsFlags::ST_RDONLY));
        if (read_only || was_read_only) && self.record.is_mounted() {
            let root = file::open_path(&self.record.mountpoint);
            if let Err(errno) = root.and_then(|root| mount::set_read_only(root, read_only)) {
                tracing::warn!("cannot change the mount's `ro` option: {}", reason(errno));
            }
        }
    }

    pub fn log_start(&self, grants: usize, kind: StartKind, crashed: bool) {
        self.log(Event::Start(Start {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: Pid(std::process::id()),
            source: RawName::new(&self.record.source),
            grants,
            takeover: kind == StartKind::Takeover,
            crashed,
        }));
    }
}
