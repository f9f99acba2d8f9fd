//! Moonshot's form of tokenizer against tiktoken.

use std::fs;
use std::path::Path;

use crate::Tokenizer;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/ranks");

#[test]
fn the_ranks_give_tiktokens_ids_and_so_does_what_is_saved_of_them() {
    let (folder, saved) = (Path::new(FOLDER), tempfile::tempdir().unwrap());
    let expected: Vec<(String, Vec<u32>)> =
        serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
    let original = Tokenizer::load(folder).unwrap().unwrap();
    original.save(saved.path()).unwrap();
    assert!(!fs::read_to_string(saved.path().join("tokenizer_config.json")).unwrap().contains("TikToken"));
    for tokenizer in [original, Tokenizer::load(saved.path()).unwrap().unwrap()] {
        for (text, ids) in &expected {
            assert_eq!((&tokenizer.encode(text, true).unwrap(), &tokenizer.decode(ids, false).unwrap()), (ids, text));
        }
    }
}

#[test]
fn another_makers_ranks_and_a_damaged_line_are_refused() {
    let [ranks, config] = ["tiktoken.model", "tokenizer_config.json"]
        .map(|name| fs::read_to_string(Path::new(FOLDER).join(name)).unwrap());
    for (ranks, config, cause) in [
        (ranks.clone(), config.replace("moonshot", "qwen"), "does not say how text is split"),
        (ranks.replacen(" 2\n", " 3\n", 1), config, "line 3, is not a token"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("tiktoken.model"), ranks).unwrap();
        fs::write(folder.path().join("tokenizer_config.json"), config).unwrap();
        let error = Tokenizer::load(folder.path()).err().unwrap();
        assert!(flashover_files::is_mistake(&error) && error.to_string().contains(cause), "{error}");
    }
}
