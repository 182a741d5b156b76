//! How many processes of a cgroup the OOM killer has ended.

use std::path::{Path, PathBuf};

use super::process::LastOpened;
use crate::sys::status_words;

/// Whoever is delegated a cgroup can nest thousands, and each one that is tried is a path walk.
const MAX_DEPTH: usize = 16;

#[derive(Clone)]
pub struct OomCounter {
    file: PathBuf,
    first: u64,
}

impl OomCounter {
    /// Of the memory cgroup in these contents of `/proc/PID/cgroup`.
    pub fn of(proc_cgroup: &[u8]) -> Option<Self> {
        let text = String::from_utf8_lossy(proc_cgroup);
        let path_for = |controller| {
            let mut lines =
                text.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
            let (_, path) =
                lines.find(|(list, _)| list.split(',').any(|name| name == controller))?;
            // `..` leads out of our cgroup namespace, and so out of what is mounted here.
            Some(Path::new(path)).filter(|path| !path.starts_with(".."))
        };
        let at = |file: PathBuf| Some(Self { first: read(&file)?, file });
        let top = Path::new("/sys/fs/cgroup");
        match path_for("memory") {
            Some(v1) => at(top.join("memory").join(v1).join("memory.oom_control")),
            None => counted_in(path_for("")?).find_map(|v2| at(top.join(v2).join("memory.events"))),
        }
    }

    /// `None` if the cgroup has been removed.
    pub fn has_risen(&self) -> Option<bool> {
        Some(read(&self.file)? > self.first)
    }
}

/// The cgroups that may count a kill in `cgroup`, nearest first. Not all have the memory controller.
fn counted_in(cgroup: &Path) -> impl Iterator<Item = &Path> {
    cgroup.ancestors().skip(cgroup.iter().count().saturating_sub(MAX_DEPTH))
}

fn read(file: &Path) -> Option<u64> {
    // Most execs come from the same cgroup as the last.
    static FILE: LastOpened = LastOpened::new();
    status_words(&FILE.read(file).ok()?, "oom_kill ")?.next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_outermost_cgroups_are_tried() {
        assert!(counted_in(Path::new("a/b")).eq(["a/b", "a", ""].map(Path::new)));
        let deep = "a/".repeat(2000);
        let depths = counted_in(Path::new(&deep)).map(|cgroup| cgroup.iter().count());
        assert!(depths.eq((0..=MAX_DEPTH).rev()));
    }
}
