//! Each plugin as one consumer sees it, by the prediction that the log and `why` use.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use jiff::Timestamp;

use crate::doctor::snapshot::{
    DirectoryScan, FailureClass, PluginFacts, PredictedFailure, ProgramFacts,
};
use crate::exec::error::{Absence, ExecError, FailedPath, FileRole, LocatedError, Place};
use crate::exec::predict::{ExecContext, Prediction};
use crate::host::consumer::{Consumer, ConsumerProcess};
use crate::host::process_context::ProcessContext;
use crate::host::timeout::{SCAN_TIMEOUT, in_child};
use crate::model::{
    Capabilities, Cause, Context, Credentials, Diagnosis, Explanation, FileKind, Perms, Pid,
    RawName, Result, reason,
};
use crate::plugin::settings::runtime::{HandlerProgram, Location};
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
            layout::expected_plugins(kind, &listing, configuration).into_iter().map(|expected| {
                child::report_progress();
                let path = consumer.directory.join(&expected.path);
                let examine_as = |credentials: &Credentials| {
                    let context = ExecContext { credentials, ..*context };
                    examine(&context, mounts, &environment, confinement, &path)
                };
                let is_explained = !expected.is_installed
                    && layout::missing_plugin(
                        kind,
                        &consumer.directory,
                        &listing,
                        configuration,
                        &expected.path,
                    )
                    .cause
                        != Cause::MissingFile;
                let describe =
                    |error: &LocatedError| describe(consumer, &expected.path, is_explained, error);
                PluginFacts {
                    path: RawName::new(&expected.path),
                    is_installed: expected.is_installed,
                    changed: last_change(&file::magic_link(&dir).join(&expected.path)),
                    failures: predict(context.credentials, examine_as, describe),
                }
            });
        // A symlink that nothing names may lead to a directory or a document, and so be no plugin.
        let is_plugin = |plugin: &PluginFacts| {
            let is_no_program = |failure: &PredictedFailure| {
                matches!(failure.cause, Cause::NotAFile | Cause::NotExecutable)
            };
            kind == Kind::FlexVolume
                || configuration.is_some()
                || !plugin.failures.iter().any(is_no_program)
        };
        Ok(DirectoryScan::Listed {
            plugins: plugins.filter(is_plugin).collect(),
            listing,
            unlistable,
        })
    };
    let failed = |error: io::Error| DirectoryScan::Failed {
        errno: error.raw_os_error().unwrap_or(libc::EIO),
    };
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
        |credentials: &Credentials| examine_as(credentials).fault.map(|error| describe(&error));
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
        ExecError::NotExecutable(mode) => FailureClass::NotExecutable { mode: mode.bits() },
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

/// The error says why that is not known.
pub fn installed_in(kind: Kind, source: &Path) -> Result<BTreeSet<RawName>, String> {
    let list = || {
        let listing = match file::open_path(source).map_err(io::Error::from).and_then(layout::list)
        {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR)) => {
                Vec::new()
            }
            listing => listing.map_err(reason)?,
        };
        let plugins = layout::expected_plugins(kind, &listing, None).into_iter();
        Ok(plugins
            .filter(|plugin| plugin.is_installed)
            .map(|plugin| RawName::new(plugin.path))
            .collect())
    };
    in_child(SCAN_TIMEOUT, list).map_err(reason)?
}

/// Whether the runtime with this pid could start each of `programs`.
pub fn examine_programs(
    pid: Pid,
    programs: &[HandlerProgram],
) -> Result<Vec<ProgramFacts>, String> {
    let runtime = ProcessContext::of_pid(pid).map_err(|error| error.message)?;
    let examined = runtime.run_in_child(|context, mounts| {
        let facts = |program: &HandlerProgram| {
            let Location::Found(path) = &program.location else { return ProgramFacts::default() };
            let prediction =
                examine(context, mounts, &runtime.environment(), &runtime.confinement, path);
            let explain = |error: Box<LocatedError>| {
                let Diagnosis { cause, detail, remedy, .. } = error.diagnosis(None);
                Explanation {
                    cause,
                    detail: detail.unwrap_or_default(),
                    remedy: remedy.unwrap_or_default(),
                }
            };
            let in_root = Path::new(&format!("/proc/{pid}/root"))
                .join(path.strip_prefix("/").unwrap_or(path));
            ProgramFacts { failure: prediction.fault.map(explain), changed: last_change(&in_root) }
        };
        programs.iter().map(facts).collect()
    });
    examined.map_err(reason)?.ok_or("a mount on the way to them does not answer".into())
}

/// Of a file or the symlink to it. This may hang.
pub fn last_change(path: &Path) -> Option<Timestamp> {
    let both = [fs::symlink_metadata(path), fs::metadata(path)].into_iter().flatten();
    let ctimes = both.filter_map(|own| Timestamp::new(own.ctime(), own.ctime_nsec() as i32).ok());
    // One in the future is from before the clock was set back.
    ctimes.filter(|&ctime| ctime <= Timestamp::now()).max()
}
