//! The kernel's path walk and its open for execution (`fs/namei.c`), in the caller's root.

mod open;
mod resolve;

use std::path::{Path, PathBuf};

use crate::exec::error::{ExecError, FailedPath, Place};
use crate::exec::predict::binprm::privileges_gained;
use crate::exec::predict::node::{ExecFile, Mounts, NodeOrigin, PathNode};
use crate::exec::predict::prediction::{Prediction, Result, StepResult, WalkStep};
use crate::exec::predict::security::{CheckedFile, Operation, SecurityModule};
use crate::exec::{ExecContext, SourceView, access};
use crate::model::{Credentials, Diagnosis, Perms, RawName};
use crate::policy::View;
use crate::sys::mountinfo::Mount;

/// Resolves the files of one exec, and records the steps.
pub struct Walker<'a> {
    context: &'a ExecContext<'a>,
    mounts: Mounts<'a>,
    /// `None` if nobody will read them.
    steps: Option<Vec<WalkStep>>,
    on_mount: Vec<PathBuf>,
    grant: Option<String>,
    /// A program on the mount, and what it would gain anywhere else.
    ignored_privileges: Option<(FailedPath, &'static str)>,
    /// How many names have been walked, in paths and in symlinks.
    names: usize,
    /// A relative path starts at the top of the served mount, and not at the working directory.
    starts_on_mount: bool,
    security: Option<&'a dyn SecurityModule>,
    /// The outermost symlink that is being followed. After a failure, the one that leads nowhere.
    link: Option<FollowedLink<'a>>,
}

struct FollowedLink<'a> {
    node: PathNode<'a>,
    target: RawName,
    /// How many names of the path come after it.
    names_after: usize,
}

impl<'a> Walker<'a> {
    pub fn with_steps(
        context: &'a ExecContext<'a>,
        table: &'a [Mount],
        security: Option<&'a dyn SecurityModule>,
    ) -> Self {
        let mounts = Mounts {
            served: context.served,
            table,
            caller: context.credentials,
            root: context.root,
        };
        Self { mounts, security, steps: Some(Vec::new()), ..Self::without_steps(context, None) }
    }

    pub fn without_steps(context: &'a ExecContext<'a>, grant: Option<String>) -> Self {
        let mounts = Mounts {
            served: context.served,
            table: &[],
            caller: context.credentials,
            root: context.root,
        };
        Self {
            context,
            mounts,
            steps: None,
            on_mount: Vec::new(),
            grant,
            ignored_privileges: None,
            names: 0,
            starts_on_mount: false,
            security: None,
            link: None,
        }
    }

    pub fn for_bad_end(context: &'a ExecContext<'a>, start: Place) -> Self {
        Self { starts_on_mount: start == Place::Mount, ..Self::without_steps(context, None) }
    }

    /// A walker for one of the many paths that the loader or `env` tries. It records nothing here.
    pub fn for_search(&self) -> Self {
        let Self { mounts, starts_on_mount, security, .. } = *self;
        Self { mounts, starts_on_mount, security, ..Self::without_steps(self.context, None) }
    }

    pub fn caller(&self) -> &Credentials {
        self.context.credentials
    }

    pub fn record_found(&mut self, path: &Path, name: &RawName) {
        self.record_step(path, || StepResult::Found(name.clone()));
    }

    /// An execfs mount is always `nosuid`.
    pub fn record_ignored_privileges(&mut self, program: &ExecFile) {
        if program.subject.place == Place::Mount {
            let privileges = privileges_gained(&program.file, self.context.credentials);
            self.ignored_privileges = privileges.map(|what| (program.subject.clone(), what));
        }
    }

    pub fn finish(self, end: Result<()>) -> Prediction {
        let diagnosis = match (&end, self.ignored_privileges) {
            (Ok(()), None) => Diagnosis::ok(self.grant),
            (Ok(()), Some((program, what))) => program.runs_without(what, self.grant),
            (Err(fault), _) => fault.diagnosis(self.grant),
        };
        let steps = self.steps.unwrap_or_default();
        Prediction { diagnosis, fault: end.err(), on_mount: self.on_mount, steps }
    }

    pub fn check_security(
        &mut self,
        object: CheckedFile,
        operation: Operation,
    ) -> std::result::Result<(), ExecError> {
        let answer =
            self.security.map_or(Ok(()), |module| module.check(self.context, &object, operation));
        answer.inspect_err(|_| self.record_step(object.path, || StepResult::Denied))
    }

    /// The permissions of `node`, and the grant that the caller needs to search or execute it.
    fn check_node(&mut self, node: &PathNode) -> Result<(View, Option<String>)> {
        let view = node
            .view(self.context, self.mounts.table)
            .map_err(|problem| node.subject().with_error(problem))?;
        let grant = match &node.origin {
            NodeOrigin::Source { served, path, .. } => {
                self.grant_for(Some(*served), path, &view, Perms::EXECUTE)
            }
            _ => None,
        };
        match node.origin {
            NodeOrigin::FuseServer(_) => self.record_step(&node.path, || StepResult::ServerDecides),
            _ => self.record_check(&node.path, &view, Perms::EXECUTE, &grant),
        }
        Ok((view, grant))
    }

    fn grant_for(
        &self,
        served: Option<&dyn SourceView>,
        path: &Path,
        view: &View,
        want: Perms,
    ) -> Option<String> {
        let policy = served?.policy();
        let ExecContext { credentials, workload, .. } = *self.context;
        policy
            .grant_needed(path, &view.disk, credentials, workload, want)
            .map(|grant| grant.name.clone())
    }

    fn record_path(&mut self, subject: &FailedPath) {
        if subject.place == Place::Mount {
            self.on_mount.push(subject.path.clone());
        }
    }

    fn record_check(&mut self, path: &Path, view: &View, want: Perms, grant: &Option<String>) {
        let caller = self.context.credentials;
        self.record_step(path, || StepResult::Checked {
            disk: view.disk.clone(),
            want,
            verdict: access::verdict(view, caller, want),
            grant: grant.clone(),
        });
    }

    /// Records a step, unless it has been taken before.
    fn record_step(&mut self, path: &Path, result: impl FnOnce() -> StepResult) {
        let Some(steps) = &mut self.steps else { return };
        let step = WalkStep { path: path.to_owned(), result: result() };
        if !steps.contains(&step) {
            steps.push(step);
        }
    }
}
