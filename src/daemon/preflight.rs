//! The checks before a new mount. Each failure names its cause and the next step.

use std::env;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::errno::Errno;

use super::{control, own_files, registry, unmount};
use crate::config::{Config, Flags};
use crate::model::{Context, Error, FileKind, RawName, Result, reason};
use crate::plugin::Kind;
use crate::sys::mount::health::{self, Health};
use crate::sys::{file, mountinfo, selinux, systemd};

/// The directories of a mount, with no symlink in their paths.
pub struct MountPaths {
    pub source: PathBuf,
    pub source_fd: OwnedFd,
    pub mountpoint: PathBuf,
}

pub fn require_root(action: &str) -> Result<()> {
    if nix::unistd::geteuid().is_root() {
        return Ok(());
    }
    Err(Error::failed(format!("only root can {action}")).next("run this through sudo"))
}

pub fn open_fuse() -> Result<OwnedFd> {
    let fuse = File::options().read(true).write(true).open("/dev/fuse").cannot("open /dev/fuse");
    fuse.map(Into::into)
        .map_err(|error| error.next("run `modprobe fuse`; in a container, pass the device in"))
}

pub fn check(config: &Config, flags: &Flags, create: bool) -> Result<MountPaths> {
    if selinux::is_enabled() {
        // Without it no label could be checked, so every open would be refused.
        let step = "mount selinuxfs at /sys/fs/selinux, and let the daemon's domain read it";
        selinux::is_enforcing().cannot("ask SELinux").map_err(|error| error.next(step))?;
    }
    let source = resolve(&config.source);
    let mountpoint = resolve(&config.mountpoint);
    if mountpoint != source {
        let source = ("source", &source);
        let mountpoint = ("mount point", &mountpoint);
        for ((inner_role, inner), (outer_role, outer)) in
            [(source, mountpoint), (mountpoint, source)]
        {
            if inner.starts_with(outer) {
                let [inner, outer] = [inner, outer].map(RawName::new);
                let message =
                    format!("the {inner_role} {inner} is inside the {outer_role} {outer}");
                return Err(Error::usage(message)
                    .next("choose another mount point, or leave it out to mount in place"));
            }
        }
    }
    let host = Path::new("/");
    own_files::require_data_outside(host, config, flags.config.as_deref(), [&source, &mountpoint])?;
    // systemd starts the next daemon by the same path as this one, and with the same PATH.
    let started_as = env::args_os().next().map(PathBuf::from).filter(|path| path.is_absolute());
    let binary = started_as.or_else(|| env::current_exe().ok()).unwrap_or_default();
    let search_path = env::var_os("PATH").filter(|_| systemd::is_supervising());
    own_files::require_programs_outside(host, &binary, search_path.as_deref(), &mountpoint)?;
    end_own_last_mount(config, flags)?;
    clear_dead_mounts(&mountpoint)?;
    clear_dead_mounts(&source)?;
    let source_fd = open_directory(&source, config.kind, create)?;
    open_directory(&mountpoint, config.kind, create)?;
    Ok(MountPaths { source, source_fd, mountpoint })
}

/// Another daemon may have mounted since [`check`]. This reads only mountinfo, so it cannot block.
pub fn require_still_unmounted(paths: &MountPaths) -> Result<()> {
    let is_mounted =
        |path: &&PathBuf| mountinfo::on_top_at(path).is_some_and(|mount| mount.is_execfs());
    let mounted = [&paths.mountpoint, &paths.source].into_iter().find(is_mounted);
    mounted.map_or(Ok(()), |path| Err(already_mounted(path)))
}

/// `path` with its symlinks resolved, as far as it exists.
fn resolve(path: &Path) -> PathBuf {
    match (file::open_path(path), path.parent().zip(path.file_name())) {
        (Err(_), Some((parent, name))) => resolve(parent).join(name),
        _ => registry::resolve(path),
    }
}

/// Ends the mount that this unit's last daemon left, and that we could not take over. That daemon's
/// courier keeps the connection while it waits for a reply, so the mount would be stalled, not dead.
fn end_own_last_mount(config: &Config, flags: &Flags) -> Result<()> {
    if !systemd::is_supervising() {
        return Ok(());
    }
    // The kernel may give the device number to a new mount, but not while we hold this.
    let _lock = registry::lock()?;
    let is_left = |record: &registry::MountRecord| {
        (&record.name, &record.config_file) == (&config.name, &flags.config)
            && record.is_mounted()
            && !control::is_listening(record.device)
    };
    registry::all().into_iter().filter(is_left).try_for_each(|record| unmount::abort(record.device))
}

/// Removes a dead execfs mount from `path`, and refuses a live one or any broken FUSE mount.
fn clear_dead_mounts(path: &Path) -> Result<()> {
    let name = RawName::new(path);
    while let Some(mount) =
        mountinfo::on_top_at(path).filter(|mount| mount.fs_type.starts_with("fuse"))
    {
        if !mount.is_execfs() {
            // Any other error came from a daemon that is alive.
            let Ok(health @ (Health::Stalled | Health::Dead)) = health::ask(path) else { break };
            let kind = RawName::new(&mount.fs_type);
            return Err(Error::failed(format!("a {health} {kind} mount is in the way at {name}"))
                .next(format!("umount --lazy {}", name.shell())));
        }
        if control::is_listening(mount.device) || health::ask(path)? != Health::Dead {
            return Err(already_mounted(path));
        }
        tracing::warn!("clearing the dead mount that an earlier daemon left at {name}");
        unmount::detach(path, mount.device)?;
    }
    Ok(())
}

fn already_mounted(path: &Path) -> Error {
    let name = RawName::new(path);
    Error::failed(format!("{name} is already mounted by execfs"))
        .next(format!("see `execfs status {0}`, or end it with `execfs unmount {0}`", name.shell()))
}

fn open_directory(path: &Path, kind: Kind, create: bool) -> Result<OwnedFd> {
    let name = RawName::new(path);
    if create {
        let options = kind.protocol().directory_options;
        let step = format!("choose a place that is writable, and set {options} to it");
        fs::create_dir_all(path)
            .cannot(format_args!("create {name}"))
            .map_err(|error| Error::usage(error).next(step))?;
    }
    match file::open_path(path).and_then(|fd| Ok((file::stat(&fd)?.kind, fd))) {
        Ok((FileKind::Directory, fd)) => Ok(fd),
        Ok(_) | Err(Errno::ENOTDIR) => {
            Err(Error::usage(format!("{name} is not a directory"))
                .next("name the plugin directory"))
        }
        Err(Errno::ENOENT) => Err(Error::usage(format!("{name} does not exist"))
            .next("check the path, or add --create to make it")),
        Err(errno) => Err(Error::failed(format!("cannot reach {name}: {}", reason(errno)))
            .next("check the filesystems above it with `findmnt`")),
    }
}
