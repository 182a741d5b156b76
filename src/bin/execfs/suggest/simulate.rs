//! Tries a grant out on the real directory, with the diagnosis that the log uses.
//!
//! A refusal hides whatever lies behind it: a file that is missing, a second refusal, the target
//! of a symlink. The log does not show which it is, and a simulation does.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Declined, NeededPaths, advice, exact_glob, grant_for};
use crate::daemon::registry::MountRecord;
use crate::daemon_client::DaemonClient;
use crate::exec::SourceView;
use crate::exec::predict::{self, ExecContext, Prediction};
use crate::model::{Cause, Context, Credentials, Device, Gid, RawName, Result, Uid, Workload};
use crate::policy::{Access, Grant, Pattern, Policy};
use crate::sys::file;

/// A running mount.
pub struct Simulator {
    client: DaemonClient,
    mount: OwnedFd,
    root: OwnedFd,
}

impl Simulator {
    pub fn connect(mount: &MountRecord) -> Result<Self> {
        let client = DaemonClient::connect(mount.device)?;
        let open = |path| file::open_path(path).cannot(format_args!("open {}", RawName::new(path)));
        Ok(Self { client, mount: open(mount.mountpoint.as_path())?, root: open(Path::new("/"))? })
    }

    pub fn grants(&self) -> Vec<Grant> {
        self.client.policy().grants().to_vec()
    }

    /// The fewest paths that `caller` needs in order to run `path`.
    pub fn needed_paths(
        &self,
        caller: &Credentials,
        workload: &Workload,
        path: &Path,
    ) -> Result<NeededPaths, Declined> {
        let with = |paths: &[Pattern]| self.predict_with(caller, workload, path, paths).diagnosis;
        let now = with(&[]);
        if now.cause == Cause::Ok {
            return Err(Declined::AllowedNow);
        }
        // Root gets through to every file that the exec needs.
        let root = Credentials::plain(Uid::ROOT, Gid(0));
        let mut files = self.predict_with(&root, workload, path, &[]).on_mount;
        files.dedup();
        let mut paths: Vec<_> =
            files.iter().map(|file| exact_glob(file)).collect::<Result<_, _>>()?;
        let best = with(&paths);
        let advice = advice(&best.detail, &best.remedy);
        if best == now || !reaches_the_program(&best.cause) {
            return Err(Declined::NotGrantable(advice));
        }
        for index in (0..paths.len()).rev() {
            let mut fewer = paths.clone();
            fewer.remove(index);
            if with(&fewer).cause == best.cause {
                paths = fewer;
            }
        }
        let caveat = format!("With this grant, the exec would still fail on this host: {advice}");
        Ok(NeededPaths {
            paths,
            access: Access::Execute,
            caveat: (best.cause != Cause::Ok).then_some(caveat),
        })
    }

    /// With the policy in force, and a grant of `paths` to `caller`.
    fn predict_with(
        &self,
        caller: &Credentials,
        workload: &Workload,
        path: &Path,
        paths: &[Pattern],
    ) -> Prediction {
        let mut grants = self.grants();
        grants.push(grant_for(caller.uid, paths, &[]));
        let trial = TrialView { client: &self.client, policy: Arc::new(Policy::new(grants)) };
        // From the mount itself: a container does not pass the directories above it.
        let context = ExecContext {
            credentials: caller,
            workload: Some(workload),
            root: self.root.as_fd(),
            cwd: Some(self.mount.as_fd()),
            served: &[&trial],
        };
        predict::predict(&context, &Path::new(".").join(path))
    }
}

/// Whether permissions and paths are in order, whatever is wrong inside the file.
fn reaches_the_program(cause: &Cause) -> bool {
    use Cause::*;
    !cause.is_refusal()
        && !matches!(
            cause,
            MissingFile
                | MissingDirectory
                | NotADirectory
                | NotAFile
                | NotExecutable
                | Noexec
                | NameTooLong
                | SymlinkLoop
                | ProtectedSymlink
                | Unknown
        )
}

/// The mount under another policy.
struct TrialView<'a> {
    client: &'a DaemonClient,
    policy: Arc<Policy>,
}

impl SourceView for TrialView<'_> {
    fn device(&self) -> Device {
        self.client.device()
    }

    fn source(&self) -> BorrowedFd<'_> {
        self.client.source()
    }

    fn policy(&self) -> Arc<Policy> {
        Arc::clone(&self.policy)
    }

    fn path_of(&self, inode: u64) -> Option<PathBuf> {
        self.client.path_of(inode)
    }
}
