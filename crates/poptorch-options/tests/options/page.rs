//! The tables in docs/options.md come from the table of keys. `UPDATE_EXPECT=1` refreshes them.

use expect_test::expect_file;
use poptorch_options::Key;

const MARKER: &str = "<!-- Generated from here on: UPDATE_EXPECT=1 cargo test -p poptorch-options -->\n";

#[test]
fn the_page_is_current() {
    let page = expect_file![concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/options.md")];
    let mut text = page.data().split_once(MARKER).unwrap().0.to_owned() + MARKER;
    for section in Key::all().collect::<Vec<_>>().chunk_by(|a, b| a.section() == b.section()) {
        text += &format!("\n## {}\n\n| Key | Values | Default | Status | Meaning |\n", section[0].section());
        text += "|---|---|---|---|---|\n";
        for key in section {
            let names = [&[key.name()], key.aliases()].concat().join("`, `");
            let default = match (key.default_rule(), key.default_value()) {
                (Some(rule), _) => format!("auto: {rule}"),
                (None, value) if value.is_empty() => "empty".into(),
                (None, value) => format!("`{value}`"),
            };
            let range = key.range().replace("auto or ", "").replace("a whole number from ", "");
            text += &format!("| `{names}` | {range} | {default} | {} | {} |\n", key.status(), key.help());
        }
    }
    page.assert_eq(&text);
}
