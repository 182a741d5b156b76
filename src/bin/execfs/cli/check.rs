//! `execfs check`.

use std::collections::HashSet;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde::Serialize;

use super::output::{self, Style, paint};
use crate::coverage::{Coverage, open_source};
use crate::model::{Gid, RawName, Result, Uid};
use crate::policy::{Access, Grant};
use crate::policy_file::{Parsed, parse_only};
use crate::proc::Process;

/// Of the grants that cover one file. `--json` has them all.
const MAX_NAMES: usize = 10;

/// Validate a configuration file, and say what it grants
///
/// With a directory, also list the files that it covers there, and those that stay closed
/// because only a grant leads to their directory. Nothing is applied.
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

#[derive(Serialize)]
struct CheckReport {
    grants: Vec<Grant>,
    #[serde(flatten)]
    coverage: Option<Coverage>,
    warnings: Vec<String>,
}

impl CheckReport {
    /// Fails if the file is not valid. `-` is standard input.
    fn new(file: &Path) -> Result<Self> {
        let Parsed { settings, mut warnings, insecure } = parse_only(file)?;
        warnings.extend(insecure.map(|error| {
            let step = error.next_step.as_deref().unwrap_or_default();
            format!("{error}, so `mount` and `reload` will refuse it; {step}")
        }));
        let grants = settings.grants()?;
        warnings.extend(unmatched_workloads(&grants));
        Ok(Self { grants, coverage: None, warnings })
    }
}

/// A warning for each pod or unit pattern that matches no running process.
fn unmatched_workloads(grants: &[Grant]) -> Vec<String> {
    if !grants.iter().any(|grant| grant.workloads.is_narrowed()) {
        return Vec::new();
    }
    let running: HashSet<_> = Process::all().map(|process| process.workload()).collect();
    // Only root may read the kubelet's log directories.
    let hint = if nix::unistd::geteuid().is_root() { "" } else { " that this user can see" };
    let mut warnings = Vec::new();
    for Grant { name, workloads, .. } in grants {
        let pods = workloads
            .pods
            .iter()
            .filter(|pod| !running.iter().any(|workload| pod.matches(workload.pod.as_ref())));
        let units = workloads
            .units
            .iter()
            .filter(|unit| !running.iter().any(|workload| unit.matches(workload.unit.as_ref())));
        let unmatched = pods.map(|pod| ("pod", pod)).chain(units.map(|unit| ("unit", unit)));
        warnings.extend(unmatched.map(|(what, pattern)| {
            format!("in the grant \"{name}\", \"{pattern}\" matches no running {what}{hint}")
        }));
    }
    warnings
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut report = CheckReport::new(&args.file)?;
    if let Some(dir) = &args.dir {
        let source = open_source(dir, &mut report.warnings)?;
        report.coverage =
            Some(Coverage::new(&report.grants, dir, source.as_fd(), &mut report.warnings));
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
    let not_covered =
        coverage.not_covered.iter().map(|file| format!("{}: {}", file.path, file.reason));
    if not_covered.len() > 0 {
        section(out, "Named, but not covered", not_covered.collect())?;
    }
    if coverage.closed.is_empty() {
        return Ok(());
    }
    let closed = coverage.closed.iter().map(|file| {
        let slash = if file.directory { "/" } else { "" };
        let who = who(&file.users, &file.groups);
        format!("{}{slash} (mode {}): no {} for {who}", file.path, file.mode, file.access)
    });
    section(out, "Behind a closed directory, so their own modes do not count", closed.collect())?;
    writeln!(
        out,
        "If a plugin reads one of these files, add a grant with access = \"read\" for it."
    )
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
