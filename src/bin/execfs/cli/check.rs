//! `execfs check`.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::output::{self, Style, paint};
use crate::config::{CheckReport, Coverage};
use crate::locate;
use crate::model::{Gid, RawName, Result, Uid};
use crate::policy::{Access, Grant};

/// Of the grants that cover one file. `--json` has them all.
const MAX_NAMES: usize = 10;

/// Validate a configuration file, and say what it grants
///
/// With a directory, also list the files that it covers there, and those that it exposes by making
/// a directory searchable. Nothing is applied.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  execfs check /etc/execfs/plugins.toml
  execfs suggest | execfs check - /var/lib/kubelet/volumeplugins

Exit status: 0 if the file is valid, with or without warnings, and 2 if it is not.")]
pub struct Args {
    /// The TOML file; - is standard input
    file: PathBuf,

    /// The plugin directory to try it on
    dir: Option<PathBuf>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut report = CheckReport::new(&args.file)?;
    if let Some(dir) = &args.dir {
        let source = locate::open_source(dir, &mut report.warnings)?;
        report.add_coverage(source.as_fd());
    }
    if args.json {
        output::json(&report)?;
    } else {
        output::print(|out| write(out, &report, &args.file))?;
        report.warnings.iter().for_each(output::warn);
    }
    Ok(ExitCode::SUCCESS)
}

fn write(out: &mut dyn Write, report: &CheckReport, file: &Path) -> io::Result<()> {
    let verdict = match report.grants.len() {
        0 => "has no grant, so callers get only what the disk allows.".into(),
        1 => "has 1 grant.".into(),
        count => format!("has {count} grants."),
    };
    let name = if file.as_os_str() == "-" { RawName::new("The input") } else { RawName::new(file) };
    writeln!(out, "{name} is valid, and {verdict}")?;
    for Grant { name, users, groups, paths, access, workloads } in &report.grants {
        let what = match access {
            Access::Execute => "read and execute the programs at",
            Access::Read => "read the files at",
        };
        let only =
            if workloads.is_narrowed() { format!(", in the {workloads},") } else { String::new() };
        writeln!(
            out,
            "\n{}: {}{only} may {what}",
            paint(Style::Heading, name),
            who(users, groups)
        )?;
        paths.iter().try_for_each(|glob| writeln!(out, "  {}", RawName::new(glob.to_string())))?;
    }
    if !report.grants.is_empty() {
        writeln!(out, "\nA grant also gives list and search on each directory on the way.")?;
    }
    report.coverage.iter().try_for_each(|coverage| write_coverage(out, coverage))
}

fn write_coverage(out: &mut dyn Write, coverage: &Coverage) -> io::Result<()> {
    let covered = coverage.covered.iter().map(|file| {
        let mut names = file.grants.iter();
        let shown = Vec::from_iter(names.by_ref().take(MAX_NAMES)).join(", ");
        let more = match names.count() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        format!("{} (mode {}), by {shown}{more}", file.path, file.mode)
    });
    section(out, "Files covered", covered.collect())?;
    let not_covered = coverage.not_covered.iter().map(|it| format!("{}: {}", it.path, it.reason));
    if not_covered.len() > 0 {
        section(out, "Named, but not covered", not_covered.collect())?;
    }
    let exposed = coverage.exposed.iter().map(|it| {
        let slash = if it.directory { "/" } else { "" };
        let who = who(&it.users, &it.groups);
        format!("{}{slash} (mode {}): {} for {who}", it.path, it.mode, it.access)
    });
    section(out, "Newly exposed by a searchable directory", exposed.collect())
}

fn section(out: &mut dyn Write, heading: &str, lines: Vec<String>) -> io::Result<()> {
    let none = if lines.is_empty() { " none" } else { "" };
    writeln!(out, "\n{}:{none}", paint(Style::Heading, heading))?;
    lines.iter().try_for_each(|line| writeln!(out, "  {line}"))
}

fn who(users: &[Uid], groups: &[Gid]) -> String {
    let users = users.iter().map(|uid| format!("uid {uid}"));
    let mut all: Vec<_> =
        users.chain(groups.iter().map(|gid| format!("members of gid {gid}"))).collect();
    match all.pop() {
        Some(last) if !all.is_empty() => format!("{} and {last}", all.join(", ")),
        last => last.unwrap_or_default(),
    }
}
