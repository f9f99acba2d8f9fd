//! Regular expressions for names of modules, written out as the names that they match.

use std::iter::Peekable;
use std::str::Chars;

const MAX_NAMES: usize = 4096;
const MAX_LENGTH: usize = 1024;

/// Every name that `pattern` matches, with `*` for any text or any number. `None` if it uses more of the syntax than
/// groups, alternatives, `?`, digits and `.*`. A lone `.` is taken for the dot that its author meant.
pub(crate) fn expand(pattern: &str) -> Option<Vec<String>> {
    let mut rest = Some(pattern).filter(|it| it.len() <= MAX_LENGTH)?.chars().peekable();
    alternatives(&mut rest).filter(|_| rest.next().is_none())
}

fn alternatives(rest: &mut Peekable<Chars>) -> Option<Vec<String>> {
    let mut names = sequence(rest)?;
    while rest.next_if_eq(&'|').is_some() && names.len() <= MAX_NAMES {
        names.extend(sequence(rest)?);
    }
    Some(names).filter(|names| names.len() <= MAX_NAMES)
}

fn sequence(rest: &mut Peekable<Chars>) -> Option<Vec<String>> {
    let mut names = vec![String::new()];
    while let Some(first) = rest.next_if(|next| !matches!(next, '|' | ')')) {
        let mut endings = atom(first, rest)?;
        if rest.next_if_eq(&'?').is_some() {
            endings.push(String::new());
        }
        if names.len() * endings.len() > MAX_NAMES {
            return None;
        }
        names = names.iter().flat_map(|name| endings.iter().map(move |ending| format!("{name}{ending}"))).collect();
    }
    Some(names)
}

fn atom(first: char, rest: &mut Peekable<Chars>) -> Option<Vec<String>> {
    let one = |text: &str| Some(vec![text.to_owned()]);
    let repeats = |rest: &mut Peekable<Chars>| rest.next_if(|next| matches!(next, '+' | '*')).is_some();
    match first {
        '^' | '$' => one(""),
        '.' if repeats(rest) => one("*"),
        '(' if rest.next_if_eq(&'?').is_some() && rest.next() != Some(':') => None,
        '(' => alternatives(rest).filter(|_| rest.next() == Some(')')),
        '\\' => match rest.next()? {
            '.' => one("."),
            'd' | 'w' if repeats(rest) => one("*"),
            'd' => members("0-9"),
            _ => None,
        },
        '[' => {
            let class = rest.by_ref().take_while(|next| *next != ']').collect::<String>().replace(r"\d", "0-9");
            // No model has so many layers that a repeat of only some digits matches a second one.
            if repeats(rest) && class == "0-9" { one("*") } else { members(&class) }
        }
        _ if first.is_ascii_alphanumeric() || matches!(first, '_' | '.' | '-') => one(&first.to_string()),
        _ => None,
    }
}

fn members(class: &str) -> Option<Vec<String>> {
    let (mut all, mut rest) = (Vec::new(), class.chars().peekable());
    while let Some(first) = rest.next_if(char::is_ascii_alphanumeric) {
        let last = if rest.next_if_eq(&'-').is_some() { rest.next_if(char::is_ascii_alphanumeric)? } else { first };
        all.extend((first..=last).map(String::from));
    }
    Some(all).filter(|all| !all.is_empty() && rest.next().is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_classes_and_wildcards_are_written_out() {
        let names = expand(r"^.*\.layers.[\d]+.(?:shared.)?(q|k)_proj|fc[12]$").unwrap();
        let layers = ["shared.q_proj", "shared.k_proj", "q_proj", "k_proj"].map(|it| format!("*.layers.*.{it}"));
        assert_eq!(names, [&layers[..], &["fc1".into(), "fc2".into()]].concat());
    }

    #[test]
    fn other_syntax_and_too_many_names_give_nothing() {
        for pattern in ["(?!vision).*", "a{2}", "(a|b", "a)", "[^x]", "weight[:32000]", &"(a|b)".repeat(13)] {
            assert_eq!(expand(pattern), None, "{pattern}");
        }
    }
}
