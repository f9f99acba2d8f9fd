//! Suggests what a misspelt name was meant to be.

/// No name is longer, and comparing costs the product of the lengths.
const MAX_NAME_BYTES: usize = 256;
const MAX_LISTED: usize = 20;

/// The known name closest to `name`, if any is close.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    if name.len() > MAX_NAME_BYTES {
        return None;
    }
    let name = name.to_lowercase();
    let likeness = |candidate: &str| strsim::normalized_damerau_levenshtein(&name, &candidate.to_lowercase());
    let scored = known.into_iter().map(|candidate| (likeness(candidate), candidate));
    scored.filter(|(score, _)| *score >= 0.5).min_by(|a, b| b.0.total_cmp(&a.0)).map(|(_, candidate)| candidate)
}

/// The end of a refusal: ``; did you mean `x`?``, else the known names if they are few, else nothing.
pub fn did_you_mean<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    match nearest(name, known.iter().copied()) {
        Some(meant) => format!("; did you mean `{meant}`?"),
        None if (1..=MAX_LISTED).contains(&known.len()) => format!("; expected one of: {}", known.join(", ")),
        None => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suggests_only_close_names() {
        let known = ["learning_rate", "seed"];
        assert_eq!(did_you_mean("Lerning-rate", known), "; did you mean `learning_rate`?");
        assert_eq!(did_you_mean("banana", known), "; expected one of: learning_rate, seed");
    }
}
