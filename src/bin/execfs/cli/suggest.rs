//! `execfs suggest`.

use std::io::{self, Write};
use std::process::ExitCode;

use super::log::selection::Selection;
use super::log::words;
use super::output;
use crate::log::record::printable;
use crate::log_reader::LogReader;
use crate::model::Result;
use crate::policy_file;
use crate::suggest::{Evidence, GrantPlan, Simulator};

/// The failures that get no grant are listed up to this many.
const MAX_DECLINED: usize = 20;

/// Print the smallest grants that would have allowed the refusals in the log
///
/// Nothing is applied. Any local user can put a refusal in the log, so read who asked before you
/// add a grant to the policy.
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  execfs suggest --user 65534 --since -1h >> /etc/execfs/plugins.toml
  execfs check /etc/execfs/plugins.toml /var/lib/kubelet/volumeplugins
  execfs reload")]
pub struct Args {
    #[command(flatten)]
    selection: Selection,

    /// Print one JSON object instead of TOML
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let filter = args.selection.filter()?;
    let log = args.selection.log()?;
    let mut reader = LogReader::open(&log, false, output::warn)?;
    let summary = reader.summarise(&filter);
    reader.check_complete()?;
    if summary.omitted > 0 {
        output::warn("the log names too many paths, so the rarest are left out; try --user");
    }

    let warn = |error| output::warn(format!("{error}, so only the log is consulted"));
    let simulator = args
        .selection
        .named_dir()
        .mount_with_log(&log)
        .and_then(|mount| Simulator::connect(&mount).map_err(warn).ok());
    let plan = GrantPlan::new(&summary.drivers, simulator.as_ref());
    output::print(|out| match args.json {
        true => words::json_line(out, &serde_json::to_string(&plan)?),
        false => write(out, &plan),
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Only comments and `[[grant]]` tables, so that it can be appended to a file.
fn write(out: &mut dyn Write, plan: &GrantPlan) -> io::Result<()> {
    // The file may not end in a newline.
    writeln!(out)?;
    if plan.grants.is_empty() {
        writeln!(out, "# No grant to suggest: the log has no refusal that one would cure.")?;
    } else {
        writeln!(
            out,
            "# Any local user can put a refusal in the log. Keep only the callers you trust."
        )?;
        if !plan.simulated {
            writeln!(
                out,
                "# From the log alone: no running mount was there to try these grants on."
            )?;
        }
    }
    for proposal in &plan.grants {
        writeln!(out)?;
        proposal.evidence.iter().try_for_each(|evidence| write_evidence(out, "# ", evidence))?;
        write!(out, "{}", policy_file::grant_to_toml(&proposal.grant))?;
    }
    for evidence in plan.declined.iter().take(MAX_DECLINED) {
        write_evidence(out, "\n# No grant for ", evidence)?;
    }
    match plan.declined.len().saturating_sub(MAX_DECLINED) {
        0 => Ok(()),
        more => writeln!(out, "\n# No grant for {more} more failures, which --json lists."),
    }
}

fn write_evidence(out: &mut dyn Write, prefix: &str, evidence: &Evidence) -> io::Result<()> {
    let Evidence { uid, path, cause, repeats, exe, container, pod, note } = evidence;
    let exe = exe.map(|exe| format!(" running {exe}")).unwrap_or_default();
    let container = container.map(|id| format!(" in container {id:.12}"));
    let container = pod.map(|pod| format!(" in pod {pod}")).or(container).unwrap_or_default();
    let times = words::occurrences(*repeats);
    writeln!(out, "{prefix}{path}, tried by uid {uid}{exe}{container}: {cause} {times}")?;
    note.iter().try_for_each(|note| writeln!(out, "#   {}", printable(note)))
}
