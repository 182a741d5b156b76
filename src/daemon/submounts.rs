//! Other filesystems that are mounted below the plugin directory.
//!
//! execfs does not serve them. Their files would get its device number, and `rm --one-file-system`
//! would no longer spare them. Each is bound on top of execfs instead, as the mount that it is.

use std::io;
use std::path::{Path, PathBuf};

use super::registry::MountRecord;
use crate::sys::mountinfo::{self, Mount};

/// The outermost mount points below `directory`, relative to it.
pub fn below(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mounts = mountinfo::own()?;
    Ok(outermost(descendants(&mounts, directory), directory))
}

/// The same for the mounts that were made on top of execfs, and that would end with it.
pub fn only_on_top(record: &MountRecord) -> io::Result<Vec<PathBuf>> {
    if !record.is_mounted() {
        return Ok(Vec::new());
    }
    let mounts = mountinfo::own()?;
    let on_top = descendants(&mounts, &record.mountpoint);
    let is_copy = |copy: &Mount| {
        let place =
            copy.point.strip_prefix(&record.mountpoint).map(|path| record.source.join(path));
        mounts.iter().filter(|mount| !on_top.contains(mount)).any(|mount| {
            (mount.device, &mount.root) == (copy.device, &copy.root)
                && place.as_ref() == Ok(&mount.point)
        })
    };
    let own = on_top.iter().copied().filter(|mount| !is_copy(mount));
    Ok(outermost(own.collect(), &record.mountpoint))
}

/// The mounts below `directory` that a path through it can reach, and those that these hide.
fn descendants<'a>(mounts: &'a [Mount], directory: &Path) -> Vec<&'a Mount> {
    let mut found = Vec::from_iter(mountinfo::crossed(mounts, directory).pop());
    let mut next = 0;
    while let Some(parent) = found.get(next).map(|mount| mount.id) {
        let is_below =
            |mount: &Mount| mount.point != directory && mount.point.starts_with(directory);
        let children = mounts.iter().filter(|mount| mount.parent == parent && mount.id != parent);
        found.extend(children.filter(|mount| is_below(mount)));
        next += 1;
    }
    found.into_iter().skip(1).collect()
}

fn outermost(mounts: Vec<&Mount>, directory: &Path) -> Vec<PathBuf> {
    let relative = |mount: &Mount| mount.point.strip_prefix(directory).ok().map(Path::to_owned);
    let mut points: Vec<_> = mounts.into_iter().filter_map(relative).collect();
    points.sort();
    points.dedup_by(|inner, outer| inner.starts_with(outer));
    points
}
