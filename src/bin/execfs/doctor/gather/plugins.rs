//! Each plugin as one consumer sees it, by the prediction that the log and `why` use.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use crate::doctor::snapshot::{DirectoryScan, FailureClass, PluginFacts, PredictedFailure};
use crate::exec::error::{Absence, ExecError, FailedPath, FileRole, LocatedError, Place};
use crate::exec::predict::{ExecContext, Prediction};
use crate::host::consumer::{Consumer, ConsumerProcess};
use crate::host::timeout::SCAN_TIMEOUT;
use crate::model::{Capabilities, Cause, Context, Credentials, FileKind, Perms, RawName, Result};
use crate::plugin::{Kind, layout};
use crate::policy::verdict;
use crate::startup::{Confinement, examine};
use crate::sys::mount::health::Health;
use crate::sys::mountinfo::Mount;
use crate::sys::{child, file};

pub fn is_down(health: Health) -> bool {
    matches!(health, Health::Stalled | Health::Dead)
}

pub fn scan(kind: Kind, process: &ConsumerProcess) -> Result<DirectoryScan> {
    let ConsumerProcess { consumer, root, .. } = process;
    if consumer.health.is_some_and(is_down) {
        return Ok(DirectoryScan::Skipped);
    }
    let assumed = consumer.label.pid.is_none().then(Confinement::of_user);
    let confinement = assumed.as_ref().unwrap_or(&root.context.confinement);
    let read = |context: &ExecContext, mounts: &[Mount]| -> io::Result<_> {
        let dir = root.open_path(&consumer.directory)?;
        let listing = layout::list(&dir)?;
        let inode = file::inode_perms(&dir)?;
        let allows = |want| verdict::check(&inode, context.credentials, want).allowed;
        let unlistable = (allows(Perms::EXECUTE) && !allows(Perms::READ))
            .then(|| format!("mode {}, owner {}:{}", inode.mode, inode.owner, inode.group));
        let configuration = consumer.configuration.as_ref();
        let environment = root.context.environment();
        let plugins =
            layout::expected_plugins(kind, &listing, configuration).into_iter().map(|it| {
                child::report_progress();
                let path = consumer.directory.join(&it.path);
                let examine_as = |credentials: &Credentials| {
                    let context = ExecContext { credentials, ..*context };
                    examine(&context, mounts, &environment, confinement, &path)
                };
                let is_explained = !it.is_installed
                    && layout::missing_plugin(
                        kind,
                        &consumer.directory,
                        &listing,
                        configuration,
                        &it.path,
                    )
                    .cause
                        != Cause::MissingFile;
                let describe =
                    |error: &LocatedError| describe(consumer, &it.path, is_explained, error);
                PluginFacts {
                    path: RawName::new(&it.path),
                    is_installed: it.is_installed,
                    failures: predict(context.credentials, examine_as, describe),
                }
            });
        Ok(DirectoryScan::Listed { plugins: plugins.collect(), listing, unlistable })
    };
    let failed =
        |it: io::Error| DirectoryScan::Failed { errno: it.raw_os_error().unwrap_or(libc::EIO) };
    let scan =
        root.context.run_in_child(|context, mounts| read(context, mounts).unwrap_or_else(failed));
    let scan = scan.cannot(format_args!("examine the plugins of {}", consumer.label))?;
    Ok(scan.unwrap_or(DirectoryScan::TimedOut))
}

fn predict(
    caller: &Credentials,
    examine_as: impl Fn(&Credentials) -> Prediction,
    describe: impl Fn(&LocatedError) -> PredictedFailure,
) -> Vec<PredictedFailure> {
    let failure_as =
        |credentials: &Credentials| examine_as(credentials).fault.map(|it| describe(&it));
    let mut failures = Vec::from_iter(failure_as(caller));
    if let [PredictedFailure { class: FailureClass::Refused { .. }, .. }] = failures[..] {
        // Nobody should restart a control plane only to learn of the next failure.
        let capabilities = Capabilities::DAC_OVERRIDE;
        failures.extend(failure_as(&Credentials { capabilities, ..caller.clone() }));
    }
    failures
}

fn describe(
    consumer: &Consumer,
    plugin: &Path,
    is_explained: bool,
    error: &LocatedError,
) -> PredictedFailure {
    // The host's path for one in the error, if that is in the plugin directory.
    let on_host = |path: &Path| -> Option<PathBuf> {
        match error.subject.place {
            Place::Mount => Some(consumer.mount.as_ref()?.source.join(path).iter().collect()),
            _ => Some(consumer.on_host(path.strip_prefix(&consumer.directory).ok()?)),
        }
    };
    let inside = on_host(&error.subject.path);
    let path = inside.as_ref().unwrap_or(&error.subject.path);
    let class = match &error.problem {
        ExecError::MissingFile
            if error.role == FileRole::Program && *path == consumer.on_host(plugin) =>
        {
            FailureClass::MissingPlugin
        }
        ExecError::Missing { why: Absence::Unwritable(_), .. } if is_explained => {
            FailureClass::MissingPlugin
        }
        ExecError::Noexec => FailureClass::Noexec,
        ExecError::NotExecutable(_) => FailureClass::NotExecutable,
        ExecError::NoSearch(it) | ExecError::NoPermission(it) | ExecError::Unreadable(it) => {
            FailureClass::Refused {
                can_be_granted: it.disk.owner != it.caller
                    && (it.disk.kind == FileKind::Directory || it.disk.links == 1),
                wanted: on_host(&it.wanted).map(RawName::new),
            }
        }
        _ => FailureClass::Other,
    };
    let subject = FailedPath { path: path.clone(), place: Place::OutsideExecfs };
    let diagnosis = LocatedError { subject, ..error.clone() }.diagnosis(None);
    PredictedFailure {
        class,
        cause: diagnosis.cause,
        detail: diagnosis.detail.unwrap_or_default(),
        remedy: diagnosis.remedy.unwrap_or_default(),
        path: RawName::new(path),
        is_in_plugin_directory: inside.is_some(),
    }
}

/// `None` if `source` did not answer in time.
pub fn installed_in(kind: Kind, source: &Path) -> Result<Option<BTreeSet<RawName>>> {
    let list = || {
        let listing = file::open_path(source).ok().and_then(|dir| layout::list(dir).ok());
        let plugins = layout::expected_plugins(kind, &listing.unwrap_or_default(), None);
        plugins.iter().filter(|it| it.is_installed).map(|it| RawName::new(&it.path)).collect()
    };
    child::run_with_timeout(SCAN_TIMEOUT, list)
        .cannot(format_args!("read {}", RawName::new(source)))
}
