//! Parses the configuration file. Each error has a line number and a next step.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::accounts::Accounts;
use super::settings::{Settings, VERSION, distinct};
use super::validate::{self, PolicyLimits, quoted};
use crate::model::{Error, RawName, Result};
use crate::plugin::Kind;
use crate::policy::{Access, Grant, NamePattern};

const KEYS: &[&str] = &[
    "version",
    "name",
    "kind",
    "source",
    "mountpoint",
    "log",
    "allow",
    "passthrough",
    "caller_memory",
    "read_only",
    "context",
    "grant",
];
const GRANT_KEYS: &[&str] = &["name", "users", "groups", "paths", "access", "pods", "units"];

type Value<'a> = Spanned<DeValue<'a>>;

/// `file` is only for the messages.
pub fn parse(file: &Path, bytes: &[u8], accounts: &mut dyn Accounts) -> Result<Settings> {
    let source = ConfigText { file, bytes };
    let text = str::from_utf8(bytes).map_err(|error| {
        let problem = Error::usage("this is not UTF-8 text").next("save the file as UTF-8");
        source.at(error.valid_up_to(), problem)
    })?;
    let table = DeTable::parse(text).map_err(|error| {
        let message = error.message().replace(RawName::is_terminal_unsafe, " ");
        let offset = error.span().map_or(0, |span| span.start);
        let line = text.split('\n').nth(source.line(offset) - 1).unwrap_or_default();
        let problem = Error::usage(format!("this is not valid TOML: {message}"));
        source.at(offset, problem.next(syntax_advice(line)))
    })?;
    source.settings(table.get_ref(), accounts)
}

struct ConfigText<'a> {
    file: &'a Path,
    bytes: &'a [u8],
}

impl ConfigText<'_> {
    fn settings(&self, table: &DeTable, accounts: &mut dyn Accounts) -> Result<Settings> {
        // First, since a newer file's keys would be blamed otherwise.
        if let Some(value) = table.get("version") {
            self.word(value, version)?;
        }
        let mut settings = Settings::default();
        for (key, value) in table {
            let path = || self.string(value, |path| validate::path(&PathBuf::from(path))).map(Some);
            // A key may also be spelt as its flag is.
            let spelling = key.get_ref().replace('-', "_");
            match spelling.as_str() {
                "version" => {}
                "name" => settings.name = Some(self.word(value, validate::name)?),
                "kind" => settings.kind = Some(self.string(value, kind)?),
                "source" => settings.source = path()?,
                "mountpoint" => settings.mountpoint = path()?,
                "log" => settings.log = path()?,
                "context" => settings.context = Some(self.string(value, validate::context)?),
                "allow" => {
                    settings.allow = self.words(value, |user| validate::user(user, accounts))?
                }
                "passthrough" | "no_passthrough" => {
                    self.switch(&spelling, value, &mut settings.passthrough)?;
                }
                "caller_memory" | "no_caller_memory" => {
                    self.switch(&spelling, value, &mut settings.caller_memory)?;
                }
                "read_only" => self.switch(&spelling, value, &mut settings.read_only)?,
                "grant" => settings.grants = self.grants(value, accounts)?,
                _ => return Err(self.at(key.span().start, unknown_key(key.get_ref(), KEYS))),
            }
        }
        if let Some(allow) = table.get("allow") {
            settings.grants().map_err(|error| self.at(allow.span().start, error))?;
        }
        Ok(settings)
    }

    fn grants(&self, value: &Value, accounts: &mut dyn Accounts) -> Result<Vec<Grant>> {
        let mut grants = Vec::new();
        let mut starts = HashMap::new();
        let mut limits = PolicyLimits::default();
        for item in items(value) {
            let table =
                item.get_ref().as_table().ok_or_else(|| self.expected("[[grant]]", item))?;
            let grant = self.grant(table, grants.len() + 1, accounts)?;
            let here = |error| self.at(item.span().start, error);
            is_complete(&grant).and_then(|()| limits.add(&grant)).map_err(here)?;
            let start = table.get("name").unwrap_or(item).span().start;
            if let Some(first) = starts.insert(grant.name.clone(), start) {
                let name = quoted(&grant.name);
                let line = self.line(first);
                let problem = format!("duplicate grant name {name}, first used on line {line}");
                return Err(self.at(start, Error::usage(problem).next("rename one of the two")));
            }
            grants.push(grant);
        }
        Ok(grants)
    }

    fn grant(&self, table: &DeTable, number: usize, accounts: &mut dyn Accounts) -> Result<Grant> {
        let mut grant = Grant::execute(format!("grant-{number}"), Vec::new(), Vec::new());
        for (key, value) in table {
            match key.get_ref().as_ref() {
                "name" => grant.name = self.word(value, validate::grant_name)?,
                "users" => {
                    grant.users =
                        distinct(self.words(value, |user| validate::user(user, accounts))?);
                }
                "groups" => {
                    grant.groups =
                        distinct(self.words(value, |word| validate::group(word, accounts))?);
                }
                "paths" => {
                    let globs = items(value).iter().map(|item| self.string(item, validate::glob));
                    grant.paths = globs.collect::<Result<_>>()?;
                }
                "pods" => grant.workloads.pods = self.name_patterns(value, validate::pod)?,
                "units" => grant.workloads.units = self.name_patterns(value, validate::unit)?,
                "access" => grant.access = self.string(value, access)?,
                other => return Err(self.at(key.span().start, unknown_key(other, GRANT_KEYS))),
            }
        }
        Ok(grant)
    }

    fn name_patterns(
        &self,
        value: &Value,
        read: fn(&str) -> Result<NamePattern>,
    ) -> Result<Vec<NamePattern>> {
        if items(value).is_empty() {
            let error = Error::usage("an empty list would give the grant to every pod and unit");
            return Err(self.at(value.span().start, error.next("name one, or remove the key")));
        }
        items(value).iter().map(|item| self.string(item, read)).collect()
    }

    fn switch(&self, key: &str, value: &Value, setting: &mut Option<bool>) -> Result<()> {
        let said =
            value.get_ref().as_bool().ok_or_else(|| self.expected("true or false", value))?;
        if setting.replace(said != key.starts_with("no_")).is_some() {
            let problem = format!("`{}` is set twice", key.trim_start_matches("no_"));
            return Err(
                self.at(value.span().start, Error::usage(problem).next("keep one spelling"))
            );
        }
        Ok(())
    }

    fn string<T>(&self, value: &Value, read: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        let text = value.get_ref().as_str().ok_or_else(|| self.expected("a quoted string", value));
        read(text?).map_err(|error| self.at(value.span().start, error))
    }

    /// A string, or a whole number as its decimal digits.
    fn word<T>(&self, value: &Value, read: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        let word = match value.get_ref() {
            DeValue::String(text) => text.to_string(),
            DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
                .map_or_else(|_| number.as_str().to_owned(), |number| number.to_string()),
            _ => return Err(self.expected("a whole number or a quoted string", value)),
        };
        read(&word).map_err(|error| self.at(value.span().start, error))
    }

    fn words<T>(&self, value: &Value, mut read: impl FnMut(&str) -> Result<T>) -> Result<Vec<T>> {
        items(value).iter().map(|item| self.word(item, &mut read)).collect()
    }

    fn expected(&self, wanted: &str, value: &Value) -> Error {
        let problem =
            format!("a value of type {} does not belong here", value.get_ref().type_str());
        self.at(value.span().start, Error::usage(problem).next(format!("write {wanted}")))
    }

    fn line(&self, offset: usize) -> usize {
        1 + self.bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count()
    }

    fn at(&self, offset: usize, error: Error) -> Error {
        let message = format!("{}:{}: {error}", RawName::new(self.file), self.line(offset));
        Error { message, ..error }
    }
}

/// Text that was pasted from a page often has characters that only look right.
fn syntax_advice(line: &str) -> String {
    let is_lookalike = |c: char| !c.is_ascii() && (c.is_whitespace() || "“”‘’\u{200b}".contains(c));
    match line.chars().find(|&c| is_lookalike(c)) {
        Some(c) => format!("replace U+{:04X} with a plain space or quote", u32::from(c)),
        None if line.trim_end().contains('\r') => "end each line with LF or CRLF, not CR".into(),
        None => {
            "write `key = \"value\"` or `key = [\"a\", \"b\"]`, and `[[grant]]` above each grant"
                .into()
        }
    }
}

/// A list's items. One value stands for a list of one.
fn items<'a>(value: &'a Value<'a>) -> &'a [Value<'a>] {
    value.get_ref().as_array().map_or(std::slice::from_ref(value), |array| array)
}

fn version(word: &str) -> Result<()> {
    match word.parse() {
        Ok(VERSION) => Ok(()),
        Ok(newer) if newer > VERSION => Err(Error::usage(format!(
            "version {newer} is newer than this execfs, which reads version {VERSION}"
        ))
        .next("upgrade execfs")),
        _ => Err(Error::usage(format!("there is no version {}", quoted(word)))
            .next(format!("write `version = {VERSION}`"))),
    }
}

fn kind(word: &str) -> Result<Kind> {
    Kind::all().find(|kind| kind.to_string() == word).ok_or_else(|| {
        let kinds = Vec::from_iter(Kind::all().map(|kind| format!("\"{kind}\""))).join(", ");
        Error::usage(format!("unknown kind {}", quoted(word))).next(format!("write one of {kinds}"))
    })
}

fn access(word: &str) -> Result<Access> {
    match word.trim().to_ascii_lowercase().as_str() {
        "execute" => Ok(Access::Execute),
        "read" => Ok(Access::Read),
        _ => Err(Error::usage(format!("unknown access {}", quoted(word)))
            .next("write \"execute\" or \"read\"; nothing gives write")),
    }
}

fn is_complete(grant: &Grant) -> Result<()> {
    let (lack, step) = if grant.principals().next().is_none() {
        ("names no one", "give it `users = [65534]`, or `groups`")
    } else if grant.paths.is_empty() {
        (
            "has no paths",
            "give it `paths = [\"*/*\"]` for every FlexVolume driver, or name a plugin",
        )
    } else {
        return Ok(());
    };
    Err(Error::usage(format!("the grant {} {lack}", quoted(&grant.name))).next(step))
}

fn unknown_key(key: &str, known: &[&str]) -> Error {
    let lower: String = key.chars().take(64).collect::<String>().to_lowercase();
    let distances = known.iter().map(|&known| (strsim::osa_distance(&lower, known), known));
    let step = match distances.min() {
        _ if known != KEYS && KEYS.contains(&key) => "move it above the first [[grant]]".into(),
        _ if known == KEYS && GRANT_KEYS.contains(&key) => "put it under a [[grant]] line".into(),
        Some((..=2, nearest)) => format!("did you mean `{nearest}`?"),
        _ => format!("the keys here are {}", known.join(", ")),
    };
    Error::usage(format!("unknown key {}", quoted(key))).next(step)
}
