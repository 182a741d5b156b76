//! The path that the caller wanted to run, when the kernel stopped before its end.
//!
//! The path up to that point is known from the node table. Only the rest is taken from
//! the caller's memory.

use std::path::{Path, PathBuf};

use crate::model::Device;
use crate::proc::Process;
use crate::sys::mountinfo::EXECFS_ROOT;

/// `reached`, which is relative to the mount, and then whatever follows it in `argument`. With
/// `goes_on`, something is known to follow.
pub fn complete(
    reached: &Path,
    goes_on: bool,
    argument: &Path,
    caller: &Process,
    device: Device,
) -> Option<PathBuf> {
    let fits = |path: &PathBuf| path.starts_with(reached) && !(goes_on && path == reached);
    let by_mounts = || by_mount_table(argument, caller, device).filter(fits);
    let by_last_name = || by_names(reached, Path::new(reached.file_name()?), argument).filter(fits);
    by_names(reached, reached, argument).filter(fits).or_else(by_mounts).or_else(by_last_name)
}

/// Works if `suffix`, which ends `reached`, appears in `argument` exactly once.
fn by_names(reached: &Path, suffix: &Path, argument: &Path) -> Option<PathBuf> {
    let mut places = argument.ancestors().filter(|start| start.ends_with(suffix));
    let (start, None) = (places.next()?, places.next()) else { return None };
    Some(reached.iter().chain(argument.strip_prefix(start).ok()?).collect())
}

/// Slower, and for a caller that has a directory of the mount bound under another name.
fn by_mount_table(argument: &Path, caller: &Process, device: Device) -> Option<PathBuf> {
    let mounts = caller.mounts().ok()?;
    let argument = if argument.has_root() {
        argument.to_owned()
    } else {
        let (root, cwd) = (caller.read_link("root").ok()?, caller.read_link("cwd").ok()?);
        Path::new("/").join(cwd.as_path().strip_prefix(root.as_path()).ok()?).join(argument)
    };
    let mount = mounts
        .iter()
        .rfind(|mount| mount.device == device && argument.starts_with(&mount.point))?;
    let bound = mount.root.strip_prefix(Path::new("/").join(EXECFS_ROOT)).ok()?;
    Some(bound.iter().chain(argument.strip_prefix(&mount.point).ok()?).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rest_is_taken_only_where_the_place_is_certain() {
        let rest = |reached: &str, argument: &str| {
            by_names(reached.as_ref(), reached.as_ref(), argument.as_ref())
        };
        assert_eq!(rest("a~b", "/plugins/a~b//./b"), Some("a~b/b".into()));
        assert_eq!(rest("a/a", "/plugins/a/a"), Some("a/a".into()));
        assert_eq!(rest("a", "/plugins/a/a"), None);
        assert_eq!(rest("", "/plugins/a/b"), None);
    }
}
