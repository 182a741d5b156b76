//! Why a plugin does not run, and what to do about it.
//!
//! [`gather`] reads the host into a [`snapshot`] for each kind, and [`checks`] judge those with no
//! system call. To add a check, add its facts to the snapshot and a function to `checks`.

mod calls;
mod checks;
mod finding;
mod gather;
mod snapshot;

pub use finding::{Check, Checklist, Finding, Severity};
pub use gather::DoctorOptions;

pub fn run(options: &DoctorOptions) -> crate::model::Result<Checklist> {
    Ok(checks::run(&gather::snapshots(options)?))
}
