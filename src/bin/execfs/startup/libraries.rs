//! The search for a program's shared libraries, as `elf/dl-load.c` of glibc and `ldso/dynlink.c`
//! of musl make it.

use std::iter;
use std::path::{Path, PathBuf};

use super::Environment;
use super::cpu_level::CpuLevel;
use super::dynamic::{self, Dynamic};
use super::error::{LibraryPath, StartupError};
use super::ld_so::{self, LoaderKind};
use crate::exec::error::{ExecError, FailedPath, LocatedError, Place};
use crate::exec::format::{self, Architecture, Contents, FileHeaders, Format, FormatError};
use crate::exec::predict::{self, ExecFile, Result, Started, Walker};
use crate::model::{Cause, RawName};

const MAX_OBJECTS: usize = 256;
const MAX_LOOKUPS: usize = 8192;
/// Of a loader, and of `ld.so.cache`.
const MAX_FILE_SIZE: usize = 2 << 20;
/// musl's loader is all of these libraries itself.
const MUSL_BUILT_IN: [&str; 7] =
    ["libc.", "libpthread.", "librt.", "libm.", "libdl.", "libutil.", "libxnet."];
const MUSL_DEFAULT_PATH: &[u8] = b"/lib:/usr/local/lib:/usr/lib";

/// The program, its loader, or a library.
struct SharedObject {
    subject: FailedPath,
    /// What `$ORIGIN` stands for.
    origin: PathBuf,
    /// The name by which it was first asked for.
    name: Option<RawName>,
    /// The index of the object that first needed it.
    parent: Option<usize>,
    dynamic: Dynamic,
    cpu_level: Option<CpuLevel>,
}

enum Stop {
    Fault(Box<LocatedError>),
    /// A file could not be read, or a path has a token such as `$LIB`, or a limit was reached.
    CannotTell,
}

type Step<T> = std::result::Result<T, Stop>;

struct Search<'w, 'a> {
    walker: &'w mut Walker<'a>,
    environment: &'w Environment,
    /// The program gains privileges, so the loader does not trust its environment (`AT_SECURE`).
    is_secure: bool,
    architecture: Architecture,
    kind: LoaderKind,
    /// glibc's cache, or musl's list of directories.
    configuration: Option<Vec<u8>>,
    objects: Vec<SharedObject>,
    lookups: usize,
}

/// Where the result is unknown, nothing is reported.
pub fn check(walker: &mut Walker, environment: &Environment, program: &Started) -> Result<()> {
    match Search::new(walker, environment, program).and_then(Search::run) {
        Err(Stop::Fault(fault)) => Err(fault),
        Ok(()) | Err(Stop::CannotTell) => Ok(()),
    }
}

impl<'w, 'a> Search<'w, 'a> {
    fn new(
        walker: &'w mut Walker<'a>,
        environment: &'w Environment,
        program: &Started,
    ) -> Step<Self> {
        let (loader, name) =
            program.loader.as_ref().zip(program.elf.loader.as_ref()).ok_or(Stop::CannotTell)?;
        let kind = LoaderKind::identify(&contents(loader)?).ok_or(Stop::CannotTell)?;
        let configuration = match &kind {
            LoaderKind::Glibc { cache, .. } => cache.as_path().to_owned(),
            LoaderKind::Musl { path_file } => {
                let prefix = name.as_path().ancestors().nth(2).unwrap_or(Path::new("/"));
                prefix.join(path_file.as_path())
            }
        };
        let configuration = read_if_present(walker, &configuration)?;
        let architecture = program.elf.architecture;
        let objects =
            [&program.file, loader].map(|file| SharedObject::read(file, &file.path, architecture));
        let objects = objects.into_iter().collect::<Step<_>>().map_err(|_| Stop::CannotTell)?;
        // An execfs mount is nosuid, which the file in its source does not show.
        let is_secure = program.file.subject.place != Place::Mount
            && predict::privileges_gained(&program.file.file, walker.caller()).is_some();
        Ok(Self {
            walker,
            environment,
            is_secure,
            architecture,
            kind,
            configuration,
            objects,
            lookups: 0,
        })
    }

    fn run(mut self) -> Step<()> {
        let preload = self.environment.preload.clone().filter(|_| !self.is_secure);
        let mut preload = preload.unwrap_or_default().as_bytes().to_vec();
        if self.is_glibc() {
            preload.push(b' ');
            preload.extend(
                read_if_present(self.walker, "/etc/ld.so.preload".as_ref())?.iter().flatten(),
            );
        }
        for name in preload.split(|byte| b": \t\n".contains(byte)).filter(|name| !name.is_empty()) {
            // The loader goes on without one that it cannot find.
            if let Err(Stop::CannotTell) = self.load(0, &RawName::from_bytes(name)) {
                return Err(Stop::CannotTell);
            }
        }
        // Breadth first: the list grows while it is read.
        let mut next = 0;
        while let Some(object) = self.objects.get(next) {
            object.dynamic.needed.clone().iter().try_for_each(|name| self.load(next, name))?;
            next += 1;
        }
        let LoaderKind::Glibc { checks_cpu_level, .. } = self.kind else { return Ok(()) };
        let errors =
            self.objects.iter().filter_map(|object| Some((object, self.missing_version(object)?)));
        let levels = self.objects.iter().filter(|_| checks_cpu_level).filter_map(|object| {
            let (needed, host) = object.cpu_level.zip(CpuLevel::of_host())?;
            (needed > host).then_some((object, StartupError::CpuLevel { needed, host }))
        });
        match errors.chain(levels).next() {
            Some((object, error)) => Err(Stop::Fault(error.at(&object.subject))),
            None => Ok(()),
        }
    }

    fn is_glibc(&self) -> bool {
        matches!(self.kind, LoaderKind::Glibc { .. })
    }

    fn loaded(&self, name: &RawName) -> Option<&SharedObject> {
        self.objects.iter().find(|object| {
            object.name.as_ref() == Some(name)
                || self.is_glibc() && object.dynamic.soname.as_ref() == Some(name)
        })
    }

    /// Loads the library `name`, which the object at `parent` needs.
    fn load(&mut self, parent: usize, name: &RawName) -> Step<()> {
        let is_built_in =
            MUSL_BUILT_IN.iter().any(|own| name.as_bytes().starts_with(own.as_bytes()));
        if self.loaded(name).is_some() || is_built_in && !self.is_glibc() {
            return Ok(());
        }
        let mut unusable = None;
        for path in self.candidates(parent, name) {
            self.lookups += 1;
            let is_within_limits = self.lookups < MAX_LOOKUPS && self.objects.len() < MAX_OBJECTS;
            let path = path.filter(|_| is_within_limits).ok_or(Stop::CannotTell)?;
            let file = self.walker.for_search().open_library(&path).map_err(Stop::Fault);
            let fault =
                match file.and_then(|file| SharedObject::read(&file, &path, self.architecture)) {
                    Ok(object) => {
                        self.walker.record_found(&path, name);
                        self.objects.push(SharedObject {
                            name: Some(name.clone()),
                            parent: Some(parent),
                            ..object
                        });
                        return Ok(());
                    }
                    Err(Stop::Fault(fault)) => fault,
                    Err(Stop::CannotTell) => return Err(Stop::CannotTell),
                };
            match fault.problem.code().0 {
                Cause::MissingFile | Cause::MissingDirectory | Cause::NotADirectory => {}
                Cause::Unknown => return Err(Stop::CannotTell),
                Cause::Truncated => return Err(Stop::Fault(fault)),
                Cause::WrongArchitecture if !self.is_glibc() => return Err(Stop::CannotTell),
                // The loader gives up at a file that it can open and cannot map.
                Cause::BadFormat | Cause::CorruptElf | Cause::Noexec | Cause::NotAFile => {
                    unusable = Some(fault);
                    break;
                }
                _ => unusable = unusable.or(Some(fault)),
            }
        }
        if let Some(fault) =
            unusable.take_if(|fault| fault.problem.code().0 == Cause::SecurityModule)
        {
            return Err(Stop::Fault(fault));
        }
        let library_path = match (self.is_secure, self.environment.is_known) {
            (true, _) => LibraryPath::Ignored,
            (false, true) => LibraryPath::Searched,
            (false, false) => LibraryPath::Unknown,
        };
        let error = StartupError::MissingLibrary { library: name.clone(), library_path, unusable };
        Err(Stop::Fault(error.at(&self.objects[parent].subject)))
    }

    /// The directories in `LD_LIBRARY_PATH`.
    fn library_path(&self) -> impl Iterator<Item = Option<PathBuf>> {
        let separators: &[u8] = if self.is_glibc() { b":;" } else { b":\n" };
        let list = self.environment.library_path.iter().filter(|_| !self.is_secure);
        let entries = list.flat_map(|list| list.as_bytes().split(|byte| separators.contains(byte)));
        entries.map(|entry| self.objects[0].expand(entry))
    }

    /// The paths to try, in order. `None` is one that cannot be worked out.
    fn candidates(&self, parent: usize, name: &RawName) -> Vec<Option<PathBuf>> {
        let needer = &self.objects[parent];
        if name.as_bytes().contains(&b'/') {
            return vec![needer.expand(name.as_bytes())];
        }
        let chain = iter::successors(Some(needer), |object| self.objects.get(object.parent?));
        let from_environment = self.library_path();
        let file_in = |directory: Option<PathBuf>| Some(directory?.join(name.as_path()));
        let LoaderKind::Glibc { default_directories, .. } = &self.kind else {
            let inherited = chain.flat_map(|object| {
                let Dynamic { runpath, rpath, .. } = &object.dynamic;
                object.directories(runpath).chain(object.directories(rpath))
            });
            let system = self.configuration.as_deref().unwrap_or(MUSL_DEFAULT_PATH);
            let system =
                system.split(|byte| b":\n".contains(byte)).map(|entry| needer.expand(entry));
            let all = from_environment.chain(inherited).chain(system);
            let all = all.filter(|directory| directory.as_deref() != Some(Path::new("")));
            return all.map(file_in).take(MAX_LOOKUPS).collect();
        };

        let Dynamic { runpath, skips_default_directories, .. } = &needer.dynamic;
        let inherited = chain.filter(|_| runpath.is_none());
        let inherited = inherited.flat_map(|object| object.directories(&object.dynamic.rpath));
        let own = inherited.chain(from_environment).chain(needer.directories(runpath));
        let defaults = default_directories.iter().map(RawName::as_path);
        let is_allowed = |path: &Path| {
            !skips_default_directories || !defaults.clone().any(|default| path.starts_with(default))
        };
        let cached = ld_so::cached_paths(self.configuration.as_deref().unwrap_or_default(), name);
        let cached = cached.map(|path| path.as_path().to_owned()).filter(|path| is_allowed(path));
        let defaults =
            defaults.clone().filter(|path| is_allowed(path)).map(|path| Some(path.to_owned()));
        let own = own.flat_map(with_subdirectories).map(file_in);
        let defaults = defaults.flat_map(with_subdirectories).map(file_in);
        own.chain(cached.map(Some)).chain(defaults).take(MAX_LOOKUPS).collect()
    }

    /// Of a library that defines no versions at all, the loader only warns.
    fn missing_version(&self, object: &SharedObject) -> Option<StartupError> {
        object.dynamic.required_versions.iter().find_map(|(name, versions)| {
            let library = self.loaded(name)?;
            let defined = &library.dynamic.defined_versions;
            let missing =
                versions.iter().filter(|version| !defined.is_empty() && !defined.contains(version));
            let version = missing.max_by_key(|version| version_numbers(version))?.clone();
            Some(StartupError::LibraryVersion { version, library: library.subject.clone() })
        })
    }
}

impl SharedObject {
    /// `path` is the one by which the loader knows the file.
    fn read(file: &ExecFile, path: &Path, architecture: Architecture) -> Step<Self> {
        let fault = |error| Stop::Fault(file.subject.clone().with_error(ExecError::Format(error)));
        let contents = FileHeaders::of(&file.file).map_err(|_| Stop::CannotTell)?;
        let elf = match format::identify(&contents).map_err(|_| Stop::CannotTell)? {
            Format::Elf(elf) if elf.architecture == architecture => elf,
            Format::Elf(elf) => {
                return Err(fault(FormatError::WrongArchitecture(elf.architecture)));
            }
            Format::Script(_) | Format::Rejected(FormatError::Unrecognised) => {
                return Err(fault(FormatError::NotALibrary));
            }
            Format::Rejected(error) => return Err(fault(error)),
        };
        elf.error.clone().map_or(Ok(()), |error| Err(fault(error)))?;
        Ok(Self {
            subject: file.subject.clone(),
            origin: path
                .parent()
                .filter(|parent| !parent.as_os_str().is_empty())
                .unwrap_or(Path::new("."))
                .to_owned(),
            name: None,
            parent: None,
            dynamic: dynamic::parse(&elf, &contents).ok_or(Stop::CannotTell)?,
            cpu_level: CpuLevel::in_note(&elf, &contents),
        })
    }

    fn directories(&self, list: &Option<RawName>) -> impl Iterator<Item = Option<PathBuf>> {
        let entries = list.iter().flat_map(|list| list.as_bytes().split(|&byte| byte == b':'));
        entries.map(|entry| self.expand(entry))
    }

    /// Replaces `$ORIGIN`, which is of use only at the start. `None` if another token is left.
    fn expand(&self, path: &[u8]) -> Option<PathBuf> {
        let rest = path.strip_prefix(b"$ORIGIN").or_else(|| path.strip_prefix(b"${ORIGIN}"));
        let origin = rest.map_or(&[][..], |_| self.origin.as_os_str().as_encoded_bytes());
        let rest = rest.unwrap_or(path);
        let expanded = RawName::from_bytes(&[origin, rest].concat());
        (!rest.contains(&b'$')).then(|| expanded.as_path().to_owned())
    }
}

/// glibc prefers a build for this processor. Before 2.37 it also knew `tls` and the like.
fn with_subdirectories(directory: Option<PathBuf>) -> impl Iterator<Item = Option<PathBuf>> {
    let levels = (2..=CpuLevel::of_host().map_or(0, |level| level.0)).rev();
    let names = levels.map(|level| format!("glibc-hwcaps/{}", CpuLevel(level)));
    let names = names.chain(["", "tls", std::env::consts::ARCH].map(String::from));
    names.map(move |name| Some(directory.as_ref()?.join(name)))
}

/// Sorts `GLIBC_2.9` before `GLIBC_2.34`.
fn version_numbers(version: &RawName) -> Vec<u32> {
    version.to_string().split(['_', '.']).filter_map(|part| part.parse().ok()).collect()
}

fn contents(file: &ExecFile) -> Step<Vec<u8>> {
    let read = FileHeaders::of(&file.file).and_then(|file| file.read_long(0, MAX_FILE_SIZE));
    read.map_err(|_| Stop::CannotTell)
}

fn read_if_present(walker: &Walker, path: &Path) -> Step<Option<Vec<u8>>> {
    match walker.for_search().open_for_reading(path) {
        Ok(file) => contents(&file).map(Some),
        Err(fault) if fault.problem.code().0 == Cause::Unknown => Err(Stop::CannotTell),
        Err(_) => Ok(None),
    }
}
