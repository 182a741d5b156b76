//! Tests of the built binary, on real mounts, with real uids and real execve.
//!
//! Each module lists its tests, and what they need, with `suite!`.

#[macro_use]
mod runner;
mod support;

macro_rules! modules {
    ($($module:ident,)*) => {
        fn main() -> std::process::ExitCode {
            runner::main([$($module::tests(),)*].into_iter().flatten().collect())
        }
    };
}

mod accounting;
mod attempts;
mod causes;
mod confinement;
mod debug_log;
mod demo;
mod doctor;
mod exits;
mod faults;
mod filesystem;
mod following;
mod from_pod;
mod grants;
mod install;
mod kubernetes;
mod log_reading;
mod log_writing;
mod manual;
mod mounting;
mod node;
mod node_calls;
mod node_kinds;
mod policy_file;
mod probe;
mod random;
mod read_only;
mod refusals;
mod reinstalls;
mod released;
mod stalls;
mod status;
mod submounts;
mod suggest;
mod takeover;
mod trace;
mod unit;
mod views;
mod why;
mod workloads;

modules! {
    accounting,
    attempts,
    causes,
    confinement,
    debug_log,
    demo,
    doctor,
    exits,
    faults,
    filesystem,
    following,
    from_pod,
    grants,
    install,
    kubernetes,
    log_reading,
    log_writing,
    manual,
    mounting,
    node,
    node_calls,
    node_kinds,
    policy_file,
    probe,
    random,
    read_only,
    refusals,
    reinstalls,
    released,
    stalls,
    status,
    submounts,
    suggest,
    takeover,
    trace,
    unit,
    views,
    why,
    workloads,
}
