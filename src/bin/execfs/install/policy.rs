//! Which mounts an `install` is for, and the policy that each is to have.
//!
//! `install` is also how a mount is upgraded, often with a shorter command than the first time. So
//! a stored setting stays unless the command line names it: a forgotten `--pod` must not widen a
//! grant. Only `--config` names a whole policy.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::managed_file::{FileState, ManagedFile};
use crate::config::{self, Config, DEFAULT_GRANT, Flags};
use crate::daemon::registry;
use crate::host::consumer::kind;
use crate::host::mount_status::HostMounts;
use crate::host::systemd::InstallRoot;
use crate::host::timeout;
use crate::model::{Error, RawName, Result, Uid, word};
use crate::plugin::Kind;
use crate::policy::Grant;
use crate::policy_file;

pub struct PlannedPolicy {
    pub config: Config,
    pub file: ManagedFile,
    /// What `file` says now.
    pub stored: Option<Config>,
}

/// How a policy file changes, with one entry for each setting or grant.
#[derive(Serialize)]
pub struct PolicyChange {
    pub file: RawName,
    pub removed: Vec<String>,
    pub added: Vec<String>,
}

/// `running` has the names of the instances that have a daemon.
pub fn plan(
    root: &InstallRoot,
    flags: &Flags,
    running: &BTreeSet<String>,
    warnings: &mut Vec<String>,
) -> Result<Vec<PlannedPolicy>> {
    let mut planner = Planner { root, running, warnings };
    if flags.source.is_some() || flags.config.is_some() {
        return Ok(vec![planner.plan(flags.clone())?]);
    }
    let upgrade = |name| planner.plan(Flags { name: Some(name), ..flags.clone() });
    names_to_upgrade(root, flags)?.into_iter().map(upgrade).collect()
}

fn names_to_upgrade(root: &InstallRoot, flags: &Flags) -> Result<BTreeSet<String>> {
    let installed = root.enabled();
    match &flags.name {
        Some(name) if root.configured().contains(name) => Ok([name.clone()].into()),
        Some(name) => Err(Error::usage(format!("no policy is named {}", RawName::new(name)))
            .next("correct the name, or give the plugin directory too")),
        None if installed.is_empty() => {
            Err(Error::usage("no mount is installed, so there is nothing to upgrade")
                .next("give the plugin directory; `execfs doctor` finds it"))
        }
        None if installed.len() > 1 && *flags != Flags::default() => {
            Err(Error::usage("more than one mount is installed, and options are for only one")
                .next(format!("add --name with one of {}", Vec::from_iter(installed).join(", "))))
        }
        None => Ok(installed),
    }
}

struct Planner<'a> {
    root: &'a InstallRoot,
    running: &'a BTreeSet<String>,
    warnings: &'a mut Vec<String>,
}

impl Planner<'_> {
    fn plan(&mut self, mut flags: Flags) -> Result<PlannedPolicy> {
        let kind_of_new_policy = self.choose_name_and_kind(&mut flags)?;
        let name = match &flags.name {
            Some(name) if self.root.configured().contains(name) => name.clone(),
            _ => self.load(&flags)?.config.name,
        };
        let file = ManagedFile::read(self.root.config(&name))?;
        let is_edited = matches!(file.state, FileState::UserEdited);
        let is_in_use = is_edited || self.root.enabled().contains(&name);
        let stored = match file.state {
            FileState::Missing => None,
            _ => Some(self.load_stored(&name)?),
        };

        let requested = match &stored {
            Some(stored) if flags.config.is_none() && self.is_for(stored, &flags, is_in_use) => {
                self.override_stored(stored, &flags, is_in_use)?
            }
            _ => {
                let loaded = self.load(&Flags { kind: kind_of_new_policy, ..flags.clone() })?;
                self.warnings.extend(loaded.warnings);
                let is_guessed = kind_of_new_policy.is_none() && flags.config.is_none();
                self.warnings.extend(is_guessed.then(|| unknown_kind(&loaded.config.source)));
                loaded.config
            }
        };
        let Some(present) = stored.clone() else {
            return Ok(PlannedPolicy { config: requested, file, stored });
        };
        let path = RawName::new(&file.path);
        if (is_in_use || self.running.contains(&name))
            && self.root.directories(&present) != self.root.directories(&requested)
        {
            let [source, point] = [&present.source, &present.mountpoint].map(RawName::new);
            return Err(Error::usage(format!("{path} is for {source}, mounted at {point}")).next(
                "give this mount another --name, or uninstall that one and move its file away",
            ));
        }
        if is_edited && !flags.pods.is_empty() && present.grants != requested.grants {
            return Err(Error::usage(format!(
                "{path} has been edited, so --pod cannot narrow its grant"
            ))
            .next(format!("set `pods` in that grant, and run `execfs install --name {name}`")));
        }
        if is_edited && present != requested {
            self.warnings.push(format!(
                "{path} has been edited, so it is used, and the options are not. To apply them, \
                 edit that file and run `execfs install --name {name}`"
            ));
        }
        Ok(PlannedPolicy { config: if is_edited { present } else { requested }, file, stored })
    }

    /// Sets `flags.name`, unless the default will do. Returns the kind for a new policy, if known.
    fn choose_name_and_kind(&self, flags: &mut Flags) -> Result<Option<Kind>> {
        if let Some(file) = &flags.config {
            flags.name = flags.name.take().or_else(|| self.root.name_of(file));
            return Ok(flags.kind);
        }
        let Some(source) = &flags.source else { return Ok(flags.kind) };
        let dir = self.resolve(source);
        let kind = match flags.kind {
            None if self.root.is_live() => {
                kind::of_directory(&dir, None, &HostMounts::gather(None)?)
            }
            None => kind::by_path(&dir).or(Some(Kind::default())),
            named => named,
        };
        if flags.name.is_none() {
            // For the default kind, a second directory without --name is an error.
            let other_kind = kind.filter(|&kind| kind != Kind::default());
            flags.name = self.stored_name(flags)?.or_else(|| self.free_name(other_kind?));
        }
        Ok(kind)
    }

    /// The policy that is stored for the directory in `flags`, whatever its name.
    fn stored_name(&self, flags: &Flags) -> Result<Option<String>> {
        let enabled = self.root.enabled();
        let mut matching = Vec::new();
        let mut unreadable = None;
        for name in self.root.configured() {
            let is_enabled = enabled.contains(&name);
            match self.load_stored(&name) {
                Ok(stored) if self.is_for(&stored, flags, is_enabled) => {
                    // One source may be shown at several mount points.
                    let wanted = flags.mountpoint.as_ref().or(flags.source.as_ref());
                    let is_at = wanted.is_some_and(|dir| self.is_same(dir, &stored.mountpoint));
                    matching.push((is_enabled, is_at, name));
                }
                // It may be this directory's, and a new policy could grant more than it does.
                Err(error) if is_enabled => unreadable = Some(error),
                _ => {}
            }
        }
        match matching.into_iter().max() {
            Some((.., name)) => Ok(Some(name)),
            None => unreadable.map_or(Ok(None), Err),
        }
    }

    fn free_name(&self, kind: Kind) -> Option<String> {
        let mut taken = self.root.configured();
        let mounted = registry::all().into_iter().filter(|_| self.root.is_live());
        taken.extend(mounted.map(|record| record.name));
        let first = kind.protocol().mount_name;
        let numbered = (2..=u32::MAX).map(|number| format!("{first}{number}"));
        std::iter::once(first.to_owned()).chain(numbered).find(|name| !taken.contains(name))
    }

    /// Whether `flags` mean the mount of `stored`. One that is in use also goes by its mount point.
    fn is_for(&self, stored: &Config, flags: &Flags, is_in_use: bool) -> bool {
        flags.source.as_ref().is_none_or(|dir| {
            self.is_same(dir, &stored.source)
                || is_in_use && flags.mountpoint.is_none() && self.is_same(dir, &stored.mountpoint)
        })
    }

    /// `stored`, with only the settings that `flags` name changed.
    fn override_stored(
        &mut self,
        stored: &Config,
        flags: &Flags,
        is_in_use: bool,
    ) -> Result<Config> {
        // An uninstall is how a mount gets another layout, so afterwards a lone directory means in place.
        let keeps_mountpoint = is_in_use || flags.source.is_none();
        let mountpoint = match &flags.mountpoint {
            Some(named) if !self.is_same(named, &stored.mountpoint) => named.clone(),
            None if !keeps_mountpoint => stored.source.clone(),
            _ => stored.mountpoint.clone(),
        };
        // In place, a read-only mount would shut out the plugins' installers.
        let stays_read_only =
            stored.read_only && (mountpoint == stored.mountpoint || mountpoint != stored.source);
        let loaded = self.load(&Flags {
            name: Some(stored.name.clone()),
            kind: flags.kind.or(Some(stored.kind)),
            source: Some(stored.source.clone()),
            mountpoint: Some(mountpoint),
            log: flags.log.clone().or(Some(stored.log.clone())),
            no_passthrough: flags.no_passthrough || !stored.passthrough,
            no_caller_memory: flags.no_caller_memory || !stored.caller_memory,
            read_only: flags.read_only || stays_read_only,
            context: flags.context.clone().or(stored.context.clone()),
            allow: flags.allow.clone(),
            pods: Vec::new(),
            config: None,
        })?;
        self.warnings.extend(loaded.warnings);
        let mut grants = override_grants(stored, &loaded.config, !flags.allow.is_empty());
        config::narrow_default(&mut grants, &flags.pods)?;
        Ok(Config { grants, ..loaded.config })
    }

    fn load_stored(&self, name: &str) -> Result<Config> {
        let config = Some(self.root.config(name));
        Ok(self.load(&Flags { config, name: Some(name.into()), ..Flags::default() })?.config)
    }

    /// An image's files need not be root's yet.
    fn load(&self, flags: &Flags) -> Result<config::Loaded> {
        if self.root.is_live() { config::load(flags) } else { policy_file::load_untrusted(flags) }
    }

    fn is_same(&self, one: &Path, other: &Path) -> bool {
        one == other || self.resolve(one) == self.resolve(other)
    }

    fn resolve(&self, dir: &Path) -> PathBuf {
        if self.root.is_live() { timeout::resolve(dir) } else { dir.to_owned() }
    }
}

/// The grants of `stored`, after `--kind` and `--allow`. `new` has those of a first install.
fn override_grants(stored: &Config, new: &Config, has_named_users: bool) -> Vec<Grant> {
    let stored_paths = stored.kind.protocol().default_paths();
    let usual_user = Some(stored.kind.protocol().usual_user).filter(|&uid| uid != Uid::ROOT);
    let usual_grant =
        usual_user.map(|uid| Grant::execute(DEFAULT_GRANT.into(), vec![uid], stored_paths.clone()));
    // Nobody chose these grants: they came with a kind that is now corrected.
    if new.kind != stored.kind && stored.grants == usual_grant.as_slice() {
        return new.grants.clone();
    }
    let mut grants = stored.grants.clone();
    let named = new.grants.first().filter(|_| has_named_users);
    match grants.iter_mut().find(|grant| grant.name == DEFAULT_GRANT) {
        Some(default) => {
            if let Some(named) = named {
                default.users.clone_from(&named.users);
            }
            if default.paths == stored_paths {
                default.paths = new.kind.protocol().default_paths();
            }
        }
        None => grants.extend(named.cloned()),
    }
    grants
}

fn unknown_kind(dir: &Path) -> String {
    format!(
        "no consumer is known to read {}, so its kind is taken to be {}. If it is another, run \
         this again with --kind",
        word(dir),
        Kind::default()
    )
}

impl PlannedPolicy {
    /// `None` if the file already says all this. For a new file, only the grants are listed.
    pub fn change(&self) -> Option<PolicyChange> {
        let without_grants = Config { grants: Vec::new(), ..self.config.clone() };
        let before = settings(self.stored.as_ref().unwrap_or(&without_grants));
        let after = settings(&self.config);
        let only_in = |these: &[String], those: &[String]| -> Vec<String> {
            these.iter().filter(|setting| !those.contains(setting)).cloned().collect()
        };
        let (removed, added) = (only_in(&before, &after), only_in(&after, &before));
        let file = RawName::new(&self.file.path);
        (removed != added).then_some(PolicyChange { file, removed, added })
    }
}

/// Every setting and grant, each in a line of its own.
fn settings(config: &Config) -> Vec<String> {
    let Config {
        name: _,
        kind,
        source,
        mountpoint,
        log,
        passthrough,
        caller_memory,
        read_only,
        context,
        grants,
    } = config;
    let mut lines = vec![
        format!("kind: {kind}"),
        format!("source: {}", RawName::new(source)),
        format!("mountpoint: {}", RawName::new(mountpoint)),
        format!("log: {}", RawName::new(log)),
        format!("passthrough: {passthrough}"),
        format!("caller_memory: {caller_memory}"),
        format!("read_only: {read_only}"),
    ];
    lines.extend(context.iter().map(|label| format!("context: {}", RawName::new(label))));
    lines.extend(grants.iter().map(|grant| format!("grant {}", policy_file::describe(grant))));
    lines
}
