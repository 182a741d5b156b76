//! Nothing that execfs needs in order to start, stop or clean up may lie below its own mount.
//!
//! Between two daemons the mount stays, and every request to it waits for the next daemon. If that
//! daemon, or the script that would uncover the directory, made such a request, the wait would never
//! end. Each check takes `root`, which is `/` or the top of an image.

use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};
use std::{env, fs};

use super::registry::RUN_DIR;
use crate::config::Config;
use crate::model::{Error, RawName, Result};
use crate::sys::file::MAX_SYMLINKS;
use crate::sys::mountinfo::{self, FsPath};

/// What systemd, the shell and the C library read in order to run the unit's commands.
const SYSTEM_FILES: [&str; 12] = [
    "/bin/sh",
    "/dev/fuse",
    "/etc/systemd/system",
    "/lib",
    "/lib64",
    "/proc",
    "/run/systemd",
    "/sys",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib/systemd",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib64",
];

/// `mount` is the source and the mount point. The source counts, since execfs adds no file to it.
pub fn require_data_outside(
    root: &Path,
    config: &Config,
    policy_file: Option<&Path>,
    mount: [&Path; 2],
) -> Result<()> {
    let covered = Covered::new(root, &mount);
    covered.require_outside("the log", &config.log, "name a file outside it with --log")?;
    let step = "serve the plugin directory alone";
    covered.require_outside("the daemon's state in", RUN_DIR.as_ref(), step)?;
    let step = "move it, to /etc/execfs for instance";
    policy_file.map_or(Ok(()), |file| covered.require_outside("the configuration file", file, step))
}

/// `search_path` is the unit's `PATH`. A lookup there reads each directory that comes before the
/// program's, so none of them may be covered.
pub fn require_programs_outside(
    root: &Path,
    binary: &Path,
    search_path: Option<&OsStr>,
    mountpoint: &Path,
) -> Result<()> {
    let step = format!(
        "use `execfs doctor {0}` and `execfs trace {0}`, which need no mount. execfs could not \
         start again after a crash, so this directory would hang for good",
        RawName::new(mountpoint).shell()
    );
    let covered = Covered::new(root, &[mountpoint]);
    let check = |what, path: &Path| covered.require_outside(what, path, &step);
    check("execfs's own binary", binary)?;
    let mut directories = search_path.into_iter().flat_map(env::split_paths);
    directories.try_for_each(|dir| check("a directory on the unit's PATH,", &dir))?;
    SYSTEM_FILES.iter().try_for_each(|path| check("the system's own", path.as_ref()))
}

/// The directories that the mount covers.
struct Covered<'a> {
    root: &'a Path,
    directories: Vec<PathBuf>,
}

impl<'a> Covered<'a> {
    /// `directories`, and where bind mounts show them too, since a mount propagates to those places.
    fn new(root: &'a Path, directories: &[&Path]) -> Self {
        let is_host = root == Path::new("/");
        let mounts = if is_host { mountinfo::own().unwrap_or_default() } else { Vec::new() };
        let mut all = Vec::from_iter(directories.iter().map(PathBuf::from));
        let on_disk = |path: &&Path| FsPath::on(mountinfo::crossed(&mounts, path).pop()?, path);
        for directory in directories.iter().filter_map(on_disk) {
            let binds = mounts.iter().filter(|bind| bind.receives_propagation);
            all.extend(binds.filter_map(|bind| directory.path_on(bind)));
        }
        Self { root, directories: all }
    }

    fn require_outside(&self, what: &str, path: &Path, step: &str) -> Result<()> {
        let dirs = Vec::from_iter(self.directories.iter().map(PathBuf::as_path));
        let reached = resolve_until(self.root, path, &dirs);
        let Some(dir) = dirs.iter().find(|dir| reached.starts_with(dir)) else { return Ok(()) };
        let (path, dir) = (RawName::new(path), RawName::new(dir));
        Err(Error::usage(format!("{what} {path} would be inside the mount, in {dir}")).next(step))
    }
}

/// `path` with its symlinks resolved, or the first of `dirs` that the kernel would enter on the way.
/// It reads nothing in `dirs`, where a mount may be waiting for this very process.
pub fn resolve_until(root: &Path, path: &Path, dirs: &[&Path]) -> PathBuf {
    let (mut reached, mut rest) = (PathBuf::from("/"), path.to_owned());
    let mut symlinks = 0;
    loop {
        let mut components = rest.components();
        let Some(next) = components.next() else { return reached };
        match next {
            Component::ParentDir => _ = reached.pop(),
            Component::CurDir => {}
            name_or_root => reached.push(name_or_root),
        }
        rest = components.as_path().to_owned();
        if dirs.iter().any(|dir| reached.starts_with(dir)) {
            return reached;
        }
        let link = root.join(reached.strip_prefix("/").unwrap_or(&reached));
        if let Some(target) = fs::read_link(link).ok().filter(|_| symlinks < MAX_SYMLINKS) {
            symlinks += 1;
            reached.pop();
            rest = target.join(rest);
        }
    }
}
