//! Models and data as a stranger may see them. The folders above a file often name its owner or a client.

use std::path::{Component, Path};

use crate::hub::is_repository_id;

/// A model's Hub name or its path within the project, or only the last part of a path that leads outside.
pub fn public_name(name_or_path: &str) -> String {
    let path = Path::new(name_or_path);
    match path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        true => name_or_path.to_owned(),
        false => path.file_name().map_or("a local folder".into(), |name| name.to_string_lossy().into_owned()),
    }
}

/// A data set's Hub name, or the name of its file or pattern without any folder.
pub fn public_data_name(source: &str) -> String {
    let path = Path::new(source);
    match path.file_name() {
        _ if hub_dataset(source).is_some() => source.to_owned(),
        Some(name) if !path.is_dir() => name.to_string_lossy().into_owned(),
        _ => "a local folder".to_owned(),
    }
}

pub(super) fn is_on_the_hub(name: &str) -> bool {
    name.contains('/') && is_repository_id(name) && !Path::new(name).exists()
}

/// The repository that `source` is a part of, if it is on the Hub.
pub(super) fn hub_dataset(source: &str) -> Option<String> {
    let is_file = Path::new(source).extension().is_some_and(|end| !end.to_string_lossy().starts_with(char::is_numeric));
    let id = source.splitn(3, '/').take(2).collect::<Vec<_>>().join("/");
    (!is_file && is_on_the_hub(&id)).then_some(id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_folder_outside_the_project_or_above_data_is_told() {
        let models = ["/home/me/model", "../../me/model", "runs/model", "acme/tiny", "/"].map(public_name);
        assert_eq!(models, ["model", "model", "runs/model", "acme/tiny", "a local folder"]);
        let data = ["/home/me/rows.jsonl", "clients/acme/*.csv", "src/hub", "acme/rows/subset"].map(public_data_name);
        assert_eq!(data, ["rows.jsonl", "*.csv", "a local folder", "acme/rows/subset"]);
    }
}
