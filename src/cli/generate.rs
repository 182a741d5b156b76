//! `execfs generate`, for packagers.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::CommandFactory;
use clap_complete::Shell;

use super::Cli;
use crate::model::{Context, Result, Text};

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "execfs"),
    (Shell::Zsh, "zsh/vendor-completions", "_execfs"),
    (Shell::Fish, "fish/vendor_completions.d", "execfs.fish"),
];

/// Write the man pages and the shell completions
#[derive(clap::Args)]
#[command(after_help = "Example:\n  execfs generate /usr/local/share")]
pub struct Args {
    /// They go below it, laid out as in /usr/share
    dir: PathBuf,
}

pub fn run(Args { dir }: Args) -> Result<ExitCode> {
    let below = |path| fs::create_dir_all(dir.join(path)).map(|()| dir.join(path));
    let write = || {
        clap_mangen::generate_to(Cli::command(), below("man/man1")?)?;
        COMPLETIONS.into_iter().try_for_each(|(shell, directory, name)| {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "execfs", &mut script);
            fs::write(below(directory)?.join(name), script)
        })
    };
    write().cannot(format_args!("write to {}", Text::new(&dir)))?;
    Ok(ExitCode::SUCCESS)
}
