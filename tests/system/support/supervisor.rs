//! Stands in for systemd's file descriptor store, so that a test decides when a successor starts.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use command_fds::{CommandFdExt, FdMapping};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{binary, log_lines, scratch, wait_for};

const SOCKET: &str = "/run/notify";

type Store = Mutex<Vec<(String, OwnedFd)>>;

/// Serves `source/` at `mnt/`, with the log in `exec.jsonl`.
pub struct Supervisor {
    pub daemon: Option<Child>,
    options: Vec<String>,
    store: Arc<Store>,
    ready: Receiver<()>,
}

impl Supervisor {
    pub fn start(options: &[&str]) -> Self {
        let (socket, store) = (UnixDatagram::bind(SOCKET).unwrap(), Arc::<Store>::default());
        let (tell_ready, ready) = mpsc::channel();
        let shared = Arc::clone(&store);
        std::thread::spawn(move || {
            loop {
                if receive(&socket, &shared).contains("READY=1") {
                    _ = tell_ready.send(());
                }
            }
        });
        let options = options.iter().map(|&option| option.into()).collect();
        let mut supervisor = Self { daemon: None, options, store, ready };
        supervisor.revive();
        supervisor
    }

    pub fn pid(&self) -> u32 {
        self.daemon.as_ref().unwrap().id()
    }

    /// Starts a daemon with what is in the store, and waits until it is ready.
    pub fn revive(&mut self) {
        let store = self.store.lock().unwrap();
        let names: Vec<_> = store.iter().map(|(name, _)| name.as_str()).collect();
        let mappings = store
            .iter()
            .zip(3..)
            .map(|((_, fd), child_fd)| FdMapping { parent_fd: fd.try_clone().unwrap(), child_fd });
        let mut command = Command::new("sh");
        command.args(["-c", r#"LISTEN_PID=$$ exec "$@""#, "sh"]).arg(binary());
        command
            .args(["mount", "--create", "source", "mnt", "--log", "exec.jsonl"])
            .args(&self.options);
        command
            .env("NOTIFY_SOCKET", SOCKET)
            .env("LISTEN_FDS", names.len().to_string())
            .env("LISTEN_FDNAMES", names.join(":"));
        self.daemon = Some(command.fd_mappings(mappings.collect()).unwrap().spawn().unwrap());
        drop((command, store));
        self.ready.recv_timeout(Duration::from_secs(60)).expect("the daemon did not get ready");
    }

    /// Ends the daemon, and waits until all that it sent has been stored.
    pub fn end(&mut self, signal: Signal) {
        let mut daemon = self.daemon.take().unwrap();
        kill_process(Pid::from_child(&daemon), signal).unwrap();
        wait_for("the daemon to exit", || daemon.try_wait().unwrap());
        UnixDatagram::unbound().unwrap().send_to(b"READY=1", SOCKET).unwrap();
        self.ready.recv().unwrap();
    }

    pub fn crash(&mut self) {
        self.end(Signal::KILL);
        self.revive();
    }

    pub fn restart(&mut self) {
        self.end(Signal::USR2);
        self.revive();
    }

    pub fn stored_names(&self) -> Vec<String> {
        self.store.lock().unwrap().iter().map(|(name, _)| name.clone()).collect()
    }

    pub fn stored(&self, name: &str) -> OwnedFd {
        let store = self.store.lock().unwrap();
        store.iter().find(|(stored, _)| stored == name).unwrap().1.try_clone().unwrap()
    }

    /// What systemd does when it gives up.
    pub fn empty_store(&self) {
        self.store.lock().unwrap().clear();
    }

    pub fn events(&self, event: &str) -> Vec<Value> {
        log_lines(scratch("exec.jsonl")).into_iter().filter(|line| line["event"] == event).collect()
    }

    #[track_caller]
    pub fn wait_for(&self, count: usize, event: &str) -> Vec<Value> {
        wait_for(&format!("{count} {event} lines"), || {
            Some(self.events(event)).filter(|lines| lines.len() >= count)
        })
    }
}

fn receive(socket: &UnixDatagram, store: &Store) -> String {
    let (mut bytes, mut space) = ([0; 4096], [MaybeUninit::uninit(); 64]);
    let mut extras = RecvAncillaryBuffer::new(&mut space);
    let length =
        recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut extras, RecvFlags::CMSG_CLOEXEC)
            .unwrap()
            .bytes;
    let message = String::from_utf8_lossy(&bytes[..length]).into_owned();
    let name = message.lines().find_map(|line| line.strip_prefix("FDNAME=")).unwrap_or_default();
    let mut store = store.lock().unwrap();
    if message.contains("FDSTOREREMOVE=1") {
        store.retain(|(stored, _)| stored != name);
    }
    for extra in extras.drain() {
        if let RecvAncillaryMessage::ScmRights(fds) = extra {
            store.extend(fds.map(|fd| (name.to_owned(), fd)));
        }
    }
    message
}
