//! Reads the configuration file, and resolves the names in it on this host.

use std::fs::{self, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::fcntl::OFlag;

use super::settings::{Config, Flags, Settings};
use crate::model::{Context, Error, RawName, Result, Uid};
use crate::sys::file;
use crate::sys::writable::{self, Writable};

use super::accounts::HostAccounts;
use super::parse::parse;
use super::validate::MAX_FILE_BYTES;

#[derive(Clone, Debug)]
pub struct Loaded {
    pub config: Config,
    pub warnings: Vec<String>,
}

/// The configuration from `flags` and the file that they name, which only root may be able to change.
pub fn load(flags: &Flags) -> Result<Loaded> {
    let flags = absolute(flags.clone());
    let mut host = HostAccounts::default();
    let mut settings = Settings::default();
    if let Some(path) = &flags.config {
        let (bytes, root_only) = read(path)?;
        root_only?;
        settings = parse(path, &bytes, &mut host)?;
    }
    let config = settings.complete(&flags, &mut host)?;
    let mut warnings = host.warnings();
    // Root needs none.
    if config.grants.is_empty() && config.kind.protocol().usual_user != Uid::ROOT {
        warnings.push("the policy has no grant, so callers get only what the disk allows".into());
    }
    Ok(Loaded { config, warnings })
}

/// `flags` with its paths made absolute. The paths themselves are not touched: one may be stalled.
pub fn absolute(mut flags: Flags) -> Flags {
    let paths = [&mut flags.config, &mut flags.source, &mut flags.mountpoint, &mut flags.log];
    for path in paths.into_iter().flatten() {
        if let Ok(absolute) = std::path::absolute(&path) {
            *path = absolute.components().collect();
        }
    }
    flags
}

/// The file's contents, and whether only root can have written them.
pub fn read(path: &Path) -> Result<(Vec<u8>, Result<()>)> {
    let name = RawName::new(path);
    let action = format!("read the configuration file {name}");
    let unreadable = |error: Error| Error::usage(error).next("check its path and its permissions");
    // O_PATH first: opening a FIFO would wait, and opening a device may do anything.
    let o_path = fs::File::from(file::open_path(path).cannot(&action).map_err(unreadable)?);
    let metadata = o_path.metadata().cannot(&action).map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(Error::usage(format!("cannot {action}: it is not a regular file"))
            .next("name a TOML file"));
    }
    let opened = file::reopen(&o_path, OFlag::O_RDONLY).cannot(&action).map_err(unreadable)?;
    Ok((contents(opened, &name.to_string())?, check_root_only(path, &metadata)))
}

/// At most as many bytes as a configuration file may have.
pub fn contents(source: impl Read, name: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes);
    read.cannot(format_args!("read {name}")).map_err(Error::usage)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(Error::usage(format!("{name} is too large: the limit is 1 MiB"))
            .next("check that it is the right file, or cover several paths with one glob"));
    }
    Ok(bytes)
}

/// Fails if somebody other than root could change the file, or put another in its place.
fn check_root_only(path: &Path, opened: &Metadata) -> Result<()> {
    let name = RawName::new(path);
    if let Some(why) = writable::by_others(Some(opened), Uid::ROOT) {
        let word = name.shell();
        return Err(Error::usage(format!("{name} is writable by others than root: it {why}"))
            .next(format!("chown root {word} && chmod go-w {word}")));
    }
    let path = std::path::absolute(path).cannot("find the working directory")?;
    let mut symlinks = 0;
    insecure_ancestor(&path, &mut symlinks).map_or(Ok(()), |why| {
        Err(Error::usage(format!("{name} can be replaced by others than root: {why}"))
            .next("keep it in a directory that only root can write, such as /etc/execfs"))
    })
}

/// A directory or symlink on the way to `path` that somebody other than root could change.
fn insecure_ancestor(path: &Path, symlinks: &mut u32) -> Option<String> {
    path.ancestors().find_map(|ancestor| {
        let inode = fs::symlink_metadata(ancestor).ok();
        let is_sticky = |inode: &Metadata| inode.is_dir() && inode.mode() & libc::S_ISVTX != 0;
        match writable::by_others(inode.as_ref(), Uid::ROOT) {
            // In a sticky directory, others cannot replace what root owns.
            Some(Writable::Mode(_)) if inode.as_ref().is_some_and(is_sticky) => {}
            Some(why) => return Some(format!("{} {why}", RawName::new(ancestor))),
            None => {}
        }
        let target = ancestor.parent()?.join(fs::read_link(ancestor).ok()?);
        *symlinks += 1;
        if *symlinks > file::MAX_SYMLINKS {
            return Some("there are too many symlinks on the way to it".into());
        }
        insecure_ancestor(&target.components().collect::<std::path::PathBuf>(), symlinks)
    })
}
