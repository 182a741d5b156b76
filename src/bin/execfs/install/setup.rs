//! `install`: plans and applies the steps that serve a mount now and at every boot.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use super::managed_file::{FileState, ManagedFile, with_checksum};
use super::report::InstallReport;
use super::service::record_of;
use super::step::{self, InstallStep};
use super::{binary, defaults, selinux, unit};
use crate::config::{self, Config, Flags};
use crate::daemon::registry::{self, MountRecord};
use crate::daemon::{control, stop_post};
use crate::host::mount_users::{self, BindState, MountTarget, SEPARATE_MOUNTPOINT};
use crate::host::restarts::Restarts;
use crate::host::systemd::install_root::{InstallRoot, PACKAGED_UNITS, TRANSIENT_UNIT, UNIT};
use crate::host::systemd::{systemctl, unit_name};
use crate::model::{Context, Error, FileKind, Pid, RawName, Result, reason, word};
use crate::plugin::{self, Kind};
use crate::proc::Process;
use crate::sys::child::wait_until;
use crate::sys::file;
use crate::sys::mount::health::{self, Health};

struct InstallPlan<'a> {
    root: &'a InstallRoot,
    steps: Vec<InstallStep>,
    report: InstallReport,
}

/// `announce` gets the cost of a failure before any step is taken.
pub fn install(
    root: &InstallRoot,
    mut flags: Flags,
    announce: impl Fn(&str),
) -> Result<InstallReport> {
    let guess = defaults::fill(root, &mut flags)?;
    let (requested, mut warnings) = read(root, &flags)?;
    warnings.extend(guess);
    let unit = unit_name::instance(&requested.name);
    let report = InstallReport { dry_run: root.dry_run, warnings, ..InstallReport::default() };
    let mut plan = InstallPlan { root, steps: Vec::new(), report };

    let binary = binary::choose(root, &mut plan.report.warnings)?;
    let running = systemctl::running(root)?;
    let is_running = running.contains(&requested.name);
    let config = plan.config(requested, is_running)?;
    if root.is_live() {
        plan.report.warnings.extend(selinux::check(&config, &binary)?);
        plan.directory(&config.source, config.kind)?;
        plan.directory(&config.mountpoint, config.kind)?;
        require_no_idmapped_bind(&config)?;
    }
    let before_units = plan.steps.len();
    plan.units(&config, &binary)?;
    if root.is_live() {
        let units_change = plan.steps.len() > before_units;
        plan.steps.extend(units_change.then_some(InstallStep::DaemonReload));
        plan.service(&config, is_running, units_change)?;
    }

    let InstallPlan { steps, mut report, .. } = plan;
    report.cost_of_failure = cost_of_failure(&config);
    report.cost_of_failure.iter().filter(|_| !steps.is_empty()).for_each(|it| announce(it));
    if !root.dry_run {
        // Every instance gets the new unit.
        if !running.is_empty() && steps.iter().any(|it| matches!(it, InstallStep::DaemonReload)) {
            stop_post::write().cannot("write /run/execfs/stop-post")?;
        }
        step::apply_all_or_none(&steps, || if root.is_live() { check(&config) } else { Ok(()) })?;
    }
    report.add_steps(steps);
    report.unit = Some(unit);
    report.serving = root.is_live() && (is_running || !root.dry_run);
    if root.is_live() {
        report.warnings.extend(no_takeover(&config.name));
        let source = &registry::resolve(&config.source);
        let mountpoint = &registry::resolve(&config.mountpoint);
        let live = record_of(&config.name).filter(|_| report.serving).map(|record| record.device);
        let target = MountTarget { source, mountpoint, live };
        report.restarts = Restarts::after_mount(config.kind, target)?;
    }
    Ok(report)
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
    let why = control::status(record_of(name)?.device).ok()?.no_takeover?;
    Some(format!("no-takeover: {why}. `execfs doctor` has the remedy"))
}

/// The configuration for `flags`, and its warnings. An image's files need not be root's yet.
fn read(root: &InstallRoot, flags: &Flags) -> Result<(Config, Vec<String>)> {
    let loaded = match root.is_live() {
        true => config::load(flags),
        false => config::load_untrusted(flags),
    };
    loaded.map(|loaded| (loaded.config, loaded.warnings))
}

impl InstallPlan<'_> {
    /// Plans the configuration file, and returns what it will say.
    fn config(&mut self, requested: Config, is_running: bool) -> Result<Config> {
        let file = ManagedFile::read(self.root.config(&requested.name))?;
        let is_kept = matches!(file.state, FileState::UserEdited);
        let is_installed = is_running || self.root.enabled().contains(&requested.name);
        let mut config = requested.clone();
        if is_kept || is_installed && matches!(file.state, FileState::Unedited(_)) {
            let flags = Flags {
                config: Some(file.path.clone()),
                name: Some(requested.name.clone()),
                ..Flags::default()
            };
            let (present, _) = read(self.root, &flags)?;
            let path = RawName::new(&file.path);
            if self.directories(&present) != self.directories(&requested) {
                let [source, point] = [&present.source, &present.mountpoint].map(RawName::new);
                return Err(Error::usage(format!("{path} is for {source}, mounted at {point}")).next(
                    "give this mount another --name, or uninstall that one and move its file away",
                ));
            }
            if is_kept && present != requested {
                let warning =
                    format!("{path} has been edited, so it is used, and the options are not");
                self.report.warnings.push(warning);
                config = present;
            }
        }
        self.write_file(file, &config.to_toml());
        Ok(config)
    }

    fn directories(&self, config: &Config) -> [PathBuf; 2] {
        let resolve = |path: &PathBuf| match self.root.is_live() {
            true => registry::resolve(path),
            false => path.clone(),
        };
        [&config.source, &config.mountpoint].map(resolve)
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

    fn units(&mut self, config: &Config, binary: &Path) -> Result<()> {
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

        let log_dir = config.log.parent().unwrap_or(&config.log);
        let mut needed = vec![binary.to_owned(), log_dir.to_owned()];
        needed.extend(self.directories(config));
        let drop_in = unit::drop_in(&needed, config.kind) + unit::for_this_kernel();
        self.write_file(ManagedFile::read(root.drop_in(&config.name))?, &drop_in);

        let links = unit::wanted_by()
            .chain(unit::other_services(config.kind))
            .map(|wanted_by| root.link(wanted_by, &config.name));
        let links: Vec<_> = links.filter(|link| !link.is_symlink()).collect();
        if !links.is_empty() {
            let unit = unit_name::instance(&config.name);
            let target = packaged.unwrap_or(UNIT).into();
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

    /// Plans whatever leaves a daemon running on the new files.
    fn service(&mut self, config: &Config, is_running: bool, units_change: bool) -> Result<()> {
        let unit = unit_name::instance(&config.name);
        let Some(record) = record_of(&config.name).filter(|_| is_running) else {
            // Undoing a start stops the unit, which would be wrong for one that was running.
            let step = if is_running { InstallStep::Restart } else { InstallStep::Start };
            self.steps.push(step(unit));
            return Ok(());
        };
        if health::check(&record.mountpoint, record.device)? == Health::Unmounted {
            self.end_old_daemon(&config.name, &record)?;
            self.steps.push(InstallStep::Start(unit));
            return Ok(());
        }
        let is_current = match control::status(record.device) {
            Ok(status) => {
                if config.context != status.config.context {
                    let warning = format!("the new context needs a stop and a start of {unit}");
                    self.report.warnings.push(warning);
                }
                is_in_force(config, status.config) && !is_replaced(status.pid)
            }
            // Whoever asks for a dry run need not be root.
            Err(_) => !nix::unistd::geteuid().is_root(),
        };
        self.steps.extend((units_change || !is_current).then_some(InstallStep::Restart(unit)));
        Ok(())
    }

    /// For a daemon whose mount was lazily unmounted. A restart would take over that same mount,
    /// and a stop would cut off its users and could not be undone. So it must exit by itself,
    /// unless it stays only for containers that mount a parent, and may never restart.
    fn end_old_daemon(&mut self, name: &str, record: &MountRecord) -> Result<()> {
        let unit = unit_name::instance(name);
        let restarts = Restarts::after_unmount(record, Some(record.device))?;
        let has_exited = || systemctl::running(self.root).is_ok_and(|names| !names.contains(name));
        let user = match restarts.needs_restart.iter().find(|it| it.hold == BindState::Attached) {
            Some(holder) => holder.to_string(),
            None if restarts.is_held() => {
                self.steps.push(InstallStep::Stop(unit));
                return Ok(());
            }
            None if wait_until(Duration::from_secs(5), has_exited) => return Ok(()),
            None => "whatever has a file open on it".into(),
        };
        Err(Error::failed(format!(
            "{unit} was uninstalled or unmounted, and is still serving {user}"
        ))
        .next(format!("restart what uses the mount, or cut it off with `systemctl stop {unit}`")))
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

/// Compares only the settings that a restart can change.
fn is_in_force(config: &Config, in_force: Config) -> bool {
    let Config { source, mountpoint, context, .. } = config.clone();
    *config == Config { source, mountpoint, context, ..in_force }
}

/// Whether the file that the daemon was started from has been upgraded.
fn is_replaced(daemon: Pid) -> bool {
    let exe = Process::open(daemon).and_then(|daemon| daemon.read_link("exe"));
    exe.is_ok_and(|exe| exe.as_bytes().ends_with(b" (deleted)"))
}

/// Checks that the mount works on the host, which an edited unit can prevent.
fn check(config: &Config) -> Result<()> {
    let unit = unit_name::instance(&config.name);
    let health = match record_of(&config.name) {
        Some(record) => health::check(&record.mountpoint, record.device)?,
        None => Health::Unmounted,
    };
    (health == Health::Serving).then_some(()).ok_or_else(|| {
        Error::failed(format!(
            "{unit} started, but {} is {health}",
            RawName::new(&config.mountpoint)
        ))
        .next(format!("see `systemctl cat {unit}` and `journalctl -u {unit}`"))
    })
}
