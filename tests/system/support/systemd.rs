//! The service, for tests that need `Systemd`. Whatever they write outside their own directory
//! goes with the container.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Pid, Signal};

use super::{DRIVER, Finished, binary, finish, put, scratch, sh, wait_until};

pub const BINARY: &str = "/usr/local/bin/execfs";
pub const CONFIG: &str = "/etc/execfs/plugins.toml";
pub const LOG: &str = "/var/log/execfs/plugins.jsonl";
pub const TEMPLATE: &str = "/etc/systemd/system/execfs@.service";
pub const UNIT: &str = "execfs@plugins.service";
pub const SHIPPED_UNIT: &str = include_str!("../../../systemd/execfs@.service");

/// Puts a new copy of the binary at `path`, as a package manager would.
pub fn place_binary(path: impl AsRef<Path>) {
    let draft = path.as_ref().with_extension("new");
    fs::create_dir_all(draft.parent().unwrap()).unwrap();
    fs::copy(binary(), &draft).unwrap();
    fs::rename(draft, path).unwrap();
}

/// Puts the binary in its place, and a driver that only root may run in `source/`.
pub fn prepare() -> PathBuf {
    place_binary(BINARY);
    put(scratch("source").join(DRIVER), 0o550, fs::read("/bin/true").unwrap());
    scratch("source")
}

/// The same, and then serves `source/` over itself.
pub fn serve() -> PathBuf {
    let source = prepare();
    installed(&["install", "source"]).exits(0);
    source
}

/// Runs the copy at [`BINARY`].
pub fn installed(arguments: &[&str]) -> Finished {
    finish(Command::new(BINARY).args(arguments))
}

/// The install that needs no command of ours.
pub fn write_three_files(source: impl AsRef<Path>) {
    let source = source.as_ref().display();
    let grant = "name = 'default'\nusers = [65534]\npaths = ['*/*']\naccess = 'execute'";
    put(CONFIG, 0o644, format!("source = '{source}'\n[[grant]]\n{grant}\n"));
    put(TEMPLATE, 0o644, SHIPPED_UNIT);
    place_binary(BINARY);
    systemctl(&["enable", UNIT]).exits(0);
}

pub fn write_unit(name: &str, text: &str) {
    put(Path::new("/etc/systemd/system").join(name), 0o644, text);
    systemctl(&["daemon-reload"]).exits(0);
}

/// Adds `settings` to the unit's `[Service]`.
pub fn override_service(settings: &str) {
    write_unit(&format!("{UNIT}.d/override.conf"), &format!("[Service]\n{settings}\n"));
}

pub fn systemctl(arguments: &[&str]) -> Finished {
    finish(Command::new("systemctl").args(arguments))
}

pub fn property(name: &str) -> String {
    systemctl(&["show", "--value", "--property", name, UNIT]).exits(0).stdout.trim().into()
}

#[track_caller]
pub fn wait_for_state(state: &str) {
    wait_until(&format!("the unit to be {state}"), || property("ActiveState") == state);
}

/// Signals the daemon, and returns its pid.
pub fn signal_daemon(signal: Signal) -> String {
    let pid = property("MainPID");
    rustix::process::kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), signal).unwrap();
    pid
}

#[track_caller]
pub fn wait_for_successor(of: &str) {
    wait_until("a new daemon", || {
        let now = systemctl(&["show", "--property=MainPID,ActiveState", UNIT]).stdout;
        assert!(!now.contains("=failed") && !now.contains("=inactive"), "{}", journal());
        now.contains("ActiveState=active") && !now.contains(&format!("MainPID={of}\n"))
    });
}

pub fn crash() {
    wait_for_successor(&signal_daemon(Signal::KILL));
}

pub fn journal() -> String {
    sh(&format!("journalctl --sync; journalctl --output=cat --unit {UNIT}"))
}
