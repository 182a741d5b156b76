//! `uninstall`: removes the unit and unmounts, but goes on serving the containers that use it.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use super::InstallReport;
use super::managed_file::{FileState, ManagedFile};
use super::service::record_of;
use super::step::InstallStep;
use crate::host::locate::{Installed, NamedDir};
use crate::host::restarts::Restarts;
use crate::host::systemd::install_root::{InstallRoot, TRANSIENT_UNIT, UNIT};
use crate::host::systemd::{systemctl, unit_of};
use crate::host::unmount;
use crate::host::unmount::require_no_mounts_on_top;
use crate::model::{Error, RawName, Result};
use crate::sys::child::wait_until;
use crate::sys::mount::health::{self, Health};

/// How long a daemon gets to find that nothing holds its mount, and to end.
const TIMEOUT: Duration = Duration::from_secs(5);

pub struct UninstallRequest<'a> {
    pub dir: Option<&'a Path>,
    pub name: Option<&'a str>,
    /// End the mount even if containers hold it.
    pub force: bool,
}

pub fn uninstall(root: &InstallRoot, request: &UninstallRequest) -> Result<InstallReport> {
    root.require_changeable()?;
    let mut report = InstallReport { dry_run: root.dry_run, ..InstallReport::default() };
    let mut running = systemctl::running(root)?;
    let name = pick(root, request, &running)?;
    let mut steps = Vec::new();
    let mut enabled = root.enabled();
    if let Some(name) = &name {
        report.add_unit(unit_of(name));
        if root.has_systemd() {
            stop_mount(root, name, running.remove(name), request.force, &mut report)?;
        }
        running.extend(report.serving.then(|| name.clone()));
        enabled.remove(name);
        let links = root.links().into_iter().filter(|(instance, _)| instance == name);
        let links: Vec<_> = links.map(|(_, link)| link).collect();
        steps.extend(
            (!links.is_empty()).then(|| InstallStep::Disable { unit: unit_of(name), links }),
        );
        remove(ManagedFile::read(root.drop_in(name))?, &mut steps, &mut report);
        let policy = Some(root.config(name)).filter(|policy| policy.exists());
        report.kept.extend(policy.map(RawName::new));
    }

    if enabled.is_empty() {
        let file = ManagedFile::read(root.path(UNIT))?;
        let transient = ManagedFile::read(root.path(TRANSIENT_UNIT))?;
        if running.is_empty() {
            remove(transient, &mut steps, &mut report);
        } else if let (FileState::Unedited(text), FileState::Missing) =
            (&file.state, transient.state)
        {
            // Without a unit, a daemon that is still serving would not outlive its next crash.
            steps.push(InstallStep::Write {
                path: transient.path,
                text: text.clone(),
                before: None,
            });
        }
        remove(file, &mut steps, &mut report);
    }
    steps.extend((root.is_live() && !steps.is_empty()).then_some(InstallStep::DaemonReload));
    apply(root, steps, &mut report)?;
    Ok(report)
}

/// Unmounts lazily, and stops the daemon unless something still uses it.
fn stop_mount(
    root: &InstallRoot,
    name: &str,
    is_running: bool,
    force: bool,
    report: &mut InstallReport,
) -> Result<()> {
    let unit = unit_of(name);
    let record = record_of(name);
    if let Some(record) = &record {
        let health = health::check(&record.mountpoint, record.device)?;
        if !force {
            require_no_mounts_on_top(record)?;
        }
        if health != Health::Unmounted {
            apply(root, vec![InstallStep::Uncover(record.clone())], report)?;
        }
        // Only after the unmount, so that no new holder can appear.
        let keeps_serving = is_running && !force && health != Health::Dead;
        let live = keeps_serving.then_some(record.device);
        report.restarts = Restarts::after_unmount(record, live)?;
        let is_held = report.restarts.is_held();
        // A driver that is running on the host holds it too, as does an open file.
        let has_ended = || systemctl::running(root).is_ok_and(|names| !names.contains(name));
        report.serving =
            keeps_serving && (is_held || !root.dry_run && !wait_until(TIMEOUT, has_ended));
    }
    if !report.serving {
        let has_failed = || systemctl::run(&["is-failed", &unit]).is_ok();
        if is_running || has_failed() {
            apply(root, vec![InstallStep::Stop(unit)], report)?;
        }
        if !root.dry_run {
            // A daemon that crashed and did not restart has left its record.
            record_of(name).iter().try_for_each(unmount::remove_stale_record)?;
        }
    }
    Ok(())
}

fn remove(file: ManagedFile, steps: &mut Vec<InstallStep>, report: &mut InstallReport) {
    match file.state {
        FileState::Unedited(before) => steps.push(InstallStep::Remove { path: file.path, before }),
        FileState::UserEdited => report.kept.push(RawName::new(file.path)),
        FileState::Missing => {}
    }
}

/// A failure is not undone: half an uninstall is closer to the request than none.
fn apply(root: &InstallRoot, steps: Vec<InstallStep>, report: &mut InstallReport) -> Result<()> {
    if !root.dry_run {
        steps.iter().try_for_each(InstallStep::apply)?;
    }
    report.add_steps(steps);
    Ok(())
}

/// The instance that the request selects, or `None` if it is no longer installed.
fn pick(
    root: &InstallRoot,
    request: &UninstallRequest,
    running: &BTreeSet<String>,
) -> Result<Option<String>> {
    let dir = NamedDir::in_root(root, request.dir);
    let is_for_dir = |name: &str| {
        let by_file = Installed::read(root, name).map(|file| (file.source, file.mountpoint));
        let by_mount = record_of(name).filter(|_| root.is_live());
        let mut mounts =
            by_file.into_iter().chain(by_mount.map(|record| (record.source, record.mountpoint)));
        request.dir.is_none() || mounts.any(|(source, mountpoint)| dir.means(&source, &mountpoint))
    };
    let is_selected =
        |name: &&String| request.name.is_none_or(|selected| selected == *name) && is_for_dir(name);
    let installed = &root.enabled() | running;
    let list = |names: Vec<&String>| names.into_iter().cloned().collect::<Vec<_>>().join(", ");
    match installed.iter().filter(is_selected).collect::<Vec<_>>() {
        selected if selected.len() > 1 => Err(Error::usage("more than one mount is installed")
            .next(format!("give its directory, or --name with one of {}", list(selected)))),
        // A mistyped name or directory must not look like a successful uninstall.
        selected
            if selected.is_empty()
                && !installed.is_empty()
                && !root.configured().iter().any(|name| is_selected(&name)) =>
        {
            Err(Error::failed("no such mount is installed")
                .next(format!("use --name with one of {}", list(installed.iter().collect()))))
        }
        selected => Ok(selected.first().map(|&name| name.clone())),
    }
}
