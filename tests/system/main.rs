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

mod causes;
mod demo;
mod doctor;
mod install;
mod log_reading;
mod log_writing;
mod mounting;
mod policy_file;
mod probe;
mod random;
mod status;
mod suggest;
mod unit;
mod why;

modules! {
    causes,
    demo,
    doctor,
    install,
    log_reading,
    log_writing,
    mounting,
    policy_file,
    probe,
    random,
    status,
    suggest,
    unit,
    why,
}
