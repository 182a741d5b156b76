//! The host's users and groups.
//!
//! A statically linked glibc cannot load NSS modules, so this reads the files and then asks `getent`.

use std::collections::HashMap;
use std::fs;
use std::process::Command;
use std::time::Duration;

use crate::model::{Gid, Uid};
use crate::sys::child;

/// How long a directory service may take over one name.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Resolves the names of users and groups.
pub trait Accounts {
    fn user(&mut self, name: &str) -> Option<Uid>;
    fn group(&mut self, name: &str) -> Option<Gid>;
}

/// The fields of a line of `passwd` or `group`.
pub struct AccountLine(Vec<String>);

impl AccountLine {
    fn new(line: &str) -> Self {
        Self(line.split(':').map(str::to_owned).collect())
    }

    pub fn field(&self, index: usize) -> &str {
        self.0.get(index).map_or("", String::as_str)
    }

    pub fn name(&self) -> &str {
        self.field(0)
    }

    pub fn id(&self) -> Option<u32> {
        self.field(2).parse().ok()
    }
}

/// By name or number. A number needs no account.
pub fn user_id(user: &str) -> Option<Uid> {
    id("passwd", user).map(Uid)
}

/// By name or number. A number needs no account.
pub fn group_id(group: &str) -> Option<Gid> {
    id("group", group).map(Gid)
}

fn id(database: &str, key: &str) -> Option<u32> {
    key.parse().ok().or_else(|| find(database, key)?.id()).filter(|&id| id != u32::MAX)
}

/// The entry of `passwd` or `group` with this name or number.
pub fn find(database: &str, key: &str) -> Option<AccountLine> {
    let number = key.parse::<u32>().ok();
    let is_wanted =
        |entry: &AccountLine| number.map_or(entry.name() == key, |id| entry.id() == Some(id));
    local(database).into_iter().find(is_wanted).or_else(|| {
        // getent would read "-1" or "4294967296" as some other id.
        let is_safe = number.is_some() || key.trim().parse::<i128>().is_err();
        let answer = if is_safe { getent(database, key) } else { None };
        answer?.lines().next().map(AccountLine::new)
    })
}

/// The entries of `/etc/passwd` or `/etc/group`.
pub fn local(database: &str) -> Vec<AccountLine> {
    let bytes = fs::read(format!("/etc/{database}")).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    text.lines().filter(|line| !line.starts_with(['#', '+', '-'])).map(AccountLine::new).collect()
}

pub fn getent(database: &str, key: &str) -> Option<String> {
    if key.is_empty() || key.starts_with('-') {
        return None;
    }
    let answer = child::stdout_with_timeout(Command::new("getent").args([database, key]), TIMEOUT)?;
    String::from_utf8(answer).ok()
}

/// Looks each name up once, however many grants repeat it.
#[derive(Default)]
pub struct HostAccounts {
    users: HashMap<String, Option<Uid>>,
    groups: HashMap<String, Option<Gid>>,
}

impl HostAccounts {
    /// About the names looked up so far.
    pub fn warnings(&self) -> Vec<String> {
        let user = |name| self.users.get(name).copied().flatten().map(|uid| uid.0);
        let group = |name| self.groups.get(name).copied().flatten().map(|gid| gid.0);
        let nobodies = [
            ("user nobody", user("nobody")),
            ("group nobody", group("nobody")),
            ("group nogroup", group("nogroup")),
        ];
        let warning = |(who, id): (&str, Option<u32>)| {
            let id = id.filter(|&id| id != Uid::NOBODY.0)?;
            Some(format!(
                "the {who} is {id} on this host, but 65534 in most containers: \
                 write 65534 if the grant is for the controller manager"
            ))
        };
        nobodies.into_iter().filter_map(warning).collect()
    }
}

impl Accounts for HostAccounts {
    fn user(&mut self, name: &str) -> Option<Uid> {
        *self.users.entry(name.to_owned()).or_insert_with(|| user_id(name))
    }

    fn group(&mut self, name: &str) -> Option<Gid> {
        *self.groups.entry(name.to_owned()).or_insert_with(|| group_id(name))
    }
}
