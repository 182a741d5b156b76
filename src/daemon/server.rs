//! The daemon's side of the control socket.

use std::fs;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt};

use super::control::{self, ControlRequest, Features, Status};
use super::reload::reload;
use super::run::Daemon;
use crate::exec::SourceView;
use crate::model::{Error, Pid, RawName, Result};
use crate::sys::{send_json, threads};

pub fn start(daemon: &Arc<Daemon>) -> io::Result<()> {
    let path = control::socket_path(daemon.record.device);
    _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
    let daemon = Arc::clone(daemon);
    threads::spawn("control", move || {
        for stream in listener.incoming() {
            let daemon = Arc::clone(&daemon);
            // A thread each: a reload may be stuck on its file, and a status must not wait for it.
            let spawn =
                |stream| threads::spawn("client", move || _ = daemon.handle_client(&stream));
            if stream.and_then(spawn).is_err() {
                // Out of descriptors or threads.
                std::thread::sleep(Duration::from_millis(100));
            }
        }
    })
}

impl Daemon {
    fn handle_client(&self, stream: &UnixStream) -> io::Result<()> {
        if getsockopt(stream, sockopt::PeerCredentials)?.uid() != 0 {
            return Ok(());
        }
        stream.set_read_timeout(Some(Duration::from_secs(5)))?;
        match control::receive(stream)? {
            ControlRequest::Status => send_json(stream, &Result::<_>::Ok(self.status())),
            ControlRequest::Reload => send_json(stream, &reload(self)),
            ControlRequest::Path(inode) => {
                let path = self.fs.tree.path_of(inode).map(RawName::new);
                send_json(stream, &path.ok_or_else(|| Error::failed("it has no name any more")))
            }
        }
    }

    fn status(&self) -> Status {
        let no_takeover = self.prepare_takeover();
        let state = self.state.lock().clone();
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: Pid(std::process::id()),
            mounted: state.mounted,
            started: self.started,
            takeovers: state.takeovers,
            requests: self.fs.requests.total(),
            source_fd: self.fs.tree.source().as_raw_fd(),
            config: state.config,
            config_error: self.config_error.lock().clone(),
            no_takeover,
            features: Features {
                passthrough: self.fs.uses_passthrough(),
                resend: self.fs.kernel().resend,
                exit_status: self.fs.pipeline.processes.reports_exits(),
                start_check: self.fs.pipeline.processes.confirms_starts(),
                watching: self.fs.is_watching(),
            },
            counters: self.fs.pipeline.log.counters(),
            running: self.fs.pipeline.running(),
        }
    }
}
