//! Which binary the unit is to run, as root, at every boot.

use std::fs;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use super::unit;
use crate::host::systemd::InstallRoot;
use crate::model::{Context, Error, RawName, Result, Uid};
use crate::sys::writable;

/// The running one, unless an image has its own.
pub fn choose(root: &InstallRoot, warnings: &mut Vec<String>) -> Result<PathBuf> {
    let own = std::env::current_exe().cannot("find this program")?;
    if !root.is_live() {
        let mut usual = unit::search_path().map(|dir| dir.join("execfs"));
        let in_image = root.in_image(&own).or_else(|| usual.find(|path| root.path(path).is_file()));
        if let Some(in_image) = in_image {
            // Whoever builds an image may own its files until it is packed.
            let builder = nix::unistd::geteuid().as_raw();
            let why =
                in_image.ancestors().find_map(|path| writable_by_others(&root.path(path), builder));
            return why.map_or(Ok(in_image), |why| Err(refusal(root, &own, &why)));
        }
        warnings.push(format!("the image has no execfs yet: put it at {}", RawName::new(&own)));
    }
    let why = own.ancestors().find_map(|path| writable_by_others(path, 0));
    why.map_or(Ok(own.clone()), |why| Err(refusal(root, &own, &why)))
}

/// A sticky directory counts too: it may be emptied, and then anyone can create the name.
fn writable_by_others(path: &Path, trusted: u32) -> Option<String> {
    let why = writable::by_others(fs::metadata(path).ok().as_ref(), Uid(trusted))?;
    Some(format!("{} {why}", RawName::new(path)))
}

fn refusal(root: &InstallRoot, own: &Path, why: &str) -> Error {
    let usual = root.path("/usr/local/bin");
    let is_unusable = access(&usual, AccessFlags::W_OK) == Err(Errno::EROFS)
        || root.is_live() && writable_by_others(&usual, 0).is_some();
    let copy = if is_unusable { root.path("/opt/bin") } else { usual }.join("execfs");
    let (own, copy) = (RawName::new(own).shell(), RawName::new(copy).shell());
    Error::failed(format!("root would run a binary that others can replace: {why}"))
        .next(format!("copy it with `sudo install -D {own} {copy}`, and run the copy"))
}
