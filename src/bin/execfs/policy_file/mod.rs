//! Writes a policy: as TOML that parses back to the same, and as a sentence for each grant.

#[cfg(test)]
mod fuzz;

use std::fmt::{Display, Write};
use std::path::Path;

use crate::config::{Config, VERSION};
use crate::model::RawName;
use crate::model::acl::Principal;
use crate::policy::{Access, Grant};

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
