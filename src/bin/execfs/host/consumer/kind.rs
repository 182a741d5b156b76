//! Which kinds of plugin a directory holds. GKE keeps CNI plugins and providers in one.

use std::path::Path;

use super::inspect::source_behind;
use super::{Consumer, discover, units};
use crate::host::mount_status::HostMounts;
use crate::host::timeout::{FILE_TIMEOUT, in_child};
use crate::model::Pid;
use crate::plugin::{self, Kind, layout};
use crate::sys::file;

/// The kind for a mount of `dir`, which has no symlink in it.
pub fn of_directory(dir: &Path, pid: Option<Pid>, host: &HostMounts) -> Option<Kind> {
    let units = units::wanted().unwrap_or_default();
    let mut consumers = Vec::new();
    for kind in Kind::all() {
        let named = pid.and_then(|pid| discover::named(kind, pid, None, host).ok());
        let found = named
            .into_iter()
            .chain([discover::all(kind, host), discover::stopped(kind, &units, host)]);
        consumers.extend(
            found.flat_map(|found| found.consumers).map(|process| (kind, process.consumer)),
        );
    }
    let kinds =
        all_of_directory(dir, consumers.iter().map(|(kind, consumer)| (*kind, consumer)), host);
    // To FlexVolume, the plugins of any other kind are stray files. Of the others, only CNI has
    // verbs to log.
    kinds.iter().find(|&&kind| kind != Kind::FlexVolume).or(kinds.first()).copied()
}

/// By which of `consumers` read it, by its path, by its mount, or else by its contents.
pub fn all_of_directory<'a>(
    dir: &Path,
    consumers: impl Iterator<Item = (Kind, &'a Consumer)>,
    host: &HostMounts,
) -> Vec<Kind> {
    let source = source_behind(dir);
    let readers = consumers.filter(|(_, consumer)| consumer.source.as_ref() == Some(&source));
    let mut kinds = Vec::from_iter(readers.map(|(kind, _)| kind));
    kinds.sort();
    kinds.dedup();
    let of_mount =
        || host.mounts.iter().find(|mount| mount.source == source).map(|mount| mount.kind);
    let of_contents = || {
        // What cannot be listed is judged as the default kind, whose checks then say why.
        let list = || layout::list(file::open_path(&source).ok()?).ok();
        match in_child(FILE_TIMEOUT, list) {
            Ok(Some(listing)) => layout::recognize(&listing),
            Ok(None) | Err(_) => Some(Kind::default()),
        }
    };
    if kinds.is_empty() {
        kinds.extend(by_path(&source).or_else(of_mount).or_else(of_contents));
    }
    kinds
}

pub fn by_path(dir: &Path) -> Option<Kind> {
    let is_known = |&kind: &Kind| {
        plugin::facts(kind).known_directories.iter().any(|known| dir == Path::new(known.path))
    };
    Kind::all().find(is_known)
}
