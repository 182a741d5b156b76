//! Which kind of plugin a directory holds.

use std::path::Path;

use super::discover;
use super::inspect::{ConsumerProcess, source_behind};
use crate::host::mount_status::HostMounts;
use crate::host::timeout::{self, FILE_TIMEOUT};
use crate::model::Pid;
use crate::plugin::{self, Kind, layout};
use crate::sys::file;

/// By who reads it, by its path, by its mount, or else by its contents. `dir` has no symlink in it.
pub fn of_directory(dir: &Path, pid: Option<Pid>, host: &HostMounts) -> Option<Kind> {
    let source = source_behind(dir);
    let reads = |it: &ConsumerProcess| it.consumer.source.as_ref() == Some(&source);
    let is_read = |&kind: &Kind| {
        let named = pid.and_then(|pid| discover::named(kind, pid, None, host).ok());
        named.is_some_and(|it| it.consumers.iter().any(reads))
            || discover::all(kind, host).consumers.iter().any(reads)
            || discover::stopped(kind, host).iter().any(reads)
    };
    let of_mount = || host.mounts.iter().find(|it| it.source == source).map(|it| it.kind);
    let of_contents = || {
        let list = || layout::list(file::open_path(&source).ok()?).ok();
        let listing = timeout::try_in_child(FILE_TIMEOUT, list).unwrap_or_default();
        layout::recognize(&listing)
    };
    // The default comes last, since to it the plugins of any other kind are stray files.
    Kind::all()
        .rev()
        .find(is_read)
        .or_else(|| by_path(&source))
        .or_else(of_mount)
        .or_else(of_contents)
}

pub fn by_path(dir: &Path) -> Option<Kind> {
    let is_known = |&kind: &Kind| {
        plugin::facts(kind).known_directories.iter().any(|it| dir == Path::new(it.path))
    };
    Kind::all().find(is_known)
}
