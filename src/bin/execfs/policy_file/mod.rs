//! What only the commands do with a policy file: read one that may not be root's, and write one.

#[cfg(test)]
mod fuzz;
mod pod_pattern;

pub use pod_pattern::like_pod;

use std::fmt::{Display, Write};
use std::io;
use std::path::Path;

use crate::config::accounts::HostAccounts;
use crate::config::{self, Config, Flags, Loaded, Settings, VERSION};
use crate::model::acl::Principal;
use crate::model::{Error, RawName, Result};
use crate::policy::{Access, Grant};

/// A file, read for what it says and not to be acted on.
pub struct Parsed {
    pub settings: Settings,
    pub warnings: Vec<String>,
    /// Why the daemon would refuse it: somebody other than root could change it.
    pub insecure: Option<Error>,
}

/// `-` is standard input.
pub fn parse_only(path: &Path) -> Result<Parsed> {
    let (bytes, root_only) = if path.as_os_str() == "-" {
        (config::contents(io::stdin(), "standard input")?, Ok(()))
    } else {
        config::read(path)?
    };
    let mut host = HostAccounts::default();
    let settings = config::parse(path, &bytes, &mut host)?;
    Ok(Parsed { settings, warnings: host.warnings(), insecure: root_only.err() })
}

/// As [`config::load`], whoever can write the file. It is only to be copied into an image.
pub fn load_untrusted(flags: &Flags) -> Result<Loaded> {
    let Some(file) = &flags.config else { return config::load(flags) };
    let Parsed { settings, warnings, .. } = parse_only(file)?;
    Ok(Loaded { config: settings.complete(flags, &mut HostAccounts::default())?, warnings })
}

/// TOML that parses back to the same.
pub fn to_toml(config: &Config) -> String {
    let path = |path: &Path| string(&path.to_string_lossy());
    let mut lines = vec![
        "# After an edit: `execfs check` on this file, then `execfs reload`.".to_owned(),
        format!("version = {VERSION}"),
        format!("name = {}", string(&config.name)),
        format!("kind = \"{}\"", config.kind),
        format!("source = {}", path(&config.source)),
    ];
    if config.mountpoint != config.source {
        lines.push(format!("mountpoint = {}", path(&config.mountpoint)));
    }
    lines.push(format!("log = {}", path(&config.log)));
    lines.extend((!config.passthrough).then(|| "passthrough = false".into()));
    lines.extend((!config.caller_memory).then(|| "caller_memory = false".into()));
    lines.extend(config.read_only.then(|| "read_only = true".into()));
    lines.extend(config.context.iter().map(|label| format!("context = {}", string(label))));
    lines.push(String::new());
    lines.extend(config.grants.iter().map(grant_to_toml));
    lines.join("\n")
}

/// One `[[grant]]` table.
pub fn grant_to_toml(grant: &Grant) -> String {
    format!(
        "[[grant]]\nname = {}\n{}{}{}{}{}access = \"{}\"\n",
        string(&grant.name),
        list("users", &grant.users),
        list("groups", &grant.groups),
        list("pods", grant.workloads.pods.iter().map(|glob| string(&glob.to_string()))),
        list("units", grant.workloads.units.iter().map(|glob| string(&glob.to_string()))),
        list("paths", grant.paths.iter().map(|glob| string(&glob.to_string()))),
        verb(grant.access),
    )
}

/// `default: uid 65534 may execute */*, only in the pod kube-system/manager`.
pub fn describe(grant: &Grant) -> String {
    let who = |principal| match principal {
        Principal::User(uid) => format!("uid {uid}"),
        Principal::Group(gid) => format!("gid {gid}"),
    };
    let who: Vec<_> = grant.principals().map(who).collect();
    let paths: Vec<_> = grant.paths.iter().map(ToString::to_string).collect();
    let (name, paths) = (RawName::new(&grant.name), RawName::new(paths.join(", ")));
    let only = match grant.workloads.is_narrowed() {
        true => format!(", only in the {}", grant.workloads),
        false => String::new(),
    };
    format!("{name}: {} may {} {paths}{only}", who.join(", "), verb(grant.access))
}

fn verb(access: Access) -> &'static str {
    match access {
        Access::Execute => "execute",
        Access::Read => "read",
    }
}

/// A line for `key`, unless it has no items.
fn list(key: &str, items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { String::new() } else { format!("{key} = [{}]\n", items.join(", ")) }
}

/// On one line and safe for a terminal, which the toml crate's own choice of quotes is not.
fn string(text: &str) -> String {
    let mut out = String::from('"');
    for c in text.chars() {
        match c {
            '"' | '\\' => out.extend(['\\', c]),
            c if RawName::is_terminal_unsafe(c) => _ = write!(out, "\\u{:04X}", u32::from(c)),
            c => out.push(c),
        }
    }
    out + "\""
}
