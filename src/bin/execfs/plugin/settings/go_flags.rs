//! The arguments of a Go program.

/// What `read` makes of the program's name and its flags.
pub fn find_program<T>(
    arguments: &[String],
    read: impl Fn(&str, GoFlags) -> Option<T>,
) -> Option<T> {
    // k3s hides its arguments behind a title such as "/usr/local/bin/k3s server".
    let title = match arguments {
        [title] => title.split(' ').map(String::from).collect(),
        _ => arguments.to_vec(),
    };
    // The name comes second after an interpreter, or after hyperkube.
    let named = |at: usize| {
        let (program, rest) = title.get(at..)?.split_first()?;
        read(program.rsplit('/').next()?, GoFlags(rest.to_vec()))
    };
    named(0).or_else(|| named(1))
}

/// Each is `--name=value` or `--name value`, where `_` may stand for `-`.
#[derive(Clone)]
pub struct GoFlags(pub Vec<String>);

impl GoFlags {
    pub fn split(line: &str) -> Self {
        let words = line.split_whitespace().filter(|&word| word != "\\");
        Self(words.map(|word| word.replace(['\'', '"'], "")).collect())
    }

    pub fn all(&self, names: &[&str]) -> Vec<&str> {
        let value = |(at, word): (usize, _)| {
            let (name, value) = Self::parse(word)?;
            names.contains(&name.as_str()).then_some(())?;
            value.or_else(|| self.0.get(at + 1).map(String::as_str))
        };
        self.0.iter().map(String::as_str).enumerate().filter_map(value).collect()
    }

    pub fn last(&self, names: &[&str]) -> Option<&str> {
        self.all(names).pop()
    }

    pub fn has(&self, switch: &str) -> bool {
        let mut flags = self.0.iter().filter_map(|word| Self::parse(word));
        flags.any(|(name, value)| name == switch && value != Some("false"))
    }

    /// The subcommand, if it is one of `known`.
    pub fn subcommand(&self, known: &[&str]) -> Option<&str> {
        let first = self.0.iter().find(|word| !word.starts_with('-'))?;
        known.contains(&first.as_str()).then_some(first)
    }

    fn parse(word: &str) -> Option<(String, Option<&str>)> {
        let flag = word.strip_prefix('-')?.trim_start_matches('-');
        let (name, value) = flag.split_once('=').map_or((flag, None), |(a, b)| (a, Some(b)));
        Some((name.replace('_', "-"), value))
    }
}
