//! Which binary the unit is to run, as root, at every boot.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{AccessFlags, access};

use super::step::{self, InstallStep, OWN_BINARY};
use super::unit;
use crate::daemon::own_files;
use crate::host::origin::Origin;
use crate::host::systemd::InstallRoot;
use crate::model::{Context, Error, RawName, Result, Uid};
use crate::sys::writable;

/// Where a pod's binary may go, best first. /usr is read-only on Flatcar, /opt too on some systems.
const COPY_DIRECTORIES: [&str; 3] = ["/usr/local/bin", "/opt/bin", "/var/lib/execfs/bin"];

/// The running one, unless an image has its own. From a pod it is a copy on the host, which
/// `steps` will make, in a directory that none of `mountpoints` covers.
pub fn choose(
    root: &InstallRoot,
    origin: &Origin,
    mountpoints: &[&Path],
    steps: &mut Vec<InstallStep>,
    warnings: &mut Vec<String>,
) -> Result<PathBuf> {
    if let Origin::Pod { binary } = origin {
        return copy_on_host(binary, mountpoints, steps);
    }
    let own = std::env::current_exe().cannot("find this program")?;
    if !root.is_live() {
        let mut usual = unit::search_path().map(|dir| dir.join("execfs"));
        let in_image = root.in_image(&own).or_else(|| usual.find(|path| root.path(path).is_file()));
        if let Some(in_image) = in_image {
            // Whoever builds an image may own its files until it is packed.
            let builder = Uid(nix::unistd::geteuid().as_raw());
            let why =
                in_image.ancestors().find_map(|path| writable_by_others(&root.path(path), builder));
            return why.map_or(Ok(in_image), |why| Err(refusal(root, &own, &why)));
        }
        warnings.push(format!("the image has no execfs yet: put it at {}", RawName::new(&own)));
    }
    let why = own.ancestors().find_map(|path| writable_by_others(path, Uid::ROOT));
    why.map_or(Ok(own.clone()), |why| Err(refusal(root, &own, &why)))
}

/// The pod's own files go with the pod, so the unit needs the same bytes on the host.
fn copy_on_host(
    path_in_pod: &Path,
    mountpoints: &[&Path],
    steps: &mut Vec<InstallStep>,
) -> Result<PathBuf> {
    let own = fs::read(OWN_BINARY).cannot("read this program")?;
    let resolve = |path: &Path| own_files::resolve_until("/".as_ref(), path, mountpoints);
    let is_safe = |path: &PathBuf| {
        let mut existing = path.ancestors().filter(|path| !step::is_missing(path));
        !mountpoints.iter().any(|point| path.starts_with(point))
            && existing.all(|path| writable_by_others(path, Uid::ROOT).is_none())
    };
    let is_the_same = |path: &PathBuf| {
        let has_own_size = |file: fs::Metadata| file.is_file() && file.len() == own.len() as u64;
        fs::metadata(path).is_ok_and(has_own_size)
            && access(path, AccessFlags::X_OK).is_ok()
            && fs::read(path).is_ok_and(|present| present == own)
    };
    // Under `chroot /host` the binary is the host's own, and a package may have installed this one.
    let places = unit::search_path().chain(COPY_DIRECTORIES.map(Path::new));
    let present = [path_in_pod.to_owned()].into_iter().chain(places.map(|dir| dir.join("execfs")));
    if let Some(path) = present.map(|path| resolve(&path)).filter(is_safe).find(is_the_same) {
        return Ok(path);
    }

    let can_hold_a_program = |path: &PathBuf| {
        let filesystem = path.ancestors().find_map(|path| statvfs(path).ok());
        let unfit = FsFlags::ST_RDONLY | FsFlags::ST_NOEXEC;
        filesystem.is_some_and(|filesystem| !filesystem.flags().intersects(unfit))
    };
    let copies = COPY_DIRECTORIES.map(|dir| resolve(dir.as_ref()).join("execfs"));
    let path = copies.into_iter().filter(is_safe).find(can_hold_a_program).ok_or_else(|| {
        Error::failed(format!(
            "the host has no safe place for execfs: each of {} is read-only, noexec, writable by \
             others than root, or inside the mount",
            COPY_DIRECTORIES.join(", ")
        ))
        .next("copy execfs to the host yourself, and run that copy under `chroot /host`")
    })?;
    let before = match step::is_missing(&path) {
        true => None,
        false => Some(File::open(&path).cannot(format_args!("read {}", RawName::new(&path)))?),
    };
    path.parent().inspect(|dir| step::make_directories(steps, dir));
    steps.push(InstallStep::CopyBinary { path: path.clone(), before });
    Ok(path)
}

/// A sticky directory counts too: it may be emptied, and then anyone can create the name.
fn writable_by_others(path: &Path, trusted: Uid) -> Option<String> {
    let why = writable::by_others(fs::metadata(path).ok().as_ref(), trusted)?;
    Some(format!("{} {why}", RawName::new(path)))
}

fn refusal(root: &InstallRoot, own: &Path, why: &str) -> Error {
    let usual = root.path("/usr/local/bin");
    let is_unusable = access(&usual, AccessFlags::W_OK) == Err(Errno::EROFS)
        || root.is_live() && writable_by_others(&usual, Uid::ROOT).is_some();
    let copy = if is_unusable { root.path("/opt/bin") } else { usual }.join("execfs");
    let (own, copy) = (RawName::new(own).shell(), RawName::new(copy).shell());
    Error::failed(format!("root would run a binary that others can replace: {why}"))
        .next(format!("copy it with `sudo install -D {own} {copy}`, and run the copy"))
}
