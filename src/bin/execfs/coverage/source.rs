//! Opens a plugin directory as it is on disk. A mount over it shows a grantee its grants.

use std::os::fd::OwnedFd;
use std::path::Path;

use crate::daemon::registry;
use crate::daemon_client::DaemonClient;
use crate::exec::SourceView;
use crate::model::{Context, Error, FileKind, RawName, Result};
use crate::sys::file;

/// Only root can get under a mount. Others get the mount itself, and a warning.
pub fn open_source(dir: &Path, warnings: &mut Vec<String>) -> Result<OwnedFd> {
    let action = format!("examine {}", RawName::new(dir));
    let fd = file::open_path(dir).and_then(|fd| Ok((file::stat_cached(&fd, "".as_ref())?, fd)));
    let refuse = |error| Error::usage(error).next("name the plugin directory");
    let (stat, fd) = fd.cannot(&action).map_err(refuse)?;
    if stat.kind != FileKind::Directory {
        return Err(refuse(Error::usage(format!("cannot {action}: it is not a directory"))));
    }
    let Some(mount) = registry::all().into_iter().find(|mount| mount.device == stat.device) else {
        return Ok(fd);
    };
    if !mount.is_for(&registry::resolve(dir)) {
        return Err(Error::usage(format!("cannot {action}: it is a part of an execfs mount"))
            .next(format!("name {}", RawName::new(&mount.mountpoint).shell())));
    }
    match DaemonClient::connect(mount.device) {
        Ok(client) => client.source().try_clone_to_owned().cannot(&action),
        Err(_) if mount.source != mount.mountpoint => {
            file::open_path(&mount.source).cannot(&action)
        }
        Err(error) if !nix::unistd::geteuid().is_root() => {
            warnings
                .push(format!("{error}, so what the mount shows this user is examined instead"));
            Ok(fd)
        }
        Err(error) => Err(Error { message: format!("cannot {action}: {error}"), ..error }),
    }
}
