//! From the failures in a log to one grant for each user, pod and access, and the reasons for leaving the rest.

use std::collections::BTreeMap;

use serde::Serialize;

use super::simulate::Simulator;
use super::{Declined, NeededPaths, advice, exact_glob, grant_for};
use crate::config::PolicyLimits;
use crate::log::failure::LoggedCause;
use crate::log::fold::Repeats;
use crate::log_reader::driver::{DriverState, DriverSummary, FailureSummary};
use crate::model::{Capabilities, Cause, Credentials, Gid, RawName, Uid};
use crate::policy::{Access, Grant, NamePattern, Pattern, Workloads};
use crate::policy_file::like_pod;

/// Of paths and evidence: room for some two hundred drivers.
const MAX_BYTES_PER_USER: usize = 64 << 10;

#[derive(Serialize)]
pub struct GrantPlan<'a> {
    /// The grants were tried out on the real directory, beside the policy in force.
    #[serde(rename = "rehearsed")]
    pub simulated: bool,
    pub grants: Vec<Proposal<'a>>,
    pub declined: Vec<Evidence<'a>>,
}

#[derive(Serialize)]
pub struct Proposal<'a> {
    #[serde(flatten)]
    pub grant: Grant,
    pub evidence: Vec<Evidence<'a>>,
}

#[derive(Serialize)]
pub struct Evidence<'a> {
    pub uid: Uid,
    pub path: &'a RawName,
    pub exe: Option<&'a RawName>,
    pub container: Option<&'a RawName>,
    pub pod: Option<&'a RawName>,
    pub cause: &'a LoggedCause,
    #[serde(flatten)]
    pub repeats: Repeats,
    /// Why there is no grant, or what else is wrong in spite of one.
    pub note: Option<String>,
}

impl<'a> GrantPlan<'a> {
    pub fn new(drivers: &'a [DriverSummary], simulator: Option<&Simulator>) -> Self {
        let in_force = simulator.map(Simulator::grants).unwrap_or_default();
        let mut proposals = BTreeMap::<(Uid, String, Access), Proposal>::new();
        let mut taken = in_force.clone();
        let mut declined = Vec::new();
        let mut bytes = BTreeMap::<Uid, usize>::new();
        let mut limits = PolicyLimits::default();
        in_force.iter().for_each(|grant| _ = limits.add(grant));
        for driver in drivers {
            let Some((uid, failure)) = driver.uid.zip(current_failure(driver)) else { continue };
            let evidence = |note| Evidence {
                uid,
                path: &driver.path,
                exe: driver.exe.as_ref(),
                container: driver.workload.container.as_ref(),
                pod: driver.workload.pod.as_ref(),
                cause: &failure.cause,
                repeats: failure.repeats,
                note,
            };
            let needed = needed_paths(driver, uid, failure, simulator).and_then(|needed| {
                // Any user can name any number of paths behind a directory that is closed to it.
                let globs = needed.paths.iter().map(|glob| glob.to_string().len());
                let names =
                    driver.exe.iter().chain([&driver.path]).map(|name| name.to_string().len());
                let used = bytes.entry(uid).or_default();
                *used += globs.chain(names).sum::<usize>() + 256;
                if *used > MAX_BYTES_PER_USER {
                    return Err(Declined::TooManyPaths);
                }
                let workloads = narrowest(driver, failure)?;
                limits.add(&Grant {
                    workloads: workloads.clone(),
                    ..grant_for(uid, &needed.paths, &[])
                })?;
                Ok((needed, workloads))
            });
            match needed {
                Ok((NeededPaths { paths, access, caveat }, workloads)) => {
                    let proposal = proposals
                        .entry((uid, workloads.to_string(), access))
                        .or_insert_with(|| {
                            let grant = Grant { workloads, access, ..grant_for(uid, &[], &taken) };
                            taken.push(grant.clone());
                            Proposal { grant, evidence: vec![] }
                        });
                    proposal.grant.paths.extend(paths);
                    proposal.evidence.push(evidence(caveat));
                }
                Err(reason) => declined.push(evidence(Some(reason.to_string()))),
            }
        }
        for Proposal { grant, evidence } in proposals.values_mut() {
            grant.paths.sort_by_cached_key(Pattern::to_string);
            grant.paths.dedup();
            evidence.sort_by_key(|evidence| evidence.path);
        }
        Self { simulated: simulator.is_some(), grants: proposals.into_values().collect(), declined }
    }
}

/// A caller in a pod gets a grant for that pod. So does a unit, where grants are narrowed already.
fn narrowest(driver: &DriverSummary, failure: &FailureSummary) -> Result<Workloads, Declined> {
    match (&driver.workload.pod, &driver.workload.unit) {
        (Some(pod), _) => Ok(like_pod(pod)),
        _ if failure.cause != LoggedCause::Exec(Cause::WrongWorkload) => Ok(Workloads::default()),
        (None, unit) => {
            let unit = unit.as_ref().and_then(|unit| unit.as_path().to_str());
            let unit =
                unit.and_then(|unit| NamePattern::try_from(glob::Pattern::escape(unit)).ok());
            Ok(Workloads { pods: Vec::new(), units: vec![unit.ok_or(Declined::NoWorkload)?] })
        }
    }
}

/// Prefers a current exec failure, then a current exit failure, then the last refusal.
fn current_failure(driver: &DriverSummary) -> Option<&FailureSummary> {
    let failing = driver
        .failures
        .iter()
        .filter(|failure| matches!(failure.state, DriverState::Failing | DriverState::Removed));
    let failing = failing.max_by_key(|failure| !failure.is_exit);
    failing.or_else(|| driver.failures.iter().rfind(|failure| failure.cause.is_refusal()))
}

fn needed_paths(
    driver: &DriverSummary,
    uid: Uid,
    failure: &FailureSummary,
    simulator: Option<&Simulator>,
) -> Result<NeededPaths, Declined> {
    let is_refusal = failure.cause.is_refusal();
    let logged = advice(&failure.detail, &failure.remedy);
    match simulator {
        _ if failure.state == DriverState::Removed => Err(Declined::Removed),
        _ if !failure.is_unresolved() => Err(Declined::AllowedSince),
        _ if failure.refused_path.is_some() => {
            let paths = failure.refused_path.iter().map(|path| exact_glob(path.as_path()));
            let caveat = format!(
                "{} It may need further files.",
                failure.detail.as_deref().unwrap_or_default()
            );
            Ok(NeededPaths {
                paths: paths.collect::<Result<_, _>>()?,
                access: Access::Read,
                caveat: Some(caveat),
            })
        }
        // The interpreter may be in the mount too, and refused there.
        Some(simulator)
            if is_refusal || failure.cause == LoggedCause::Exec(Cause::BadInterpreter) =>
        {
            let caller = Credentials {
                uid,
                gid: driver.gid.unwrap_or(Gid(uid.0)),
                groups: driver.groups.clone().unwrap_or_default(),
                capabilities: Capabilities::NONE,
                user_namespace: None,
            };
            match simulator.needed_paths(&caller, &driver.workload, driver.path.as_path()) {
                Err(Declined::AllowedNow) if !is_refusal => Err(Declined::NotReproduced(logged)),
                needed => needed,
            }
        }
        _ if !is_refusal || failure.grantable == Some(false) => Err(Declined::NotGrantable(logged)),
        // A grant on the file also gives search on its directories, so it ends a no-search too.
        _ => Ok(NeededPaths {
            paths: vec![exact_glob(driver.path.as_path())?],
            access: Access::Execute,
            caveat: failure.grantable.is_none().then(|| {
                format!("The log does not record whether a grant can apply. It says: {logged}")
            }),
        }),
    }
}
