//! `execfs status`.

mod prometheus;
mod text;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde_json::{Value, json};

use super::output;
use crate::host::consumer::{Consumer, discover};
use crate::host::features::{FEATURES, Feature};
use crate::host::locate::NamedDir;
use crate::host::mount_status::{HostMounts, MountStatus};
use crate::host::mount_users::BindState;
use crate::host::stale_source::StaleSource;
use crate::model::{Error, RawName, Result};
use crate::plugin::Kind;
use crate::sys::mount::health::Health;

/// Show the health and the counters of each mount
///
/// It sends a real request through the mount, and gives up on it after three seconds, so it serves
/// as a health check. Only root sees the counters and the consumers.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  execfs status
  execfs status /var/lib/kubelet/volumeplugins --json
  execfs status --prometheus

Exit status: 0 every mount is serving, 1 one is dead, stalled, unmounted or stale, or there is none.")]
pub struct Args {
    /// The source or the mount point [default: every mount]
    dir: Option<PathBuf>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// Print metrics, for node_exporter's textfile collector
    #[arg(long, conflicts_with = "json", hide_short_help = true)]
    prometheus: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let reports = gather(args.dir.as_deref())?;
    let is_up = is_up(&reports);
    if args.prometheus {
        output::print(|out| prometheus::write(out, is_up, &reports))?;
    } else if args.json {
        output::json(&json!({ "mounts": reports.iter().map(to_json).collect::<Vec<_>>() }))?;
    } else {
        output::print(|out| text::write(out, &reports))?;
    }
    if reports.is_empty() {
        return Err(NamedDir::new(args.dir.as_deref()).no_mount());
    }
    Ok(output::exit_status(is_up))
}

/// What `status --prometheus` prints.
pub fn metrics() -> Result<String> {
    let reports = gather(None)?;
    output::collect(|out| prometheus::write(out, is_up(&reports), &reports))
}

/// One mount, with the consumers that hold it.
struct MountReport {
    mount: MountStatus,
    consumers: Vec<(Consumer, BindState)>,
    stale_source: Option<StaleSource>,
}

fn gather(dir: Option<&Path>) -> Result<Vec<MountReport>> {
    let host = HostMounts::gather(dir)?;
    let kinds = Kind::all().filter(|&kind| host.mounts.iter().any(|mount| mount.kind == kind));
    let found = kinds.flat_map(|kind| discover::all(kind, &host).consumers);
    let mut consumers: Vec<_> = found.map(|process| process.consumer).collect();
    // k3s is the kubelet and the controller manager.
    consumers.dedup_by(|a, b| a.label == b.label && a.directory == b.directory);
    let report = |mount| {
        let holders = consumers
            .iter()
            .filter_map(|consumer| Some((consumer.clone(), consumer.hold(&mount)?)));
        let stale_source = StaleSource::find(&mount, &host.table).unwrap_or_else(|why| {
            let source = RawName::new(&mount.source);
            output::warn(format_args!("cannot tell whether {source} has been replaced: {why}"));
            None
        });
        MountReport { consumers: holders.collect(), stale_source, mount }
    };
    Ok(host.mounts.into_iter().map(report).collect())
}

/// Whether there is a mount, and every mount is serving its source.
fn is_up(reports: &[MountReport]) -> bool {
    !reports.is_empty()
        && reports
            .iter()
            .all(|report| report.mount.health == Health::Serving && report.stale_source.is_none())
}

impl MountReport {
    fn missing_features(&self) -> impl Iterator<Item = &'static Feature> {
        let status = self.mount.status();
        FEATURES
            .iter()
            .filter(move |feature| status.is_some_and(|status| !(feature.is_in)(&status.features)))
    }
}

fn to_json(report: &MountReport) -> Value {
    let MountStatus { source, mountpoint, record, unit, health, daemon, .. } = &report.mount;
    let consumer = |(Consumer { label, watch, .. }, hold): &(Consumer, BindState)| {
        json!({
            "name": label.name,
            "pid": label.pid,
            "uid": label.uid,
            "pod": label.workload.pod,
            "container_name": label.workload.container_name,
            "unit": label.workload.unit,
            "hold": hold,
            "stale_watch": watch.is_stale(),
        })
    };
    let missing = |feature: &Feature| json!({ "feature": feature.name, "cost": feature.cost });
    let reply = report.mount.status().map(|status| {
        json!({
            "version": status.version,
            "pid": status.pid,
            "binary_replaced": report.mount.has_replaced_binary(),
            "mounted": status.mounted,
            "started": status.started,
            "takeovers": status.takeovers,
            "grants": status.config.grants,
            "config_error": status.config_error,
            "no_takeover": status.no_takeover,
            "features": status.features,
            "missing_features": report.missing_features().map(missing).collect::<Vec<_>>(),
            "counters": status.counters,
            "running": status.running,
        })
    });
    json!({
        "mountpoint": RawName::new(mountpoint),
        "source": RawName::new(source),
        "kind": report.mount.kind,
        "health": health,
        "stale_source": report.stale_source.as_ref().map(ToString::to_string),
        "unit": unit,
        "config": report.mount.config_file().map(RawName::new),
        "log": record.as_ref().map(|record| RawName::new(&record.log)),
        "daemon": reply,
        "daemon_error": daemon.as_ref().and_then(|reply| reply.as_ref().err()).map(Error::to_string),
        "consumers": report.consumers.iter().map(consumer).collect::<Vec<_>>(),
    })
}
