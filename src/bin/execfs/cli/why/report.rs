//! The walk and its verdict, for a terminal.

use std::io::{self, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::cli::output::{Style, paint};
use crate::exec::error::FileRole;
use crate::exec::predict::{Prediction, StepResult, WalkStep};
use crate::model::acl::Principal;
use crate::model::{Cause, Credentials, Diagnosis, FileKind, Outcome, Perms, Pid, RawName};
use crate::policy::verdict::Rule;

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub diagnosis: Diagnosis,
    rows: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
enum Row {
    Heading(String),
    Entry { is_fine: bool, inode: String, path: String, remark: String },
}

impl From<Diagnosis> for Report {
    fn from(diagnosis: Diagnosis) -> Self {
        Self { diagnosis, rows: Vec::new() }
    }
}

impl From<Prediction> for Report {
    fn from(trace: Prediction) -> Self {
        Self { diagnosis: trace.diagnosis, rows: trace.steps.into_iter().map(Row::from).collect() }
    }
}

impl From<WalkStep> for Row {
    fn from(step: WalkStep) -> Self {
        let is_cwd = step.path.as_os_str().is_empty();
        let path = RawName::new(if is_cwd { Path::new(".") } else { &step.path }).to_string();
        let (is_fine, inode, remark) = match step.result {
            StepResult::Needed(FileRole::Loader(name)) => {
                return Self::Heading(format!("Loader {name}"));
            }
            StepResult::Needed(_) => return Self::Heading(format!("Interpreter {path}")),
            StepResult::Found(name) => (true, String::new(), format!("found for {name}")),
            StepResult::ServerDecides => (true, String::new(), "its FUSE server decides".into()),
            StepResult::Denied => (false, String::new(), "refused by a security module".into()),
            StepResult::Missing => (false, String::new(), "does not exist".into()),
            StepResult::Symlink(target) => (true, "symlink".into(), format!("leads to {target}")),
            StepResult::WritersUnknown => (true, String::new(), "not checked for writers".into()),
            StepResult::Checked { disk, want, verdict, grant } => {
                let verb = match disk.kind {
                    FileKind::Directory => "search",
                    _ if want == Perms::READ => "read",
                    _ => "execute",
                };
                let answer = if verdict.allowed { "allowed" } else { "refused" };
                let by = grant.map_or_else(
                    || rule(verdict.rule),
                    |grant| format!("the grant \"{}\"", RawName::new(grant)),
                );
                let acl = if disk.acl.is_some() { '+' } else { ' ' };
                let inode = format!("{}{acl} {}:{}", disk.mode, disk.owner, disk.group);
                (verdict.allowed, inode, format!("{verb} {answer} by {by}"))
            }
        };
        Self::Entry { is_fine, inode, path, remark }
    }
}

fn rule(rule: Rule) -> String {
    match rule {
        Rule::Owner => "the owner's bits".into(),
        Rule::Group => "the group's bits".into(),
        Rule::Other => "the bits for others".into(),
        Rule::Named(Principal::User(uid)) => format!("the ACL entry for uid {uid}"),
        Rule::Named(Principal::Group(gid)) => format!("the ACL entry for gid {gid}"),
        Rule::Capability => "a capability".into(),
    }
}

impl Report {
    pub fn write(
        &self,
        out: &mut dyn Write,
        who: &Credentials,
        pid: Option<Pid>,
    ) -> io::Result<()> {
        let mut caller = format!("As uid {}, gid {}", who.uid, who.gid);
        let groups = who.groups.iter().filter(|&&gid| gid != who.gid);
        let groups: Vec<_> = groups.map(ToString::to_string).collect();
        if !groups.is_empty() {
            caller += &format!(", groups {}", groups.join(" "));
        }
        if let Some(pid) = pid {
            caller += &format!(", in the root of process {pid}");
        }
        writeln!(out, "{}", paint(Style::Heading, caller))?;
        self.write_rows(out)?;
        writeln!(out)?;
        self.write_verdict(out)
    }

    fn write_rows(&self, out: &mut dyn Write) -> io::Result<()> {
        let (inodes, paths) = self.rows.iter().fold((0, 0), |(inodes, paths), row| match row {
            Row::Entry { inode, path, .. } => {
                (inode.len().max(inodes), path.chars().count().max(paths))
            }
            Row::Heading(_) => (inodes, paths),
        });
        self.rows.iter().try_for_each(|row| match row {
            Row::Heading(heading) => writeln!(out, "{}", paint(Style::Heading, heading)),
            Row::Entry { is_fine, inode, path, remark } => {
                let remark = if *is_fine { remark.clone() } else { paint(Style::Bad, remark) };
                // One very long path should not push every remark off the screen.
                writeln!(out, "  {inode:inodes$}  {path:0$}  {remark}", paths.min(60))
            }
        })
    }

    fn write_verdict(&self, out: &mut dyn Write) -> io::Result<()> {
        let Diagnosis { outcome, errno, cause, grant, detail, remedy, .. } = &self.diagnosis;
        let (style, verdict) = match (outcome, errno, grant) {
            (_, Some(errno), _) => (Style::Bad, format!("It would fail with {errno}: {cause}")),
            (Outcome::Unknown, ..) => (Style::Warning, "The result is unknown".into()),
            _ if *cause != Cause::Ok => (Style::Bad, format!("It would start, then fail: {cause}")),
            (.., Some(grant)) => (
                Style::Good,
                format!("It would run, thanks to the grant \"{}\"", RawName::new(grant)),
            ),
            _ => (Style::Good, "It would run".into()),
        };
        writeln!(out, "{}", paint(style, verdict))?;
        detail.iter().try_for_each(|detail| writeln!(out, "  {detail}"))?;
        remedy.iter().try_for_each(|remedy| writeln!(out, "  next: {remedy}"))
    }
}
