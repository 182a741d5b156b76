//! Calls that have run for too long, and still do.

use std::collections::BTreeMap;

use crate::doctor::calls::HungCall;
use crate::doctor::finding::{Finding, Remedy};
use crate::doctor::snapshot::Snapshot;
use crate::host::consumer::ConsumerId;
use crate::host::mount_status::MountStatus;
use crate::model::{Cause, Uid};
use crate::plugin;

/// One finding for each plugin, verb and caller. The plugin may have been removed meanwhile.
pub fn check(snapshot: &Snapshot, mount: &MountStatus) -> Vec<Finding> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for hung in snapshot.serving.get(&mount.mountpoint).iter().flat_map(|facts| &facts.hung) {
        let HungCall { call, workload } = hung;
        alike
            .entry((&call.path, &call.verb, call.uid, workload.describe()))
            .or_default()
            .push(hung);
    }
    let consumers = snapshot.checked.iter().map(|checked| &checked.consumer);
    let labels = Vec::from_iter(
        consumers.filter(|consumer| consumer.hold(mount).is_some()).map(|consumer| &consumer.label),
    );
    let finding = |calls: Vec<&HungCall>| {
        let (oldest, others) = calls.split_first()?;
        let consumer = labels.iter().find(|label| label.may_be(oldest.call.uid, &oldest.workload));
        let finding = hung(snapshot, oldest, others.len(), consumer.copied());
        Some(finding.at(mount.source.join(oldest.call.path.as_path())))
    };
    alike.into_values().filter_map(finding).collect()
}

fn hung(
    snapshot: &Snapshot,
    HungCall { call, workload }: &HungCall,
    others: usize,
    consumer: Option<&ConsumerId>,
) -> Finding {
    let verb = call.verb.as_deref().unwrap_or_default();
    let place = workload.describe().map(|place| format!(" in {place}")).unwrap_or_default();
    let mut detail =
        format!("Its `{verb}`, called by uid {}{place}, has run for {} s.", call.uid, call.seconds);
    if others > 0 {
        detail += &format!(" Later calls like it that hang too: {others}.");
    }
    if consumer.is_some() && plugin::facts(snapshot.kind).retried_verb == Some(verb) {
        detail += " Until it ends, the consumer can use no other plugin either.";
    }
    let remedy = Remedy::new(
        "Find out what it waits for, correct that, and kill it and its children. `execfs trace` \
         shows what the next call prints.",
    );
    let show = |pid| format!("ps -o pid,stat,wchan:24,comm --pid {pid} --ppid {pid}");
    let finding = Finding::fault(Cause::Hung, detail, remedy.with_commands(call.pid.map(show)));
    // Any user can stop a process of their own. Root's may be a consumer that was not asked about.
    Finding { consumer: consumer.cloned(), ..finding }
        .warning_if(consumer.is_none() && call.uid != Uid::ROOT)
}
