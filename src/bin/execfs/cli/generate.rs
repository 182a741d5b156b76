//! `execfs generate`, for packagers.

use std::path::PathBuf;
use std::process::ExitCode;
use std::{fs, io};

use clap_complete::Shell;
use clap_mangen::Man;

use crate::model::{Context, RawName, Result};

const SOURCE: &str = concat!("execfs ", env!("CARGO_PKG_VERSION"));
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

pub fn run(Args { dir }: Args, cli: clap::Command) -> Result<ExitCode> {
    let below = |path| fs::create_dir_all(dir.join(path)).map(|()| dir.join(path));
    let write = || {
        let mut top = cli.clone().disable_help_subcommand(true);
        top.build();
        let shown = top.get_subcommands().filter(|command| !command.is_hide_set());
        for command in shown.chain([&top]) {
            let page = Man::new(command.clone()).source(SOURCE);
            fs::write(below("man/man1")?.join(page.get_filename()), render(&page)?)?;
        }
        COMPLETIONS.into_iter().try_for_each(|(shell, directory, name)| {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut cli.clone(), "execfs", &mut script);
            fs::write(below(directory)?.join(name), script)
        })
    };
    write().cannot(format_args!("write to {}", RawName::new(&dir)))?;
    Ok(ExitCode::SUCCESS)
}

/// The examples keep their lines, which roff would fill like prose.
fn render(page: &Man) -> io::Result<String> {
    let mut roff = Vec::new();
    page.render(&mut roff)?;
    let roff = String::from_utf8_lossy(&roff).replace(".SH EXTRA\n", ".SH EXAMPLES\n.nf\n");
    Ok(roff.replace("\nExamples:\n", "\n").replace("\nExample:\n", "\n"))
}
