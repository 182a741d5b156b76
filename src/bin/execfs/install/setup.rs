//! `install`: plans and applies the steps that serve a mount now and at every boot.

use std::fs;
use std::os::fd::AsFd;
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use super::managed_file::{FileState, ManagedFile, with_checksum};
use super::policy::{self, PlannedPolicy};
use super::service::{self, record_of};
use super::step::{self, InstallStep};
use super::{InstallReport, binary, selinux, unit};
use crate::config::{Config, Flags};
use crate::coverage::{self, open_source};
use crate::daemon::{own_files, registry, stop_post};
use crate::daemon_client;
use crate::host::mount_users::{self, MountTarget, SEPARATE_MOUNTPOINT};
use crate::host::origin::Origin;
use crate::host::restarts::Restarts;
use crate::host::systemd::install_root::{InstallRoot, PACKAGED_UNITS, TRANSIENT_UNIT, UNIT};
use crate::host::systemd::{systemctl, unit_of};
use crate::host::timeout::SCAN_TIMEOUT;
use crate::model::{Context, Error, FileKind, RawName, Result, reason, word};
use crate::plugin::{self, Kind};
use crate::policy_file;
use crate::sys::{child, file};

struct InstallPlan<'a> {
    root: &'a InstallRoot,
    steps: Vec<InstallStep>,
    report: InstallReport,
}

/// Installs the mount that `flags` name, or upgrades every installed one if they name none.
/// `announce` gets the cost of a failure before any step is taken.
pub fn install(
    root: &InstallRoot,
    origin: &Origin,
    flags: &Flags,
    announce: impl Fn(&str),
) -> Result<InstallReport> {
    let report = InstallReport { dry_run: root.dry_run, ..InstallReport::default() };
    let mut plan = InstallPlan { root, steps: Vec::new(), report };
    let running = systemctl::running(root)?;
    let policies = policy::plan(root, flags, &running, &mut plan.report.warnings)?;
    root.require_changeable()?;
    let configs: Vec<_> = policies.iter().map(|policy| policy.config.clone()).collect();

    let directories: Vec<_> = configs.iter().map(|config| root.directories(config)).collect();
    let points: Vec<_> = directories.iter().map(|[_, mountpoint]| mountpoint.as_path()).collect();
    let binary = binary::choose(root, origin, &points, &mut plan.steps, &mut plan.report.warnings)?;
    let is_binary_new = !plan.steps.is_empty();
    for policy in policies {
        require_own_files_outside(root, &policy.config, &binary)?;
        plan.mount(policy, &binary)?;
    }
    let before_units = plan.steps.len();
    plan.units(&configs, &binary)?;
    if root.is_live() {
        let units_change = plan.steps.len() > before_units;
        plan.steps.extend(units_change.then_some(InstallStep::DaemonReload));
        for config in &configs {
            let (is_running, warnings) =
                (running.contains(&config.name), &mut plan.report.warnings);
            let must_restart = units_change || is_binary_new;
            plan.steps.extend(service::plan(config, is_running, must_restart, warnings)?);
        }
    }

    let InstallPlan { steps, mut report, .. } = plan;
    let costs: Vec<_> = configs.iter().filter_map(cost_of_failure).collect();
    costs.iter().filter(|_| !steps.is_empty()).for_each(|cost| announce(cost));
    report.cost_of_failure = costs.into_iter().next();
    if !root.dry_run {
        // Every instance gets the new unit.
        let reloads = steps.iter().any(|step| matches!(step, InstallStep::DaemonReload));
        if reloads && !running.is_empty() {
            stop_post::write().cannot("write /run/execfs/stop-post")?;
        }
        let mut started = configs.iter().filter(|_| root.is_live());
        step::apply_all_or_none(&steps, || started.try_for_each(service::require_serving))?;
    }
    report.add_steps(steps);
    report.serving = root.is_live();
    for config in &configs {
        report.add_unit(unit_of(&config.name));
        if root.is_live() {
            let is_serving = running.contains(&config.name) || !root.dry_run;
            report.serving &= is_serving;
            report.warnings.extend(no_takeover(&config.name));
            let [source, mountpoint] = &root.directories(config);
            let live = record_of(&config.name).filter(|_| is_serving).map(|record| record.device);
            let target = MountTarget { source, mountpoint, live };
            let restarts = Restarts::after_mount(config.kind, target)?;
            report.restarts.needs_restart.extend(restarts.needs_restart);
            report.restarts.mounts_parent.extend(restarts.mounts_parent);
        }
    }
    Ok(report)
}

/// The daemon checks this too before a new mount, but not in an image, a dry run or a takeover.
fn require_own_files_outside(root: &InstallRoot, config: &Config, binary: &Path) -> Result<()> {
    let top = root.path("/");
    let [source, mountpoint] = root.directories(config).map(|dir| match root.is_live() {
        true => dir,
        false => own_files::resolve_until(&top, &dir, &[]),
    });
    own_files::require_programs_outside(&top, binary, Some(unit::PATH.as_ref()), &mountpoint)?;
    let policy_file = InstallRoot::HOST.config(&config.name);
    own_files::require_data_outside(&top, config, Some(&policy_file), [&source, &mountpoint])
}

fn cost_of_failure(config: &Config) -> Option<String> {
    let facts = plugin::facts(config.kind);
    Some(format!(
        "every {} in {} will run through execfs. While the mount does not answer, {}. systemd \
         replaces a daemon that crashes or hangs, and calls wait for the new one. `execfs \
         uninstall --name {}` undoes this; `execfs doctor` and `execfs trace` need no mount",
        facts.plugin_noun,
        word(&config.mountpoint),
        facts.cost_of_failure?,
        config.name
    ))
}

fn no_takeover(name: &str) -> Option<String> {
    let why = daemon_client::status(record_of(name)?.device).ok()?.no_takeover?;
    Some(format!("no-takeover: {why}. `execfs doctor` has the remedy"))
}

/// In a child, because the source may be on a disk that does not answer, or under a stalled mount.
fn surprises(config: &Config, is_upgrade: bool) -> Vec<String> {
    let Config { grants, kind, source: dir, .. } = config;
    let look = || {
        let source = open_source(dir, &mut Vec::new()).ok()?;
        Some(coverage::surprises(grants, *kind, dir, source.as_fd(), is_upgrade))
    };
    match child::run_with_timeout(SCAN_TIMEOUT, look) {
        // The directory is still to be made, or a later step says what is wrong with it.
        Ok(Some(warnings)) => warnings.unwrap_or_default(),
        _ => vec![format!(
            "{} could not be examined in time, so run `execfs check` on it",
            RawName::new(dir)
        )],
    }
}

impl InstallPlan<'_> {
    /// Plans the policy file, and the directories that the mount needs.
    fn mount(&mut self, policy: PlannedPolicy, binary: &Path) -> Result<()> {
        self.report.policy_changes.extend(policy.change());
        let PlannedPolicy { config, file, stored } = policy;
        // A file that already says the same stays as it is, whichever release wrote it.
        if stored.as_ref() != Some(&config) || matches!(file.state, FileState::UserEdited) {
            self.write_file(file, &policy_file::to_toml(&config));
        }
        if self.root.is_live() {
            self.report.warnings.extend(selinux::check(&config, binary)?);
            self.directory(&config.source, config.kind)?;
            self.directory(&config.mountpoint, config.kind)?;
            require_no_idmapped_bind(&config)?;
            self.report.warnings.extend(surprises(&config, stored.is_some()));
        }
        Ok(())
    }

    /// Plans the source or the mount point.
    fn directory(&mut self, dir: &Path, kind: Kind) -> Result<()> {
        let name = RawName::new(dir);
        let nearest = dir.ancestors().find(|dir| !step::is_missing(dir)).unwrap_or(dir);
        let stat = file::open_path(nearest).and_then(|fd| file::stat_cached(fd, "".as_ref()));
        let errno = match stat {
            Ok(stat) if stat.kind != FileKind::Directory => Some(Errno::ENOTDIR),
            Ok(_) if nearest != dir => access(nearest, AccessFlags::W_OK).err(),
            other => other.err(),
        };
        match errno {
            // Whoever asks for a dry run need not be root.
            None | Some(Errno::EACCES) => step::make_directories(&mut self.steps, dir),
            Some(errno @ (Errno::EROFS | Errno::EPERM)) => {
                return Err(Error::failed(format!("cannot make {name}: {}", reason(errno))).next(
                    format!(
                        "install {} instead, and set {} to it",
                        plugin::facts(kind).writable_directory,
                        kind.protocol().directory_options
                    ),
                ));
            }
            Some(errno) => {
                return Err(Error::usage(format!("cannot use {name}: {}", reason(errno)))
                    .next("name the plugin directory"));
            }
        }
        Ok(())
    }

    /// Plans the unit that all mounts share, and then the instance of each.
    fn units(&mut self, configs: &[Config], binary: &Path) -> Result<()> {
        let root = self.root;
        let text = unit::for_binary(binary)?;
        let file = ManagedFile::read(root.path(UNIT))?;
        // A copy in /etc would hide the package's next version.
        let is_the_same = |path: &&str| {
            matches!(file.state, FileState::Missing)
                && fs::read_to_string(root.path(path)).is_ok_and(|packaged| packaged == text)
        };
        let packaged = PACKAGED_UNITS.into_iter().find(is_the_same);
        if packaged.is_none() {
            self.write_file(file, &text);
        }
        let transient = ManagedFile::read(root.path(TRANSIENT_UNIT))?;
        if let FileState::Unedited(before) = transient.state {
            self.steps.push(InstallStep::Remove { path: transient.path, before });
        }
        let unit_file = Path::new(packaged.unwrap_or(UNIT));
        configs.iter().try_for_each(|config| self.instance(config, binary, unit_file))
    }

    fn instance(&mut self, config: &Config, binary: &Path, unit_file: &Path) -> Result<()> {
        let root = self.root;
        let log_dir = config.log.parent().unwrap_or(&config.log);
        let mut needed = vec![binary.to_owned(), log_dir.to_owned()];
        needed.extend(root.directories(config));
        let drop_in = unit::drop_in(&needed, config.kind) + unit::for_kernel(root);
        self.write_file(ManagedFile::read(root.drop_in(&config.name))?, &drop_in);

        let links = unit::wanted_by()
            .chain(unit::other_services(config.kind))
            .map(|wanted_by| root.link(wanted_by, &config.name));
        let links: Vec<_> = links.filter(|link| !link.is_symlink()).collect();
        if !links.is_empty() {
            let (unit, target) = (unit_of(&config.name), unit_file.into());
            self.steps.push(InstallStep::Enable { unit, links, target });
        }
        Ok(())
    }

    fn write_file(&mut self, ManagedFile { path, state }: ManagedFile, text: &str) {
        let text = with_checksum(text);
        let before = match state {
            FileState::UserEdited => return self.report.kept.push(RawName::new(path)),
            FileState::Unedited(present) if present == text => return,
            FileState::Unedited(present) => Some(present),
            FileState::Missing => None,
        };
        path.parent().inspect(|dir| step::make_directories(&mut self.steps, dir));
        self.steps.push(InstallStep::Write { path, text, before });
    }
}

/// mount_setattr(MOUNT_ATTR_IDMAP) gives EINVAL on execfs, so such a container would not start.
fn require_no_idmapped_bind(config: &Config) -> Result<()> {
    let point = registry::resolve(&config.mountpoint);
    // An upgrade changes nothing for such a container.
    let is_mounted = record_of(&config.name).is_some_and(|record| record.is_mounted());
    let Some(holder) = mount_users::idmapped(&point)?.pop().filter(|_| !is_mounted) else {
        return Ok(());
    };
    Err(Error::failed(format!(
        "{holder} has an idmapped mount of {} (hostUsers: false), and could not start again with \
         execfs there",
        RawName::new(&point)
    ))
    .next(format!(
        "use a mount point that it does not bind, as in `execfs install {} {SEPARATE_MOUNTPOINT}`, and make \
         that the consumer's hostPath",
        word(&config.source)
    )))
}
