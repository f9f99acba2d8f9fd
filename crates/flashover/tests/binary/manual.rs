//! Keeps the generated parts of the manual equal to the declarations. `UPDATE_DOCS=1 cargo test` rewrites them.

use std::path::Path;

// Links the bundled plugins, whose keys belong on the page.
use flashover as _;

const MARKER: &str =
    "<!-- Generated from here on: edit the keys' declarations and run `UPDATE_DOCS=1 cargo test`. -->\n";

#[test]
fn the_generated_pages_are_current() {
    for (page, generated) in flashover_core::reference_pages() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs").join(page);
        let text = std::fs::read_to_string(&path).unwrap();
        let (written, found) = text.split_once(MARKER).expect("the page has the marker");
        match std::env::var_os("UPDATE_DOCS") {
            Some(_) => std::fs::write(&path, [written, MARKER, &generated].concat()).unwrap(),
            None => assert!(found == generated, "docs/{page} is out of date; run `UPDATE_DOCS=1 cargo test manual`"),
        }
    }
}
