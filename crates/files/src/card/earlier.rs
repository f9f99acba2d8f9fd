//! Cards from before models were saved with their job, which name the data's folders and filter values.

use super::{seal, unsealed};

/// Such a card without its table of data and without folders' names. `None` if someone has written or edited it.
pub fn without_private_details(card: &str) -> Option<String> {
    let sections = unsealed(card)?.split("\n## ").filter(|section| !section.starts_with("Data\n"));
    let text = sections.collect::<Vec<_>>().join("\n## ");
    // A local model was named `…/folder/name`.
    let mut parts = text.split("…/");
    let start = parts.next().unwrap_or_default();
    let names =
        parts.map(|part| part.split_once('/').filter(|(folder, _)| !folder.contains('\n')).map_or(part, |it| it.1));
    let text: String = std::iter::once(start).chain(names).collect();
    Some(format!("{text}\n{}", seal(&text)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::card::is_generated;

    #[test]
    fn only_a_generated_card_loses_its_data_and_folders() {
        let text = "A version of …/client/base.\n\n## Data\n\n| where {\"to\":\"a@b\"} |\n\n## Settings\n\nseed\n";
        let public = without_private_details(&format!("{text}\n{}", seal(text))).unwrap();
        assert!(public.starts_with("A version of base.\n\n## Settings\n\nseed\n") && is_generated(&public), "{public}");
        assert_eq!(without_private_details(text), None);
    }
}
