//! Parsing YAML that another user may have written.

use std::collections::HashMap;

use yaml_rust2::parser::Parser;
use yaml_rust2::{Event, Yaml, YamlLoader};

/// The loader calls itself once for each level.
const MAX_DEPTH: usize = 64;
/// Bytes of memory for each byte of text. A document with no alias needs about half at most.
const MAX_EXPANSION: usize = 2 * size_of::<Yaml>();

/// The first document, or `BadValue`, which is also what a missing key gives. JSON is YAML too.
pub fn parse(text: &str) -> Yaml {
    let documents = check_size(text).and_then(|()| YamlLoader::load_from_str(text).ok());
    documents.into_iter().flatten().next().unwrap_or(Yaml::BadValue)
}

/// The loader copies a node for its anchor and for each alias, so a few hundred bytes can grow to
/// gigabytes. This adds those copies up without making them.
fn check_size(text: &str) -> Option<()> {
    let mut parser = Parser::new_from_str(text);
    let mut anchor_sizes = HashMap::new();
    // The anchor of each open collection, and the total when it began.
    let mut open = Vec::new();
    let mut total = 0;
    while total <= MAX_EXPANSION * text.len() && open.len() <= MAX_DEPTH {
        let (anchor, start) = match parser.next_token().ok()?.0 {
            Event::StreamEnd => return Some(()),
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                open.push((anchor, total));
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => open.pop()?,
            Event::Scalar(value, _, anchor, _) => {
                total += value.len();
                (anchor, total - value.len())
            }
            Event::Alias(anchor) => {
                total += anchor_sizes.get(&anchor).unwrap_or(&0);
                (0, total)
            }
            _ => continue,
        };
        total += size_of::<Yaml>();
        if anchor != 0 {
            anchor_sizes.insert(anchor, total - start);
            total += total - start;
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aliases_and_nesting_work_up_to_a_limit() {
        let aliases = |levels: usize| {
            let level = |n| format!("a{}: &a{0} [{}]\n", n + 1, format!("*a{n},").repeat(9));
            format!("a0: &a0 /dir\n{}key: *a0", (0..levels).map(level).collect::<String>())
        };
        assert_eq!(parse(&aliases(1))["key"].as_str(), Some("/dir"));
        assert!(parse(&aliases(5)).is_badvalue());
        assert!(parse(&"- ".repeat(10)).is_array());
        assert!(parse(&"- ".repeat(100_000)).is_badvalue());
    }
}
